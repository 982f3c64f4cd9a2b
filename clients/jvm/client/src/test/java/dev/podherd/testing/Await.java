package dev.podherd.testing;

import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.podherd.client.PodherdException;
import java.time.Duration;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Predicate;
import java.util.function.Supplier;

/** Waits for conditions. The limit is there only to end a test that has already failed. */
public final class Await {
  private static final Duration LIMIT = Duration.ofMinutes(2);

  private Await() {}

  public static <T> T until(String what, Supplier<T> look, Predicate<T> isIt) {
    long start = System.nanoTime();
    for (T seen = look.get(); ; seen = look.get()) {
      if (isIt.test(seen)) {
        return seen;
      }
      if (System.nanoTime() - start > LIMIT.toNanos()) {
        throw new AssertionError("waited in vain for " + what + "; last seen: " + seen);
      }
      LockSupport.parkNanos(Duration.ofMillis(50).toNanos());
    }
  }

  public static void until(String what, BooleanSupplier holds) {
    until(what, holds::getAsBoolean, held -> held);
  }

  public static PodherdException failure(Future<?> call) {
    Throwable cause = assertThrows(ExecutionException.class, call::get).getCause();
    return assertInstanceOf(PodherdException.class, cause);
  }
}
