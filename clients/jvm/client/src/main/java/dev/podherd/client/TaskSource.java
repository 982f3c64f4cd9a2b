package dev.podherd.client;

import dev.podherd.v1.GetTaskResponse;
import dev.podherd.v1.Heartbeat;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.PodLifecycleServiceGrpc;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesResponse;
import java.util.Optional;
import java.util.concurrent.ExecutionException;

/** The calls behind a watch on tasks. */
final class TaskSource implements Source<Task, WatchTaskStatesResponse> {
  private final Connection connection;
  private final TaskTracker tracker;

  TaskSource(Connection connection, TaskTracker tracker) {
    this.connection = connection;
    this.tracker = tracker;
  }

  @Override
  public Tracker<Task> tracker() {
    return tracker;
  }

  @Override
  public WatchStream<WatchTaskStatesResponse> open() {
    return connection.watch(
        PodLifecycleServiceGrpc.getWatchTaskStatesMethod(), tracker.nextRequest());
  }

  @Override
  public void accept(WatchTaskStatesResponse message) {
    tracker.accept(message);
  }

  @Override
  public boolean isSynced(WatchTaskStatesResponse message) {
    return message.hasSynced();
  }

  @Override
  public Optional<Heartbeat> heartbeat(WatchTaskStatesResponse message) {
    return message.hasHeartbeat() ? Optional.of(message.getHeartbeat()) : Optional.empty();
  }

  @Override
  public Task lookUp(Task doubtful) throws ExecutionException, InterruptedException {
    return connection
        .unary(
            PodLifecycleServiceGrpc.getGetTaskMethod(),
            tracker.lookUpRequest(doubtful),
            GetTaskResponse::getTask)
        .get();
  }

  @Override
  public boolean isSelected(Task found) throws ExecutionException, InterruptedException {
    Optional<ListTasksRequest> check = tracker.selectorCheck(found);
    return !check.isPresent()
        || Pages.tasks(connection, check.get()).get().stream()
            .anyMatch(task -> task.getUid().equals(found.getUid()));
  }
}
