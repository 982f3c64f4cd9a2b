package dev.podherd.client;

import dev.podherd.v1.*;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;

/** Reads the messages of WatchJobStates, and writes the requests that follow from them. */
final class JobTracker extends Tracker<Job, WatchJobStatesResponse> {
  private final WatchJobStatesRequest request;

  JobTracker(WatchJobStatesRequest request, Listener<Job> listener, int rememberedEndings) {
    super(request.getResumeToken(), listener, rememberedEndings);
    this.request = request.toBuilder().setAllowBatches(true).build();
  }

  /** The request that continues after the last message. */
  WatchJobStatesRequest nextRequest() {
    return request.toBuilder().setResumeToken(token()).build();
  }

  @Override
  WatchStream<WatchJobStatesResponse> open(Connection connection) {
    return connection.watch(PodLifecycleServiceGrpc.getWatchJobStatesMethod(), nextRequest());
  }

  @Override
  List<Job> batch(WatchJobStatesResponse message) {
    return message.getBatch().getJobsList();
  }

  @Override
  WatchJobStatesResponse single(Job job, String resumeToken) {
    return WatchJobStatesResponse.newBuilder().setJob(job).setResumeToken(resumeToken).build();
  }

  @Override
  String resumeToken(WatchJobStatesResponse message) {
    return message.getResumeToken();
  }

  @Override
  boolean isSynced(WatchJobStatesResponse message) {
    return message.hasSynced();
  }

  @Override
  Optional<Heartbeat> heartbeat(WatchJobStatesResponse message) {
    return message.hasHeartbeat() ? Optional.of(message.getHeartbeat()) : Optional.empty();
  }

  @Override
  void accept(WatchJobStatesResponse message) {
    switch (message.getEventCase()) {
      case JOB:
        see(message.getJob());
        break;
      case REMOVED:
        remove(message.getRemoved().getUid());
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
  CompletableFuture<Job> lookUp(Connection connection, Job doubtful) {
    GetJobRequest get =
        GetJobRequest.newBuilder()
            .setCluster(request.getCluster())
            .setUid(doubtful.getUid())
            .setNamespace(doubtful.getNamespace())
            .setName(doubtful.getName())
            .build();
    return connection.unary(PodLifecycleServiceGrpc.getGetJobMethod(), get, GetJobResponse::getJob);
  }

  @Override
  Optional<CompletableFuture<List<Job>>> listSelected(Connection connection, Job found) {
    return selectorCheck(found).map(list -> Pages.jobs(connection, list));
  }

  /** A list that tells whether a doubtful Job with new labels still matches the selector. */
  Optional<ListJobsRequest> selectorCheck(Job found) {
    if (!mayHaveLeft(request.getLabelSelector(), found)) {
      return Optional.empty();
    }
    return Optional.of(
        ListJobsRequest.newBuilder()
            .setCluster(request.getCluster())
            .setLabelSelector(request.getLabelSelector())
            .addNamespaces(found.getNamespace())
            .addNames(found.getName())
            .build());
  }

  @Override
  String uid(Job job) {
    return job.getUid();
  }

  @Override
  List<Transition> history(Job job) {
    return job.getHistoryList();
  }

  @Override
  int state(Job job) {
    return job.getStateValue();
  }

  @Override
  boolean hasEnded(Job job) {
    return Jobs.hasEnded(job);
  }

  @Override
  Map<String, String> labels(Job job) {
    return job.getLabelsMap();
  }

  @Override
  boolean isDeleted(Job job) {
    return job.getJobDeleted();
  }

  @Override
  Job lost(Job last, Transition ending) {
    return last.toBuilder()
        .setState(ending.getState())
        .setReason("JobNotFound")
        .setMessage("the Job vanished, and podherd has no verdict for it")
        .setFault(Fault.FAULT_UNKNOWN)
        .setJobDeleted(true)
        .clearStuck()
        .clearExitCode()
        .addHistory(ending)
        .build();
  }
}
