package dev.podherd.client;

import com.google.protobuf.Timestamp;
import dev.podherd.v1.Fault;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.Task;
import dev.podherd.v1.TaskState;
import dev.podherd.v1.Transition;
import dev.podherd.v1.WatchTaskStatesRequest;
import dev.podherd.v1.WatchTaskStatesResponse;
import java.time.Instant;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.stream.Collectors;

/** Turns the messages of many streams into one history, with each ending once. Does no I/O. */
final class Tracker {
  private final WatchTaskStatesRequest request;
  private final WatchListener listener;
  private final Endings endings;
  private final Map<String, Task> unfinished = new HashMap<>();
  private final Set<String> expectedKeys;

  /** Known before the current snapshot, and not in it so far. */
  private final Set<String> unseen = new HashSet<>();

  /** Unfinished, and absent from the last snapshot. */
  private final Set<String> doubtful = new LinkedHashSet<>();

  private String token;

  Tracker(WatchTaskStatesRequest request, WatchListener listener, int rememberedEndings) {
    this.request = request;
    this.listener = listener;
    this.endings = new Endings(rememberedEndings);
    this.expectedKeys = new LinkedHashSet<>(request.getExpectedKeysList());
    this.token = request.getResumeToken();
  }

  String cluster() {
    return request.getCluster();
  }

  /** The request that continues after the last message. */
  WatchTaskStatesRequest nextRequest() {
    return request.toBuilder()
        .setResumeToken(token)
        .clearExpectedKeys()
        .addAllExpectedKeys(expectedKeys)
        .build();
  }

  void accept(WatchTaskStatesResponse message) {
    switch (message.getEventCase()) {
      case TASK:
        unseen.remove(message.getTask().getUid());
        doubtful.remove(message.getTask().getUid());
        report(message.getTask());
        break;
      case REMOVED:
        remove(message.getRemoved().getUid());
        break;
      case MISSING:
        if (expectedKeys.remove(message.getMissing().getKey())) {
          listener.onMissing(message.getMissing().getKey());
        }
        break;
      case RESET:
        doubtful.clear();
        unseen.addAll(unfinished.keySet());
        unseen.addAll(endings.present());
        break;
      case SYNCED:
        endSnapshot();
        break;
      default:
        break;
    }
    if (!message.getResumeToken().isEmpty()) {
      token = message.getResumeToken();
    }
  }

  /** The tasks to look up. Each stays here until it is settled, or a stream shows it. */
  List<Task> doubtful() {
    return doubtful.stream().map(unfinished::get).collect(Collectors.toList());
  }

  /** A list that tells whether a doubtful task with new labels still matches the selector. */
  Optional<ListTasksRequest> selectorCheck(Task found) {
    if (Tasks.hasEnded(found) || !mayHaveLeftSelector(found)) {
      return Optional.empty();
    }
    return Optional.of(
        ListTasksRequest.newBuilder()
            .setCluster(request.getCluster())
            .setLabelSelector(request.getLabelSelector())
            .addNamespaces(found.getNamespace())
            .addKeys(found.getKey())
            .build());
  }

  /** A look-up found a doubtful task. */
  void found(Task task, boolean isSelected) {
    String uid = task.getUid();
    if (Tasks.hasEnded(task)) {
      doubtful.remove(uid);
      report(task);
      endings.putGone(uid);
    } else if (!isSelected) {
      remove(uid);
    }
    // Otherwise it still matches, and the stream's replica is behind the one that answered.
  }

  /** A look-up of a doubtful task was answered with NOT_FOUND. */
  void notFound(Task last, Instant now) {
    Timestamp time = Timestamp.newBuilder().setSeconds(now.getEpochSecond()).build();
    found(
        last.toBuilder()
            .setState(TaskState.TASK_STATE_LOST)
            .setReason("PodNotFound")
            .setMessage("the pod vanished, and podherd has no verdict for it")
            .setFault(Fault.FAULT_UNKNOWN)
            .setPodDeleted(true)
            .clearStuck()
            .clearExitCode()
            .clearReasonContainer()
            .addHistory(Transition.newBuilder().setState(TaskState.TASK_STATE_LOST).setTime(time))
            .build(),
        true);
  }

  /** A look-up got no answer. The task goes last, so that it can't hold up the others. */
  void postpone(Task task) {
    doubtful.remove(task.getUid());
    doubtful.add(task.getUid());
  }

  private boolean mayHaveLeftSelector(Task task) {
    return !request.getLabelSelector().isEmpty()
        && !task.getLabelsMap().equals(unfinished.get(task.getUid()).getLabelsMap());
  }

  private void report(Task task) {
    expectedKeys.remove(task.getKey());
    if (Tasks.hasEnded(task)) {
      reportEnded(task);
    } else if (!endings.contains(task.getUid())) {
      reportUnfinished(task);
    }
  }

  private void reportEnded(Task task) {
    boolean isRepeat = endings.contains(task.getUid());
    unfinished.remove(task.getUid());
    if (task.getPodDeleted()) {
      endings.putGone(task.getUid());
    } else {
      endings.putPresent(task.getUid());
    }
    if (isRepeat) {
      listener.onUpdatedAfterEnd(task);
    } else {
      listener.onEnded(task);
    }
  }

  /** A snapshot repeats what is known, and another replica's may be older than that. */
  private void reportUnfinished(Task task) {
    Task last = unfinished.get(task.getUid());
    if (last == null || (task.getStateValue() >= last.getStateValue() && !task.equals(last))) {
      unfinished.put(task.getUid(), task);
      listener.onChanged(task);
    }
  }

  private void remove(String uid) {
    unseen.remove(uid);
    doubtful.remove(uid);
    Task last = unfinished.remove(uid);
    if (last != null) {
      listener.onRemoved(last);
    } else if (endings.contains(uid)) {
      endings.putGone(uid);
    }
  }

  private void endSnapshot() {
    for (String uid : unseen) {
      if (unfinished.containsKey(uid)) {
        doubtful.add(uid);
      } else {
        endings.putGone(uid);
      }
    }
    unseen.clear();
  }
}
