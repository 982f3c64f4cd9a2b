package dev.podherd.client;

import dev.podherd.v1.GetJobResponse;
import dev.podherd.v1.Heartbeat;
import dev.podherd.v1.Job;
import dev.podherd.v1.ListJobsRequest;
import dev.podherd.v1.PodLifecycleServiceGrpc;
import dev.podherd.v1.WatchJobStatesResponse;
import java.util.Optional;
import java.util.concurrent.ExecutionException;

/** The calls behind a watch on Jobs. */
final class JobSource implements Source<Job, WatchJobStatesResponse> {
  private final Connection connection;
  private final JobTracker tracker;

  JobSource(Connection connection, JobTracker tracker) {
    this.connection = connection;
    this.tracker = tracker;
  }

  @Override
  public Tracker<Job> tracker() {
    return tracker;
  }

  @Override
  public WatchStream<WatchJobStatesResponse> open() {
    return connection.watch(
        PodLifecycleServiceGrpc.getWatchJobStatesMethod(), tracker.nextRequest());
  }

  @Override
  public void accept(WatchJobStatesResponse message) {
    tracker.accept(message);
  }

  @Override
  public boolean isSynced(WatchJobStatesResponse message) {
    return message.hasSynced();
  }

  @Override
  public Optional<Heartbeat> heartbeat(WatchJobStatesResponse message) {
    return message.hasHeartbeat() ? Optional.of(message.getHeartbeat()) : Optional.empty();
  }

  @Override
  public Job lookUp(Job doubtful) throws ExecutionException, InterruptedException {
    return connection
        .unary(
            PodLifecycleServiceGrpc.getGetJobMethod(),
            tracker.lookUpRequest(doubtful),
            GetJobResponse::getJob)
        .get();
  }

  @Override
  public boolean isSelected(Job found) throws ExecutionException, InterruptedException {
    Optional<ListJobsRequest> check = tracker.selectorCheck(found);
    return !check.isPresent()
        || Pages.jobs(connection, check.get()).get().stream()
            .anyMatch(job -> job.getUid().equals(found.getUid()));
  }
}
