package dev.podherd.client;

import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;

/** The time limits of waits. Java 8's futures have none of their own. */
final class Timers {
  private static final Duration LONGEST = Duration.ofNanos(Long.MAX_VALUE);
  private static final ScheduledThreadPoolExecutor CLOCK =
      new ScheduledThreadPoolExecutor(1, Timers::daemon);

  static {
    CLOCK.setRemoveOnCancelPolicy(true);
  }

  private Timers() {}

  /** Runs {@code action} after the delay, unless {@code future} is done by then. */
  static void unlessDone(CompletableFuture<?> future, Duration delay, Runnable action) {
    if (delay.compareTo(LONGEST) < 0) {
      // On a thread of its own, since completing a future runs the caller's code, which may block.
      Runnable start = () -> daemon(action).start();
      Future<?> timer = CLOCK.schedule(start, delay.toNanos(), TimeUnit.NANOSECONDS);
      future.whenComplete((value, error) -> timer.cancel(false));
    }
  }

  private static Thread daemon(Runnable work) {
    Thread thread = new Thread(work, "podherd-timer");
    thread.setDaemon(true);
    return thread;
  }
}
