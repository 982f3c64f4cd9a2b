package dev.podherd.client;

import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import org.junit.jupiter.api.Test;

class PacingTest {
  @Test
  void aWatchThatHasWorkedWaitsAMinuteForEachNewToken() {
    PodherdException refused = new PodherdException(Status.UNAUTHENTICATED, "");
    Pacing pacing = new Pacing();
    for (double random : new double[] {0, 1}) {
      pacing.onProgress();
      long waited = 0;
      while (waited < 100_000 && pacing.shouldRetry(refused)) {
        waited += pacing.nextDelayMillis(random);
      }
      assertTrue(waited >= 60_000 && waited <= 65_000, waited + " ms");
    }
  }
}
