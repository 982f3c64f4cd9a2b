package dev.podherd.client;

import static dev.podherd.client.Messages.*;
import static dev.podherd.v1.TaskState.*;
import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.testing.Await;
import dev.podherd.v1.*;
import io.grpc.Status;
import io.grpc.stub.ServerCallStreamObserver;
import io.grpc.stub.StreamObserver;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Against a simulated server, for the faults that the real one can't be made to show on cue. */
class TaskWatchTest {
  private record Call(
      WatchTaskStatesRequest request, ServerCallStreamObserver<WatchTaskStatesResponse> out) {
    void send(WatchTaskStatesResponse... messages) {
      List.of(messages).forEach(out::onNext);
    }

    void fail(Status status) {
      out.onError(status.asException());
    }
  }

  private final BlockingQueue<Call> calls = new LinkedBlockingQueue<>();
  private final BlockingQueue<StreamObserver<GetTaskResponse>> lookUps =
      new LinkedBlockingQueue<>();
  private final BlockingQueue<ListTasksRequest> lists = new LinkedBlockingQueue<>();
  private final Recorder seen = new Recorder();
  private SimulatedServer server;
  private PodherdClient client;

  @BeforeEach
  void connect() throws IOException {
    var service =
        new PodLifecycleServiceGrpc.PodLifecycleServiceImplBase() {
          @Override
          public void watchTaskStates(
              WatchTaskStatesRequest request, StreamObserver<WatchTaskStatesResponse> out) {
            var call = new Call(request, (ServerCallStreamObserver<WatchTaskStatesResponse>) out);
            call.out.setOnCancelHandler(() -> {});
            // An interval so long that a slow machine is never taken for a silent server.
            call.send(heartbeat(true, 3600));
            calls.add(call);
          }

          @Override
          public void getTask(GetTaskRequest request, StreamObserver<GetTaskResponse> out) {
            lookUps.add(out);
          }

          /** Only the task "kept" matches, and it is on the second page. */
          @Override
          public void listTasks(ListTasksRequest request, StreamObserver<ListTasksResponse> out) {
            lists.add(request);
            var page = ListTasksResponse.newBuilder();
            if (request.getPageToken().isEmpty()) {
              page.setNextPageToken("2");
            } else {
              page.addTasks(task("kept", TASK_STATE_RUNNING));
            }
            out.onNext(page.build());
            out.onCompleted();
          }
        };
    server = new SimulatedServer(service);
    client = server.client;
  }

  @AfterEach
  void disconnect() {
    server.close();
  }

  @Test
  void aSilentStreamIsLeftAndResumed() throws Exception {
    client.watch(ALL, seen);
    Call silent = calls.take();
    silent.send(SYNCED, heartbeat(true, 0).toBuilder().setResumeToken("42").build());

    assertEquals("42", calls.take().request.getResumeToken());
    Await.until("the silent call's end", silent.out::isCancelled);
    seen.await("live");
    assertEquals(List.of("synced", "stale", "live"), seen.lines);
  }

  @Test
  void aBatchIsReportedInOrderAndResumedAfter() throws Exception {
    client.watch(ALL, seen);
    Call call = calls.take();
    assertTrue(call.request.getAllowBatches());
    Task running = task("a", TASK_STATE_RUNNING);
    call.send(batch("42", running, task("b", TASK_STATE_FAILED), task("a", TASK_STATE_KILLED)));
    call.fail(Status.UNAVAILABLE);

    assertEquals("42", calls.take().request.getResumeToken());
    seen.await("live");
    assertEquals(
        List.of("changed a RUNNING", "ended b FAILED", "ended a KILLED", "stale", "live"),
        seen.lines);
  }

  @Test
  void aListenerThatClosesItsWatchHearsNoMoreOfTheBatch() throws Exception {
    CompletableFuture<TaskWatch> watch = new CompletableFuture<>();
    WatchListener closing =
        task -> {
          seen.onEnded(task);
          watch.join().close();
        };
    watch.complete(client.watch(ALL, closing));
    calls.take().send(batch("42", task("a", TASK_STATE_FAILED), task("b", TASK_STATE_FAILED)));

    watch.get().done().get();
    assertEquals(List.of("ended a FAILED"), seen.lines);
  }

  @Test
  void onlyNotFoundMeansLost() throws Exception {
    client.watch(ALL, seen);
    Call call = calls.take();
    call.send(of("a", TASK_STATE_RUNNING), SYNCED, RESET, SYNCED);
    lookUps.take().onError(Status.UNAVAILABLE.asException());
    call.send(heartbeat(false, 3600));
    seen.await("stale");
    assertEquals(List.of(), seen.sorted("ended"));

    call.send(heartbeat(true, 3600));
    lookUps.take().onError(Status.NOT_FOUND.asException());
    seen.await("ended a LOST PodNotFound");
  }

  @Test
  void newLabelsRemoveATaskOnlyIfTheSelectorNoLongerListsIt() throws Exception {
    client.watch(ALL.toBuilder().setLabelSelector("!adopted").build(), seen);
    Call call = calls.take();
    for (String name : List.of("left", "kept")) {
      Task task = task(name, TASK_STATE_RUNNING);
      call.send(of(task), RESET, SYNCED);
      StreamObserver<GetTaskResponse> out = lookUps.take();
      out.onNext(
          GetTaskResponse.newBuilder().setTask(task.toBuilder().putLabels("a", "b")).build());
      out.onCompleted();
    }
    call.send(of("kept", TASK_STATE_SUCCEEDED));
    Await.until("the ending", () -> !seen.sorted("ended").isEmpty());

    assertEquals(List.of("removed left"), seen.sorted("removed"));
    assertEquals("!adopted", lists.take().getLabelSelector());
  }

  @Test
  void aRefusedLookUpEndsTheWatchAndLosesNoTask() throws Exception {
    TaskWatch watch = client.watch(ALL, seen);
    calls.take().send(of("a", TASK_STATE_RUNNING), SYNCED, RESET, SYNCED);
    lookUps.take().onError(Status.PERMISSION_DENIED.asException());

    assertEquals(Status.Code.PERMISSION_DENIED, Await.failure(watch.done()).code());
    assertEquals(List.of(), seen.sorted("ended"));
  }

  @Test
  void aRefusedTokenIsTriedAgainButNotForEver() throws Exception {
    TaskWatch watch = client.watch(ALL, seen);
    for (int attempt = 0; attempt < 5; attempt++) {
      calls.take().fail(Status.UNAUTHENTICATED);
    }
    assertEquals(Status.Code.UNAUTHENTICATED, Await.failure(watch.synced()).code());
  }

  @Test
  void aSlowListenerHoldsTheStreamBack() throws Exception {
    CompletableFuture<Void> entered = new CompletableFuture<>();
    CompletableFuture<Void> released = new CompletableFuture<>();
    client.watch(
        ALL,
        task -> {
          entered.complete(null);
          released.join();
          seen.onEnded(task);
        });
    Call call = calls.take();
    call.send(of("first", TASK_STATE_FAILED));
    entered.get();

    int sent = 1;
    while (call.out.isReady() && sent < 1000) {
      call.send(of("task" + sent++, TASK_STATE_FAILED));
    }
    released.complete(null);

    int total = sent;
    assertTrue(total < 100, total + " messages were taken while the listener was busy");
    Await.until("every ending", () -> seen.lines.size() == total);
  }

  @Test
  void aListenersExceptionEndsTheWatchEvenIfItLooksTransient() throws Exception {
    RuntimeException thrown = new PodherdException(Status.UNAVAILABLE, "");
    TaskWatch watch =
        client.watch(
            ALL,
            task -> {
              throw thrown;
            });
    calls.take().send(of("a", TASK_STATE_FAILED));

    assertSame(thrown, assertThrows(ExecutionException.class, watch.done()::get).getCause());
  }

  @Test
  void waitForSeesPastAnEarlierPodOfTheKey() throws Exception {
    CompletableFuture<Task> ending = client.waitFor("etl", "nightly");
    Call call = calls.take();
    call.send(of("first", TASK_STATE_KILLED), of("retry", TASK_STATE_RUNNING), SYNCED);
    answer(task("retry", TASK_STATE_RUNNING));
    call.send(of("retry", TASK_STATE_SUCCEEDED));
    answer(task("retry", TASK_STATE_SUCCEEDED));

    assertEquals("retry", ending.get().getUid());
    Await.until("the watch's end", call.out::isCancelled);
  }

  @Test
  void anEndedNamesakeIsPassedOverEvenForAPodThatNoStreamShows() throws Exception {
    CompletableFuture<Task> ending = client.waitFor("etl", "nightly");
    Call call = calls.take();
    call.send(of("old", TASK_STATE_SUCCEEDED), SYNCED);
    Await.until("a look-up", () -> ending.isDone() || !lookUps.isEmpty());
    assertFalse(ending.isDone());
    lookUps.take().onError(Status.UNAVAILABLE.asException());
    call.send(heartbeat(true, 3600));
    answer(task("new", TASK_STATE_RUNNING));
    call.send(heartbeat(true, 3600));
    answer(task("new", TASK_STATE_FAILED));
    answer(task("new", TASK_STATE_FAILED));

    assertEquals(task("new", TASK_STATE_FAILED), ending.get());
  }

  @Test
  void aWaitWithASelectorAsksForAListBeforeItTakesAnEnding() throws Exception {
    var ending = client.waitFor(ALL.toBuilder().setLabelSelector("app=etl").build());
    Call call = calls.take();
    call.send(of("old", TASK_STATE_SUCCEEDED), SYNCED);
    answer(task("old", TASK_STATE_SUCCEEDED));
    assertEquals("app=etl", lists.take().getLabelSelector());
    call.send(of("kept", TASK_STATE_FAILED));
    answer(task("kept", TASK_STATE_FAILED));

    assertEquals(task("kept", TASK_STATE_FAILED), ending.get());
  }

  @Test
  void aWaitByPodNameWatchesOnlyItsKeyOnceThePodExists() throws Exception {
    var byName = GetTaskRequest.newBuilder().setNamespace("etl").setPodName("nightly").build();
    CompletableFuture<Task> ending = client.waitFor(byName);
    answer(task("nightly", TASK_STATE_RUNNING).toBuilder().setKey("its/key").build());
    Call call = calls.take();
    assertEquals(List.of("its/key"), call.request.getKeysList());
    call.send(of("nightly", TASK_STATE_FAILED), SYNCED);
    answer(task("nightly", TASK_STATE_FAILED));
    assertEquals(TASK_STATE_FAILED, ending.get().getState());

    client.waitFor(byName);
    lookUps.take().onError(Status.NOT_FOUND.asException());
    assertEquals(List.of(), calls.take().request.getKeysList());
  }

  @Test
  void aKeyThatOnlyTheHistoryHasIsFound() throws Exception {
    CompletableFuture<Task> ending = client.waitFor("etl", "nightly");
    calls.take().send(SYNCED);
    answer(task("nightly", TASK_STATE_SUCCEEDED));

    assertEquals(TASK_STATE_SUCCEEDED, ending.get().getState());
  }

  @Test
  void aWaitSaysWhatHoldsItUp() throws Exception {
    var waiter = new Waiter<>(new TaskTarget(client, ALL, "", "typo"));
    waiter.listenTo(new TaskTracker(ALL, waiter, 1));
    try (Warnings warnings = new Warnings()) {
      waiter.warnIfAbsent();
      waiter.onChanged(task("typo", TASK_STATE_RUNNING));
      waiter.warnIfAbsent();
      assertEquals(
          List.of("still waiting for the task typo: podherd has not answered"), warnings.lines);
    }
    waiter.onStale("connection refused");
    waiter.onStillStale("podherd's database is down");
    waiter.timeOut();

    String message = Await.failure(waiter.result).getMessage();
    assertTrue(message.endsWith("not live: podherd's database is down"), message);
  }

  @Test
  void aDrainThatFailsIsLoggedThoughNobodyAsks() {
    try (Warnings warnings = new Warnings()) {
      client.drainNode(DrainNodeRequest.getDefaultInstance(), step -> {});
      Await.until("the warning", () -> !warnings.lines.isEmpty());
      assertTrue(warnings.lines.get(0).startsWith("DrainNode did not complete: UNIMPLEMENTED"));
    }
  }

  private void answer(Task task) throws InterruptedException {
    StreamObserver<GetTaskResponse> out = lookUps.take();
    out.onNext(GetTaskResponse.newBuilder().setTask(task).build());
    out.onCompleted();
  }

  @Test
  void cancellingAWaitOrClosingTheClientEndsTheCalls() throws Exception {
    CompletableFuture<Task> cancelled = client.waitFor("etl", "a");
    Call call = calls.take();
    cancelled.cancel(true);
    Await.until("the watch's end", call.out::isCancelled);

    CompletableFuture<Task> waiting = client.waitFor("etl", "b");
    TaskWatch watch = client.watch(ALL, seen);
    client.close();
    assertEquals(Status.Code.CANCELLED, Await.failure(waiting).code());
    assertNull(watch.done().get());
    assertEquals(Status.Code.UNAVAILABLE, Await.failure(client.watch(ALL, seen).done()).code());
  }
}
