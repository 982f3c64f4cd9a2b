package dev.podherd.client;

import com.google.protobuf.Timestamp;
import dev.podherd.v1.*;
import io.grpc.Status;
import io.grpc.stub.ServerCallStreamObserver;
import io.grpc.stub.StreamObserver;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/** The calls for Jobs, for a test to answer one by one. Lists are empty. */
final class SimulatedJobs extends PodLifecycleServiceGrpc.PodLifecycleServiceImplBase {
  static final WatchJobStatesResponse RESET = message().setReset(Reset.newBuilder()).build();
  static final WatchJobStatesResponse SYNCED = message().setSynced(Synced.newBuilder()).build();

  /** Its interval is so long that a slow machine is never taken for a silent server. */
  static final WatchJobStatesResponse LIVE = heartbeat(true, 3600);

  record Stream(
      WatchJobStatesRequest request, ServerCallStreamObserver<WatchJobStatesResponse> out) {
    void send(WatchJobStatesResponse... messages) {
      List.of(messages).forEach(out::onNext);
    }
  }

  record LookUp(GetJobRequest request, StreamObserver<GetJobResponse> out) {
    void answer(Job job) {
      out.onNext(GetJobResponse.newBuilder().setJob(job).build());
      out.onCompleted();
    }

    void fail(Status status) {
      out.onError(status.asException());
    }
  }

  final BlockingQueue<Stream> streams = new LinkedBlockingQueue<>();
  final BlockingQueue<LookUp> lookUps = new LinkedBlockingQueue<>();
  final BlockingQueue<ListJobsRequest> lists = new LinkedBlockingQueue<>();

  /** A Job in the namespace "etl" whose name is its UID. */
  static Job job(String uid, TaskState state) {
    return job(uid, state, 0);
  }

  static Job job(String uid, TaskState state, long createdSecond) {
    return Job.newBuilder()
        .setUid(uid)
        .setNamespace("etl")
        .setName(uid)
        .setState(state)
        .addHistory(
            Transition.newBuilder().setTime(Timestamp.newBuilder().setSeconds(createdSecond)))
        .build();
  }

  static WatchJobStatesResponse of(Job job) {
    return message().setJob(job).build();
  }

  static WatchJobStatesResponse heartbeat(boolean live, long intervalSeconds) {
    return message().setHeartbeat(Messages.heartbeat(live, intervalSeconds).getHeartbeat()).build();
  }

  static WatchJobStatesResponse.Builder message() {
    return WatchJobStatesResponse.newBuilder();
  }

  @Override
  public void watchJobStates(
      WatchJobStatesRequest request, StreamObserver<WatchJobStatesResponse> out) {
    var stream = new Stream(request, (ServerCallStreamObserver<WatchJobStatesResponse>) out);
    stream.out.setOnCancelHandler(() -> {});
    stream.send(LIVE);
    streams.add(stream);
  }

  @Override
  public void getJob(GetJobRequest request, StreamObserver<GetJobResponse> out) {
    lookUps.add(new LookUp(request, out));
  }

  @Override
  public void listJobs(ListJobsRequest request, StreamObserver<ListJobsResponse> out) {
    lists.add(request);
    out.onNext(ListJobsResponse.getDefaultInstance());
    out.onCompleted();
  }
}
