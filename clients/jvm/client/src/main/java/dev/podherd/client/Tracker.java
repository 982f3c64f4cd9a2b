package dev.podherd.client;

import com.google.protobuf.Timestamp;
import dev.podherd.v1.Heartbeat;
import dev.podherd.v1.TaskState;
import dev.podherd.v1.Transition;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;

/**
 * Turns the messages of many streams into one history, with each ending once. A subclass knows the
 * messages and calls of its kind, and a {@link WatchLoop} makes those calls and waits for them.
 *
 * @param <T> the items that are watched: tasks or Jobs
 * @param <M> the stream's messages
 */
abstract class Tracker<T, M> {
  private final Listener<T> listener;
  private final Endings endings;
  private final Map<String, T> unfinished = new HashMap<>();

  /** Known before the current snapshot, and not in it so far. */
  private final Set<String> unseen = new HashSet<>();

  /** Unfinished, and absent from the last snapshot. */
  private final Set<String> doubtful = new LinkedHashSet<>();

  private String token;

  Tracker(String token, Listener<T> listener, int rememberedEndings) {
    this.token = token;
    this.listener = listener;
    this.endings = new Endings(rememberedEndings);
  }

  /** Opens a stream that continues after the last message. */
  abstract WatchStream<M> open(Connection connection);

  /**
   * A batch as one message for each item, and any other message as it is. Only the last has the
   * batch's token, which would skip the rest if the stream were resumed from an earlier one.
   */
  final List<M> unpack(M message) {
    List<T> items = batch(message);
    if (items.isEmpty()) {
      return Collections.singletonList(message);
    }
    List<M> singles = new ArrayList<>(items.size());
    for (T item : items) {
      boolean isLast = singles.size() == items.size() - 1;
      singles.add(single(item, isLast ? resumeToken(message) : ""));
    }
    return singles;
  }

  /** The items of a batch, or none if the message is of another kind. */
  abstract List<T> batch(M message);

  abstract M single(T item, String resumeToken);

  abstract String resumeToken(M message);

  /** Takes a message that is no batch. */
  abstract void accept(M message);

  abstract boolean isSynced(M message);

  abstract Optional<Heartbeat> heartbeat(M message);

  /** Asks what became of an item that a snapshot lacked. */
  abstract CompletableFuture<T> lookUp(Connection connection, T doubtful);

  /** A list that has a doubtful item with new labels if it still matches the selector. */
  abstract Optional<CompletableFuture<List<T>>> listSelected(Connection connection, T found);

  abstract String uid(T item);

  abstract List<Transition> history(T item);

  /** As a number, which also orders a state that these stubs don't know. */
  abstract int state(T item);

  abstract boolean hasEnded(T item);

  abstract Map<String, String> labels(T item);

  abstract boolean isDeleted(T item);

  /** The verdict for an item that vanished. */
  abstract T lost(T last, Transition ending);

  final Listener<T> listener() {
    return listener;
  }

  /** The token that continues after the last message. */
  final String token() {
    return token;
  }

  final void keepToken(String next) {
    if (!next.isEmpty()) {
      token = next;
    }
  }

  /** A stream showed an item. */
  final void see(T item) {
    unseen.remove(uid(item));
    doubtful.remove(uid(item));
    if (hasEnded(item)) {
      reportEnded(item);
    } else if (!endings.contains(uid(item))) {
      reportUnfinished(item);
    }
  }

  /** Follows an unfinished item that a look-up gave, even if no stream ever shows it. */
  final void adopt(T item) {
    if (!unfinished.containsKey(uid(item))) {
      doubtful.add(uid(item));
      reportUnfinished(item);
    }
  }

  /** An item left the label selector. */
  final void remove(String uid) {
    unseen.remove(uid);
    doubtful.remove(uid);
    T last = unfinished.remove(uid);
    if (last != null) {
      listener.onRemoved(last);
    } else if (endings.contains(uid)) {
      endings.putGone(uid);
    }
  }

  final void beginSnapshot() {
    doubtful.clear();
    unseen.addAll(unfinished.keySet());
    unseen.addAll(endings.present());
  }

  final void endSnapshot() {
    for (String uid : unseen) {
      if (unfinished.containsKey(uid)) {
        doubtful.add(uid);
      } else {
        endings.putGone(uid);
      }
    }
    unseen.clear();
  }

  /** The items to look up. Each stays here until it is settled, or a stream shows it. */
  final List<T> doubtful() {
    return doubtful.stream().map(unfinished::get).collect(Collectors.toList());
  }

  /** Whether a doubtful item was found unfinished, with labels that the selector may not match. */
  final boolean mayHaveLeft(String selector, T found) {
    return !selector.isEmpty()
        && !hasEnded(found)
        && !labels(found).equals(labels(unfinished.get(uid(found))));
  }

  /** A look-up found a doubtful item. */
  final void found(T item, boolean isSelected) {
    String uid = uid(item);
    if (hasEnded(item)) {
      doubtful.remove(uid);
      reportEnded(item);
      endings.putGone(uid);
    } else if (!isSelected) {
      remove(uid);
    }
    // Otherwise it still matches, and the stream's replica is behind the one that answered.
  }

  /** A look-up of a doubtful item was answered with NOT_FOUND. */
  final void notFound(T last, Instant now) {
    Timestamp time = Timestamp.newBuilder().setSeconds(now.getEpochSecond()).build();
    Transition ending =
        Transition.newBuilder().setState(TaskState.TASK_STATE_LOST).setTime(time).build();
    found(lost(last, ending), true);
  }

  /** A look-up got no answer. The item goes last, so that it can't hold up the others. */
  final void postpone(T item) {
    doubtful.remove(uid(item));
    doubtful.add(uid(item));
  }

  private void reportEnded(T item) {
    String uid = uid(item);
    boolean isRepeat = endings.contains(uid);
    unfinished.remove(uid);
    if (isDeleted(item)) {
      endings.putGone(uid);
    } else {
      endings.putPresent(uid);
    }
    if (isRepeat) {
      listener.onUpdatedAfterEnd(item);
    } else {
      listener.onEnded(item);
    }
  }

  /** A snapshot repeats what is known, and another replica's may be older than that. */
  private void reportUnfinished(T item) {
    T last = unfinished.get(uid(item));
    if (last == null || (state(item) >= state(last) && !item.equals(last))) {
      unfinished.put(uid(item), item);
      listener.onChanged(item);
    }
  }
}
