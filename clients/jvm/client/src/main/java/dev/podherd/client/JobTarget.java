package dev.podherd.client;

import dev.podherd.v1.GetJobRequest;
import dev.podherd.v1.Job;
import dev.podherd.v1.WatchJobStatesRequest;
import io.grpc.Status;
import java.util.Optional;
import java.util.concurrent.ExecutionException;

/** The Job that a GetJobRequest names. */
final class JobTarget implements Target<Job> {
  private final PodherdClient client;
  private final GetJobRequest request;

  JobTarget(PodherdClient client, GetJobRequest request) {
    this.client = client;
    this.request = request;
  }

  WatchJobStatesRequest watchRequest() {
    return WatchJobStatesRequest.newBuilder()
        .setCluster(request.getCluster())
        .addAllNamespaces(Target.filter(request.getNamespace()))
        .addAllNames(Target.filter(request.getName()))
        .build();
  }

  @Override
  public boolean matches(Job job) {
    return !hasUid() || request.getUid().equals(job.getUid());
  }

  @Override
  public boolean hasUid() {
    return !request.getUid().isEmpty();
  }

  @Override
  public boolean hasFullName() {
    return !request.getNamespace().isEmpty() && !request.getName().isEmpty();
  }

  @Override
  public Optional<Job> lookUp(Optional<Job> newestEnded)
      throws ExecutionException, InterruptedException {
    return Target.unlessNotFound(client.getJob(request));
  }

  @Override
  public PodherdException notFound() {
    Status status = Status.NOT_FOUND.withDescription("no Job has the UID " + request.getUid());
    return new PodherdException(status, "JOB_NOT_FOUND");
  }

  @Override
  public String toString() {
    return "the Job " + (hasUid() ? request.getUid() : request.getName());
  }
}
