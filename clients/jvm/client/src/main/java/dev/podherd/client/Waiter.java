package dev.podherd.client;

import io.grpc.Status;
import java.time.Duration;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.logging.Logger;

/**
 * Waits for the verdict of a task or a Job.
 *
 * <p>The watch says when to look, and a look-up says which one is meant: the stream may show the
 * verdict of an earlier namesake before it shows the new one, and lacks what has left memory.
 */
final class Waiter<T> implements Listener<T> {
  private static final Logger LOG = Logger.getLogger(PodherdClient.class.getName());

  /** How long one that can't be looked up by name may take to reach podherd's cache. */
  private static final Duration TIME_TO_APPEAR = Duration.ofSeconds(3);

  final CompletableFuture<T> result = new CompletableFuture<>();
  private final Target<T> target;
  private final Pacing pacing = new Pacing();
  private final Set<String> unfinished = new HashSet<>();
  private final Map<String, T> ended = new HashMap<>();
  private Tracker<T, ?> tracker;
  private T newestEnded;
  private long firstSyncNanos;
  private boolean shouldAskAgain;
  private boolean isSynced;
  private boolean hasSeenAnEnding;

  // A timer's thread reads these, to say what held the wait up.
  private volatile boolean isAnswered;
  private volatile T lastUnfinished;
  private volatile String outage = "";
  private volatile String lookUpFailure = "";

  Waiter(Target<T> target) {
    this.target = target;
  }

  /** Names the tracker that reports to this, before its watch starts. */
  void listenTo(Tracker<T, ?> tracker) {
    this.tracker = tracker;
  }

  /** Fails the wait, with what held it up. */
  void timeOut() {
    String message = target + " was not seen to end in time: " + whyNot();
    result.completeExceptionally(
        new PodherdException(Status.DEADLINE_EXCEEDED.withDescription(message), ""));
  }

  /** A wait for a mistyped name would otherwise look like one for a slow task. */
  void warnIfAbsent() {
    if (!result.isDone() && lastUnfinished == null) {
      LOG.warning("still waiting for " + target + ": " + whyNot());
    }
  }

  @Override
  public void onChanged(T item) {
    if (target.matches(item)) {
      target.onSeen(item);
      unfinished.add(tracker.uid(item));
      lastUnfinished = item;
    }
  }

  @Override
  public void onEnded(T item) {
    if (target.matches(item)) {
      target.onSeen(item);
      hasSeenAnEnding |= isSynced;
      ended.put(tracker.uid(item), item);
      if (newestEnded == null || created(item) >= created(newestEnded)) {
        newestEnded = item;
      }
      onRemoved(item);
    }
  }

  @Override
  public void onRemoved(T item) {
    unfinished.remove(tracker.uid(item));
    if (isSynced && unfinished.isEmpty()) {
      lastUnfinished = null;
      settle();
    }
  }

  @Override
  public void onMissing(String key) {
    Status status = Status.NOT_FOUND.withDescription("no pod has the key " + key);
    result.completeExceptionally(new PodherdException(status, "TASK_NOT_FOUND"));
  }

  @Override
  public void onSynced() {
    if (!isSynced) {
      isSynced = true;
      firstSyncNanos = System.nanoTime();
    }
    settle();
  }

  @Override
  public void onStale(String why) {
    outage = why;
  }

  @Override
  public void onStillStale(String why) {
    outage = why;
  }

  @Override
  public void onLiveHeartbeat() {
    outage = "";
    if (shouldAskAgain) {
      settle();
    }
  }

  private void settle() {
    shouldAskAgain = false;
    // A UID has no namesake.
    if (target.hasUid() && (newestEnded != null || !unfinished.isEmpty())) {
      complete(newestEnded);
      return;
    }
    try {
      Optional<T> answer = target.lookUp(Optional.ofNullable(newestEnded));
      isAnswered = true;
      lookUpFailure = "";
      if (answer.isPresent()) {
        onFound(answer.get());
      } else {
        onNotFound();
      }
    } catch (ExecutionException failed) {
      onFailure((PodherdException) failed.getCause());
    } catch (InterruptedException closed) {
      Thread.currentThread().interrupt();
    }
  }

  private void onFound(T answer) {
    target.onSeen(answer);
    // The replica that answered may be behind the stream's.
    T meant = ended.getOrDefault(tracker.uid(answer), answer);
    if (!tracker.hasEnded(meant)) {
      tracker.adopt(meant);
    } else if (newestEnded != null && created(newestEnded) > created(meant)) {
      complete(newestEnded);
    } else {
      complete(meant);
    }
  }

  private void onNotFound() {
    // What had ended before the wait began may be a namesake of something that podherd won't judge.
    if (hasSeenAnEnding) {
      complete(newestEnded);
    }
    if (!target.hasUid()) {
      return;
    }
    if (target.hasFullName() || System.nanoTime() - firstSyncNanos > TIME_TO_APPEAR.toNanos()) {
      result.completeExceptionally(target.notFound());
    } else {
      shouldAskAgain = true;
    }
  }

  private void onFailure(PodherdException error) {
    if (!pacing.shouldRetry(error)) {
      result.completeExceptionally(error);
      return;
    }
    if (lookUpFailure.isEmpty()) {
      LOG.warning("can't yet look up " + target + ", and keeps trying: " + error.getMessage());
    }
    lookUpFailure = error.getMessage();
    shouldAskAgain = true;
  }

  private void complete(T verdict) {
    if (verdict != null && unfinished.isEmpty()) {
      result.complete(verdict);
    }
  }

  private String whyNot() {
    T last = lastUnfinished;
    if (!outage.isEmpty()) {
      return "the watch is not live: " + outage;
    } else if (last != null) {
      return "it was last " + States.name(tracker.state(last));
    } else if (!lookUpFailure.isEmpty()) {
      return "its look-up failed with " + lookUpFailure;
    }
    return isAnswered ? "there is none so far" : "podherd has not answered";
  }

  private long created(T item) {
    return States.creationSecond(tracker.history(item));
  }
}
