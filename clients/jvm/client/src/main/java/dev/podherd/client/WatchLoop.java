package dev.podherd.client;

import dev.podherd.v1.Heartbeat;
import io.grpc.Status;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.Function;
import java.util.logging.Logger;

/** The thread of a watch: it reconnects, resumes, and looks up what a new snapshot lacks. */
final class WatchLoop<T, M> {
  private final Connection connection;
  private final Tracker<T, M> tracker;
  private final Listener<T> listener;
  private final Logger log;
  private final String noun;
  private final Pacing pacing = new Pacing();
  private final Thread thread = new Thread(this::run, "podherd-watch");
  private final CompletableFuture<Void> synced = new CompletableFuture<>();
  private final CompletableFuture<Void> done = new CompletableFuture<>();
  private volatile boolean isClosed;
  private boolean isStale;

  /** {@code noun} is what the log calls an item. */
  WatchLoop(Connection connection, Tracker<T, M> tracker, Logger log, String noun) {
    this.connection = connection;
    this.tracker = tracker;
    this.listener = tracker.listener();
    this.log = log;
    this.noun = noun;
  }

  void start() {
    thread.setDaemon(true);
    thread.start();
  }

  CompletableFuture<Void> synced() {
    return synced.thenApply(Function.identity());
  }

  CompletableFuture<Void> done() {
    return done.thenApply(Function.identity());
  }

  /** Ends the watch. A listener call in progress is interrupted and waited for. */
  void close() {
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
        log.severe(() -> "the watch has ended: " + error);
        done.completeExceptionally(error);
        synced.completeExceptionally(error);
      }
    }
    done.complete(null);
    synced.completeExceptionally(Connection.closed());
  }

  /** Follows one stream to its end, and waits until the next is due. */
  private void follow() throws InterruptedException {
    try (WatchStream<M> stream = tracker.open(connection)) {
      while (!isClosed) {
        for (M message : tracker.unpack(next(stream))) {
          if (!isClosed) {
            handle(message);
          }
        }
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

  private M next(WatchStream<M> stream) throws Broken, InterruptedException {
    M message;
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

  private void handle(M message) throws Broken, InterruptedException {
    tracker.accept(message);
    Optional<Heartbeat> heartbeat = tracker.heartbeat(message);
    if (tracker.isSynced(message)) {
      lookUpDoubtful();
      pacing.onProgress();
      if (!isClosed) {
        listener.onSynced();
      }
      synced.complete(null);
    } else if (heartbeat.isPresent()) {
      handleHeartbeat(heartbeat.get());
    }
  }

  private void handleHeartbeat(Heartbeat heartbeat) throws Broken, InterruptedException {
    com.google.protobuf.Duration interval = heartbeat.getInterval();
    pacing.onHeartbeat(Duration.ofSeconds(interval.getSeconds(), interval.getNanos()));
    if (!heartbeat.getLive()) {
      becomeStale(
          heartbeat.hasStoreDownSince()
              ? "podherd's database is down"
              : "podherd's watch on the API server is down");
      return;
    }
    lookUpDoubtful();
    if (isStale && !isClosed) {
      isStale = false;
      log.info(noun + " states are current again");
      listener.onLive();
    }
    if (!isClosed) {
      listener.onLiveHeartbeat();
    }
  }

  /** Stops at the first that podherd can't answer for now. Each live heartbeat tries again. */
  private void lookUpDoubtful() throws Broken, InterruptedException {
    for (T item : tracker.doubtful()) {
      if (isClosed) {
        return;
      }
      try {
        T found = tracker.lookUp(connection, item).get();
        tracker.found(found, isSelected(found));
      } catch (ExecutionException failed) {
        PodherdException error = (PodherdException) failed.getCause();
        if (error.code() == Status.Code.NOT_FOUND) {
          tracker.notFound(item, Instant.now());
        } else if (error.isTransient()) {
          tracker.postpone(item);
          return;
        } else {
          throw new Broken(error);
        }
      }
    }
  }

  private boolean isSelected(T found) throws ExecutionException, InterruptedException {
    Optional<CompletableFuture<List<T>>> selected = tracker.listSelected(connection, found);
    return !selected.isPresent()
        || selected.get().get().stream().map(tracker::uid).anyMatch(tracker.uid(found)::equals);
  }

  private void becomeStale(String why) {
    if (isStale) {
      listener.onStillStale(why);
    } else {
      isStale = true;
      log.warning(() -> noun + " states may be out of date: " + why);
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
