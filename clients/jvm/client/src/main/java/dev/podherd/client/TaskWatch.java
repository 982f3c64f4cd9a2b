package dev.podherd.client;

import dev.podherd.v1.GetTaskRequest;
import dev.podherd.v1.Heartbeat;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.ListTasksResponse;
import dev.podherd.v1.PodLifecycleServiceGrpc;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesRequest;
import dev.podherd.v1.WatchTaskStatesResponse;
import io.grpc.Status;
import java.time.Duration;
import java.time.Instant;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.Function;
import java.util.logging.Logger;

/**
 * A watch that heals itself: it reconnects, resumes, and finds out what became of the tasks that a
 * new snapshot lacks. It runs on a daemon thread of its own.
 */
public final class TaskWatch implements AutoCloseable {
  private static final Logger LOG = Logger.getLogger(TaskWatch.class.getName());

  private final Connection connection;
  private final WatchListener listener;
  private final Tracker tracker;
  private final Pacing pacing = new Pacing();
  private final Thread thread = new Thread(this::run, "podherd-watch");
  private final CompletableFuture<Void> synced = new CompletableFuture<>();
  private final CompletableFuture<Void> done = new CompletableFuture<>();
  private volatile boolean isClosed;
  private boolean isStale;

  TaskWatch(
      Connection connection,
      WatchTaskStatesRequest request,
      WatchListener listener,
      int rememberedEndings) {
    this.connection = connection;
    this.listener = listener;
    this.tracker = new Tracker(request, listener, rememberedEndings);
  }

  void start() {
    thread.setDaemon(true);
    thread.start();
  }

  /** Completes once the first snapshot has been reported, and fails if the watch ends before. */
  public CompletableFuture<Void> synced() {
    return synced.thenApply(Function.identity());
  }

  /**
   * Completes when the watch is closed. Fails with the listener's exception, or with a {@link
   * PodherdException} that calling again would not mend, such as PERMISSION_DENIED.
   */
  public CompletableFuture<Void> done() {
    return done.thenApply(Function.identity());
  }

  /** Ends the watch. A listener call in progress is interrupted and waited for. */
  @Override
  public void close() {
    stop();
    if (Thread.currentThread() == thread || done.isDone()) {
      return;
    }
    try {
      thread.join();
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  /** Ends the watch without waiting for it. */
  void stop() {
    boolean wasClosed = isClosed;
    isClosed = true;
    if (!wasClosed && Thread.currentThread() != thread && !done.isDone()) {
      thread.interrupt();
    }
  }

  private void run() {
    try {
      while (!isClosed) {
        follow();
      }
    } catch (Throwable error) {
      if (!isClosed) {
        LOG.severe(() -> "the watch has ended: " + error);
        done.completeExceptionally(error);
        synced.completeExceptionally(error);
      }
    }
    done.complete(null);
    synced.completeExceptionally(Connection.closed());
  }

  /** Follows one stream to its end, and waits until the next is due. */
  private void follow() throws InterruptedException {
    try (WatchStream stream = connection.watch(tracker.nextRequest())) {
      while (!isClosed) {
        handle(next(stream));
      }
    } catch (Broken broken) {
      if (connection.isShutdown() || !pacing.shouldRetry(broken.error)) {
        throw broken.error;
      }
      becomeStale(broken.error.getMessage());
      Thread.sleep(pacing.nextDelayMillis(ThreadLocalRandom.current().nextDouble()));
      connection.skipBackoff();
    }
  }

  private WatchTaskStatesResponse next(WatchStream stream) throws Broken, InterruptedException {
    WatchTaskStatesResponse message;
    try {
      message = stream.next(pacing.patienceMillis());
    } catch (PodherdException error) {
      throw new Broken(error);
    }
    if (message == null) {
      String silence = "no heartbeat for " + pacing.patienceMillis() + " ms";
      pacing.onSilence();
      connection.replaceTransport();
      throw new Broken(new PodherdException(Status.UNAVAILABLE.withDescription(silence), ""));
    }
    return message;
  }

  private void handle(WatchTaskStatesResponse message) throws Broken, InterruptedException {
    tracker.accept(message);
    if (message.hasSynced()) {
      lookUpDoubtful();
      pacing.onProgress();
      if (!isClosed) {
        listener.onSynced();
      }
      synced.complete(null);
    } else if (message.hasHeartbeat()) {
      handle(message.getHeartbeat());
    }
  }

  private void handle(Heartbeat heartbeat) throws Broken, InterruptedException {
    com.google.protobuf.Duration interval = heartbeat.getInterval();
    pacing.onHeartbeat(Duration.ofSeconds(interval.getSeconds(), interval.getNanos()));
    if (!heartbeat.getLive()) {
      becomeStale("podherd's watch on the API server is down");
      return;
    }
    lookUpDoubtful();
    if (isStale && !isClosed) {
      isStale = false;
      LOG.info("task states are current again");
      listener.onLive();
    }
  }

  /** Stops at the first that podherd can't answer for now. Each live heartbeat tries again. */
  private void lookUpDoubtful() throws Broken, InterruptedException {
    for (Task task : tracker.doubtful()) {
      if (isClosed) {
        return;
      }
      try {
        Task found = lookUp(task);
        Optional<ListTasksRequest> check = tracker.selectorCheck(found);
        tracker.found(found, !check.isPresent() || isListed(found.getUid(), check.get()));
      } catch (ExecutionException failed) {
        PodherdException error = (PodherdException) failed.getCause();
        if (error.code() == Status.Code.NOT_FOUND) {
          tracker.notFound(task, Instant.now());
        } else if (error.isTransient()) {
          tracker.postpone(task);
          return;
        } else {
          throw new Broken(error);
        }
      }
    }
  }

  private Task lookUp(Task task) throws ExecutionException, InterruptedException {
    GetTaskRequest request =
        GetTaskRequest.newBuilder()
            .setCluster(tracker.cluster())
            .setUid(task.getUid())
            .setNamespace(task.getNamespace())
            .setPodName(task.getPodName())
            .build();
    return connection
        .unary(PodLifecycleServiceGrpc.getGetTaskMethod(), request, Function.identity())
        .get()
        .getTask();
  }

  private boolean isListed(String uid, ListTasksRequest request)
      throws ExecutionException, InterruptedException {
    while (true) {
      ListTasksResponse page =
          connection
              .unary(PodLifecycleServiceGrpc.getListTasksMethod(), request, Function.identity())
              .get();
      boolean isOnPage = page.getTasksList().stream().anyMatch(task -> task.getUid().equals(uid));
      if (isOnPage || page.getNextPageToken().isEmpty()) {
        return isOnPage;
      }
      request = request.toBuilder().setPageToken(page.getNextPageToken()).build();
    }
  }

  private void becomeStale(String why) {
    if (!isStale) {
      isStale = true;
      LOG.warning(() -> "task states may be out of date: " + why);
      listener.onStale(why);
    }
  }

  /** Tells the watch's own failed calls from those that a listener makes and lets through. */
  private static final class Broken extends Exception {
    private static final long serialVersionUID = 1L;

    final PodherdException error;

    Broken(PodherdException error) {
      this.error = error;
    }
  }
}
