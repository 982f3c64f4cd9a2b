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

/** Against a simulated server, whose stream and look-ups can be made to disagree. */
class JobWaiterTest {
  private static final GetJobRequest BY_UID = GetJobRequest.newBuilder().setUid("mine").build();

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
  void anOldVerdictIsPassedOverForAJobThatTheStreamHasYetToShow() throws Exception {
    var ending = server.client.waitForJob("etl", "nightly");
    Stream stream = jobs.streams.take();
    assertEquals(List.of("nightly"), stream.request().getNamesList());
    stream.send(of(job("old", TASK_STATE_FAILED)), SYNCED);
    jobs.lookUps.take().answer(job("new", TASK_STATE_PENDING));
    stream.send(of(job("new", TASK_STATE_SUCCEEDED)));
    jobs.lookUps.take().answer(job("new", TASK_STATE_RUNNING));

    assertEquals(job("new", TASK_STATE_SUCCEEDED), ending.get());
    Await.until("the watch's end", stream.out()::isCancelled);
  }

  @Test
  void anOldVerdictFromAReplicaThatIsBehindIsPassedOver() throws Exception {
    Job old = job("old", TASK_STATE_FAILED, 1);
    for (long created : List.of(1L, 2L)) {
      var ending = server.client.waitForJob("etl", "nightly");
      Stream stream = jobs.streams.take();
      stream.send(of(job("new", TASK_STATE_RUNNING, created)), of(old), SYNCED);
      jobs.lookUps.take().answer(old);
      Job ended = job("new", TASK_STATE_SUCCEEDED, created);
      stream.send(of(ended));
      LookUp lookUp = jobs.lookUps.take();
      lookUp.answer(created == 1 ? ended : old);

      assertEquals(ended, ending.get());
    }
  }

  @Test
  void aNameIsWaitedForUntilItsJobAppearsAndThroughAnOutage() throws Exception {
    var ending = server.client.waitForJob("etl", "nightly");
    Stream stream = jobs.streams.take();
    stream.send(SYNCED);
    jobs.lookUps.take().fail(Status.NOT_FOUND);
    stream.send(of(job("late", TASK_STATE_SUCCEEDED)));
    jobs.lookUps.take().fail(Status.UNAVAILABLE);
    stream.send(LIVE);
    jobs.lookUps.take().answer(job("late", TASK_STATE_SUCCEEDED));

    assertEquals("late", ending.get().getUid());
  }

  @Test
  void aJobThatVanishesIsLost() throws Exception {
    var ending = server.client.waitForJob("etl", "nightly");
    jobs.streams.take().send(of(job("a", TASK_STATE_RUNNING)), SYNCED, RESET, SYNCED);
    jobs.lookUps.take().answer(job("a", TASK_STATE_RUNNING));
    jobs.lookUps.take().fail(Status.NOT_FOUND);
    jobs.lookUps.take().fail(Status.NOT_FOUND);

    assertEquals(TASK_STATE_LOST, ending.get().getState());
  }

  @Test
  void aUidIsGivenTimeToReachTheCacheAndNoOtherJobCounts() throws Exception {
    var ending = server.client.waitForJob(BY_UID);
    Stream stream = jobs.streams.take();
    stream.send(of(job("other", TASK_STATE_FAILED, 9)), SYNCED);
    jobs.lookUps.take().fail(Status.NOT_FOUND);
    stream.send(of(job("mine", TASK_STATE_SUCCEEDED)));

    assertEquals("mine", ending.get().getUid());
  }

  @Test
  void aUidThatOnlyTheHistoryHasIsFound() throws Exception {
    var ending = server.client.waitForJob(BY_UID);
    jobs.streams.take().send(SYNCED);
    jobs.lookUps.take().answer(job("mine", TASK_STATE_FAILED));

    assertEquals(TASK_STATE_FAILED, ending.get().getState());
  }

  @Test
  void aRefusedLookUpOrCancellingEndsTheWait() throws Exception {
    var refused = server.client.waitForJob("etl", "a");
    jobs.streams.take().send(SYNCED);
    jobs.lookUps.take().fail(Status.PERMISSION_DENIED);
    assertEquals(Status.Code.PERMISSION_DENIED, Await.failure(refused).code());

    var cancelled = server.client.waitForJob("etl", "b");
    Stream stream = jobs.streams.take();
    stream.send(SYNCED);
    jobs.lookUps.take();
    cancelled.cancel(true);
    Await.until("the watch's end", stream.out()::isCancelled);
  }
}
