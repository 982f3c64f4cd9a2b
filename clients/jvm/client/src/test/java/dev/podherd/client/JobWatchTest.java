package dev.podherd.client;

import static dev.podherd.client.SimulatedJobs.*;
import static dev.podherd.v1.TaskState.*;
import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.testing.Await;
import dev.podherd.v1.*;
import io.grpc.Status;
import java.io.IOException;
import java.util.List;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Against a simulated server, for the faults that the real one can't be made to show on cue. */
class JobWatchTest {
  private static final WatchJobStatesRequest ALL = WatchJobStatesRequest.getDefaultInstance();

  private final JobRecorder seen = new JobRecorder();
  private final SimulatedJobs jobs = new SimulatedJobs();
  private SimulatedServer server;

  @BeforeEach
  void connect() throws IOException {
    server = new SimulatedServer(jobs);
  }

  @AfterEach
  void disconnect() {
    server.close();
  }

  @Test
  void aSilentStreamIsLeftAndResumed() throws Exception {
    server.client.watchJobs(ALL, seen);
    jobs.streams.take().send(SYNCED, heartbeat(true, 0).toBuilder().setResumeToken("42").build());

    assertEquals("42", jobs.streams.take().request().getResumeToken());
    seen.await("live");
    assertEquals(List.of("synced", "stale", "live"), seen.lines);
  }

  @Test
  void aBatchIsReportedInOrderAndResumedAfter() throws Exception {
    server.client.watchJobs(ALL, seen);
    Stream stream = jobs.streams.take();
    assertTrue(stream.request().getAllowBatches());
    List<Job> batch = List.of(job("a", TASK_STATE_RUNNING), job("a", TASK_STATE_FAILED));
    stream.send(
        message().setBatch(JobBatch.newBuilder().addAllJobs(batch)).setResumeToken("42").build());
    stream.out().onError(Status.UNAVAILABLE.asException());

    assertEquals("42", jobs.streams.take().request().getResumeToken());
    seen.await("live");
    assertEquals(List.of("changed a RUNNING", "ended a FAILED", "stale", "live"), seen.lines);
  }

  @Test
  void aReplicaThatIsBehindMovesNothingBackward() throws Exception {
    server.client.watchJobs(ALL, seen);
    Stream stream = jobs.streams.take();
    stream.send(of(job("a", TASK_STATE_RUNNING)), of(job("b", TASK_STATE_FAILED)), RESET);
    stream.send(of(job("a", TASK_STATE_PENDING)), of(job("b", TASK_STATE_RUNNING)));
    stream.send(of(job("b", TASK_STATE_FAILED)), SYNCED);

    seen.await("synced");
    assertEquals(List.of("changed a RUNNING", "ended b FAILED", "updated b", "synced"), seen.lines);
  }

  @Test
  void aJobThatASnapshotLacksIsLookedUpAndOnlyNotFoundMeansLost() throws Exception {
    server.client.watchJobs(ALL.toBuilder().setCluster("east").build(), seen);
    Stream stream = jobs.streams.take();
    stream.send(of(job("a", TASK_STATE_RUNNING)), RESET, SYNCED);
    LookUp lookUp = jobs.lookUps.take();
    assertEquals(
        GetJobRequest.newBuilder()
            .setCluster("east")
            .setNamespace("etl")
            .setName("a")
            .setUid("a")
            .build(),
        lookUp.request());
    lookUp.fail(Status.UNAVAILABLE);
    stream.send(LIVE);
    jobs.lookUps.take().answer(job("a", TASK_STATE_SUCCEEDED));

    stream.send(of(job("b", TASK_STATE_RUNNING)), RESET, SYNCED);
    jobs.lookUps.take().fail(Status.NOT_FOUND);
    seen.await("ended b LOST JobNotFound");
    assertEquals(List.of("ended a SUCCEEDED", "ended b LOST JobNotFound"), seen.sorted("ended"));
  }

  @Test
  void aJobLeavesTheSelectorOnTheStreamOrBetweenTwo() throws Exception {
    server.client.watchJobs(ALL.toBuilder().setLabelSelector("!adopted").build(), seen);
    Stream stream = jobs.streams.take();
    Job b = job("b", TASK_STATE_RUNNING);
    stream.send(of(job("a", TASK_STATE_RUNNING)), of(b));
    stream.send(message().setRemoved(RemovedJob.newBuilder().setUid("a")).build(), RESET, SYNCED);
    jobs.lookUps.take().answer(b.toBuilder().putLabels("adopted", "yes").build());

    seen.await("synced");
    assertEquals(List.of("removed a", "removed b"), seen.sorted("removed"));
    assertEquals("!adopted", jobs.lists.take().getLabelSelector());
  }

  @Test
  void aRefusalEndsTheWatchAndSoDoesClosingTheClient() throws Exception {
    JobWatch refused = server.client.watchJobs(ALL, seen);
    jobs.streams.take().out().onError(Status.PERMISSION_DENIED.asException());
    assertEquals(Status.Code.PERMISSION_DENIED, Await.failure(refused.done()).code());

    JobWatch open = server.client.watchJobs(ALL, seen);
    server.client.close();
    assertNull(open.done().get());
  }
}
