package dev.podherd.client;

import java.util.concurrent.CompletableFuture;
import java.util.logging.Logger;

/**
 * A watch that heals itself: it reconnects, resumes, and finds out what became of the tasks that a
 * new snapshot lacks. It runs on a daemon thread of its own.
 */
public final class TaskWatch implements AutoCloseable {
  private static final Logger LOG = Logger.getLogger(TaskWatch.class.getName());

  final WatchLoop<?, ?> loop;

  TaskWatch(Connection connection, TaskTracker tracker) {
    loop = new WatchLoop<>(connection, tracker, LOG, "task");
  }

  /** Completes once the first snapshot has been reported, and fails if the watch ends before. */
  public CompletableFuture<Void> synced() {
    return loop.synced();
  }

  /**
   * Completes when the watch is closed. Fails with the listener's exception, or with a {@link
   * PodherdException} that calling again would not mend, such as PERMISSION_DENIED.
   */
  public CompletableFuture<Void> done() {
    return loop.done();
  }

  /** Ends the watch. A listener call in progress is interrupted and waited for. */
  @Override
  public void close() {
    loop.close();
  }
}
