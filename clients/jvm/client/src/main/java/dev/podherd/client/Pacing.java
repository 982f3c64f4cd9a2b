package dev.podherd.client;

import io.grpc.Status;
import java.time.Duration;

/** How long a watch waits for a message, and whether and when it calls again. */
final class Pacing {
  private static final long FIRST_DELAY_MILLIS = 100;
  private static final long MAX_DELAY_MILLIS = 5_000;
  private static final long MIN_PATIENCE_MILLIS = 1_000;
  private static final long MAX_PATIENCE_MILLIS = Duration.ofDays(1).toMillis();
  private static final int MISSED_HEARTBEATS = 3;

  /** A token can be refused in the moment before its file is replaced. */
  private static final int MAX_REFUSED_TOKENS = 5;

  /** A watch that has worked is worth a longer wait for a new token. */
  private static final long TOKEN_GRACE_MILLIS = Duration.ofMinutes(1).toMillis();

  private long delayMillis = FIRST_DELAY_MILLIS;
  private long patienceMillis = MISSED_HEARTBEATS * 5_000;
  private int refusedTokens;
  private long waitedForTokenMillis;
  private boolean isTokenRefused;
  private boolean hasWorked;

  long patienceMillis() {
    return patienceMillis;
  }

  void onHeartbeat(Duration interval) {
    setPatience(interval.toMillis() * MISSED_HEARTBEATS);
  }

  /** The next server may have a longer interval, and says so only with its first heartbeat. */
  void onSilence() {
    setPatience(patienceMillis * 2);
  }

  void onProgress() {
    delayMillis = FIRST_DELAY_MILLIS;
    waitedForTokenMillis = 0;
    hasWorked = true;
  }

  boolean shouldRetry(PodherdException error) {
    isTokenRefused = error.code() == Status.Code.UNAUTHENTICATED;
    if (!isTokenRefused) {
      return error.isTransient();
    }
    return hasWorked
        ? waitedForTokenMillis < TOKEN_GRACE_MILLIS
        : ++refusedTokens < MAX_REFUSED_TOKENS;
  }

  /** Doubles each time. {@code random}, from 0 to 1, keeps clients from returning together. */
  long nextDelayMillis(double random) {
    long delay = (long) (delayMillis * (1 + random) / 2);
    delayMillis = Math.min(delayMillis * 2, MAX_DELAY_MILLIS);
    if (isTokenRefused) {
      waitedForTokenMillis += delay;
    }
    return delay;
  }

  private void setPatience(long millis) {
    patienceMillis = Math.max(MIN_PATIENCE_MILLIS, Math.min(millis, MAX_PATIENCE_MILLIS));
  }
}
