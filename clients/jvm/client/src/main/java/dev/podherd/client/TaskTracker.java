package dev.podherd.client;

import dev.podherd.v1.Fault;
import dev.podherd.v1.GetTaskRequest;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.Task;
import dev.podherd.v1.Transition;
import dev.podherd.v1.WatchTaskStatesRequest;
import dev.podherd.v1.WatchTaskStatesResponse;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Optional;
import java.util.Set;

/** Reads the messages of WatchTaskStates, and writes the requests that follow from them. */
final class TaskTracker extends Tracker<Task> {
  private final WatchTaskStatesRequest request;
  private final WatchListener listener;
  private final Set<String> expectedKeys;

  TaskTracker(WatchTaskStatesRequest request, WatchListener listener, int rememberedEndings) {
    super(request.getResumeToken(), Listener.of(listener), rememberedEndings);
    this.request = request;
    this.listener = listener;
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
          listener.onMissing(message.getMissing().getKey());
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

  GetTaskRequest lookUpRequest(Task doubtful) {
    return GetTaskRequest.newBuilder()
        .setCluster(request.getCluster())
        .setUid(doubtful.getUid())
        .setNamespace(doubtful.getNamespace())
        .setPodName(doubtful.getPodName())
        .build();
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
