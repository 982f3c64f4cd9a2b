package dev.podherd.client;

import dev.podherd.v1.GetJobRequest;
import dev.podherd.v1.Job;
import dev.podherd.v1.WatchJobStatesRequest;
import io.grpc.Status;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.function.Supplier;

/**
 * Waits for the verdict of the Job that a GetJobRequest names.
 *
 * <p>The watch says when to look, and GetJob says which Job is meant: the stream may show the
 * verdict of an earlier Job of the name before it shows the new one.
 */
final class JobWaiter implements Listener<Job> {
  /** How long a Job that can't be looked up by name may take to reach podherd's cache. */
  private static final Duration TIME_TO_APPEAR = Duration.ofSeconds(3);

  final CompletableFuture<Job> result = new CompletableFuture<>();
  private final GetJobRequest request;
  private final Supplier<CompletableFuture<Job>> getJob;
  private final Pacing pacing = new Pacing();

  /** By UID, in order of appearance. */
  private final Map<String, Job> watched = new LinkedHashMap<>();

  private long firstSyncNanos;
  private boolean isSynced;
  private boolean shouldAskAgain;

  JobWaiter(GetJobRequest request, Supplier<CompletableFuture<Job>> getJob) {
    this.request = request;
    this.getJob = getJob;
  }

  WatchJobStatesRequest watchRequest() {
    WatchJobStatesRequest.Builder watch =
        WatchJobStatesRequest.newBuilder().setCluster(request.getCluster());
    if (!request.getNamespace().isEmpty()) {
      watch.addNamespaces(request.getNamespace());
    }
    if (!request.getName().isEmpty()) {
      watch.addNames(request.getName());
    }
    return watch.build();
  }

  @Override
  public void onChanged(Job job) {
    if (isCandidate(job)) {
      watched.put(job.getUid(), job);
    }
  }

  @Override
  public void onEnded(Job job) {
    onChanged(job);
    if (isSynced && isCandidate(job)) {
      settle();
    }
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
  public void onLiveHeartbeat() {
    if (shouldAskAgain) {
      settle();
    }
  }

  private boolean isCandidate(Job job) {
    return request.getUid().isEmpty() || request.getUid().equals(job.getUid());
  }

  private void settle() {
    shouldAskAgain = false;
    if (watched.containsKey(request.getUid())) {
      completeIfEnded(watched.get(request.getUid()));
      return;
    }
    try {
      onFound(getJob.get().get());
    } catch (ExecutionException failed) {
      PodherdException error = (PodherdException) failed.getCause();
      if (error.code() == Status.Code.NOT_FOUND) {
        onNotFound(error);
      } else if (pacing.shouldRetry(error)) {
        shouldAskAgain = true;
      } else {
        result.completeExceptionally(error);
      }
    } catch (InterruptedException closed) {
      Thread.currentThread().interrupt();
    }
  }

  private void onFound(Job answer) {
    Job seen = watched.get(answer.getUid());
    Job meant = seen != null && Jobs.hasEnded(seen) ? seen : answer;
    // The replica that answered may be behind the stream's.
    if (watched.values().stream().noneMatch(job -> mayReplace(job, meant))) {
      completeIfEnded(newestWatched().filter(job -> created(job) > created(meant)).orElse(meant));
    }
    // A watch is sure to report the ending only of a Job that it has shown.
    shouldAskAgain = seen == null;
  }

  private void onNotFound(PodherdException error) {
    newestWatched().ifPresent(this::completeIfEnded);
    if (request.getUid().isEmpty()) {
      return;
    }
    boolean wasLookedUpByName = !request.getNamespace().isEmpty() && !request.getName().isEmpty();
    if (wasLookedUpByName || System.nanoTime() - firstSyncNanos > TIME_TO_APPEAR.toNanos()) {
      result.completeExceptionally(error);
    } else {
      shouldAskAgain = true;
    }
  }

  private void completeIfEnded(Job job) {
    if (Jobs.hasEnded(job)) {
      result.complete(job);
    }
  }

  private Optional<Job> newestWatched() {
    return watched.values().stream().reduce((a, b) -> created(a) > created(b) ? a : b);
  }

  /** Creation times are in whole seconds, so an unfinished Job of the same second may be newer. */
  private static boolean mayReplace(Job job, Job meant) {
    return !Jobs.hasEnded(job)
        && !job.getUid().equals(meant.getUid())
        && created(job) >= created(meant);
  }

  private static long created(Job job) {
    return States.creationSecond(job.getHistoryList());
  }
}
