package dev.podherd.client;

import dev.podherd.v1.*;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CompletableFuture;

/** Reads the messages of WatchTaskStates, and writes the requests that follow from them. */
final class TaskTracker extends Tracker<Task, WatchTaskStatesResponse> {
  private final WatchTaskStatesRequest request;
  private final Set<String> expectedKeys;

  TaskTracker(WatchTaskStatesRequest request, Listener<Task> listener, int rememberedEndings) {
    super(request.getResumeToken(), listener, rememberedEndings);
    this.request = request.toBuilder().setAllowBatches(true).build();
    this.expectedKeys = new LinkedHashSet<>(request.getExpectedKeysList());
  }

  /** The request that continues after the last message. */
  WatchTaskStatesRequest nextRequest() {
    return request.toBuilder()
        .setResumeToken(token())
        .clearExpectedKeys()
        .addAllExpectedKeys(expectedKeys)
        .build();
  }

  @Override
  WatchStream<WatchTaskStatesResponse> open(Connection connection) {
    return connection.watch(PodLifecycleServiceGrpc.getWatchTaskStatesMethod(), nextRequest());
  }

  @Override
  List<Task> batch(WatchTaskStatesResponse message) {
    return message.getBatch().getTasksList();
  }

  @Override
  WatchTaskStatesResponse single(Task task, String resumeToken) {
    return WatchTaskStatesResponse.newBuilder().setTask(task).setResumeToken(resumeToken).build();
  }

  @Override
  String resumeToken(WatchTaskStatesResponse message) {
    return message.getResumeToken();
  }

  @Override
  boolean isSynced(WatchTaskStatesResponse message) {
    return message.hasSynced();
  }

  @Override
  Optional<Heartbeat> heartbeat(WatchTaskStatesResponse message) {
    return message.hasHeartbeat() ? Optional.of(message.getHeartbeat()) : Optional.empty();
  }

  @Override
  void accept(WatchTaskStatesResponse message) {
    switch (message.getEventCase()) {
      case TASK:
        expectedKeys.remove(message.getTask().getKey());
        see(message.getTask());
        break;
      case REMOVED:
        remove(message.getRemoved().getUid());
        break;
      case MISSING:
        if (expectedKeys.remove(message.getMissing().getKey())) {
          listener().onMissing(message.getMissing().getKey());
        }
        break;
      case RESET:
        beginSnapshot();
        break;
      case SYNCED:
        endSnapshot();
        break;
      default:
        break;
    }
    keepToken(message.getResumeToken());
  }

  @Override
  CompletableFuture<Task> lookUp(Connection connection, Task doubtful) {
    GetTaskRequest get =
        GetTaskRequest.newBuilder()
            .setCluster(request.getCluster())
            .setUid(doubtful.getUid())
            .setNamespace(doubtful.getNamespace())
            .setPodName(doubtful.getPodName())
            .build();
    return connection.unary(
        PodLifecycleServiceGrpc.getGetTaskMethod(), get, GetTaskResponse::getTask);
  }

  @Override
  Optional<CompletableFuture<List<Task>>> listSelected(Connection connection, Task found) {
    return selectorCheck(found).map(list -> Pages.tasks(connection, list));
  }

  /** A list that tells whether a doubtful task with new labels still matches the selector. */
  Optional<ListTasksRequest> selectorCheck(Task found) {
    if (!mayHaveLeft(request.getLabelSelector(), found)) {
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

  @Override
  String uid(Task task) {
    return task.getUid();
  }

  @Override
  List<Transition> history(Task task) {
    return task.getHistoryList();
  }

  @Override
  int state(Task task) {
    return task.getStateValue();
  }

  @Override
  boolean hasEnded(Task task) {
    return Tasks.hasEnded(task);
  }

  @Override
  Map<String, String> labels(Task task) {
    return task.getLabelsMap();
  }

  @Override
  boolean isDeleted(Task task) {
    return task.getPodDeleted();
  }

  @Override
  Task lost(Task last, Transition ending) {
    return last.toBuilder()
        .setState(ending.getState())
        .setReason("PodNotFound")
        .setMessage("the pod vanished, and podherd has no verdict for it")
        .setFault(Fault.FAULT_UNKNOWN)
        .setPodDeleted(true)
        .clearStuck()
        .clearExitCode()
        .clearReasonContainer()
        .addHistory(ending)
        .build();
  }
}
