package dev.podherd.client;

import dev.podherd.v1.Fault;
import dev.podherd.v1.GetJobRequest;
import dev.podherd.v1.Job;
import dev.podherd.v1.ListJobsRequest;
import dev.podherd.v1.Transition;
import dev.podherd.v1.WatchJobStatesRequest;
import dev.podherd.v1.WatchJobStatesResponse;
import java.util.Map;
import java.util.Optional;

/** Reads the messages of WatchJobStates, and writes the requests that follow from them. */
final class JobTracker extends Tracker<Job> {
  private final WatchJobStatesRequest request;

  JobTracker(WatchJobStatesRequest request, Listener<Job> listener, int rememberedEndings) {
    super(request.getResumeToken(), listener, rememberedEndings);
    this.request = request;
  }

  /** The request that continues after the last message. */
  WatchJobStatesRequest nextRequest() {
    return request.toBuilder().setResumeToken(token()).build();
  }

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

  GetJobRequest lookUpRequest(Job doubtful) {
    return GetJobRequest.newBuilder()
        .setCluster(request.getCluster())
        .setUid(doubtful.getUid())
        .setNamespace(doubtful.getNamespace())
        .setName(doubtful.getName())
        .build();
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
