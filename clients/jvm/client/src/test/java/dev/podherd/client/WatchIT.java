package dev.podherd.client;

import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.podherd.testing.Await;
import dev.podherd.testing.Cluster;
import dev.podherd.testing.Server;
import dev.podherd.v1.WatchTaskStatesRequest;
import io.grpc.Status;
import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The real podherd on a real control plane, with a simulated kubelet. */
class WatchIT {
  @TempDir Path directory;
  private final Cluster cluster = new Cluster();
  private final Recorder seen = new Recorder();
  private final WatchTaskStatesRequest request =
      WatchTaskStatesRequest.newBuilder()
          .addNamespaces(cluster.name)
          .setLabelSelector("app=etl")
          .build();

  @Test
  void everyEndingArrivesOnceThoughPodherdIsKilledMidStream() throws Exception {
    List.of("before", "during", "after", "vanishes", "leaves").forEach(cluster::run);
    try (Server server = new Server(directory, "");
        PodherdClient client = PodherdClient.builder(server.address()).build()) {
      client.watch(request.toBuilder().addExpectedKeys("never").build(), seen).synced().get();
      cluster.finish("before", 0);
      seen.await("ended before SUCCEEDED Completed");
      seen.await("missing never");

      server.kill();
      seen.await("stale");
      cluster.finish("during", 3);
      cluster.remove("vanishes");
      cluster.kubectl("label", "pod", "leaves", "app-");
      cluster.run("newborn");
      cluster.finish("newborn", 0);
      server.start();

      seen.await("live");
      seen.await("updated before");
      seen.await("removed leaves");
      seen.await("ended vanishes LOST PodNotFound");
      cluster.finish("after", 0);
      seen.await("ended after SUCCEEDED Completed");
      cluster.remove("after");
      seen.await("updated after deleted");
    }

    assertEquals(
        List.of(
            "ended after SUCCEEDED Completed",
            "ended before SUCCEEDED Completed",
            "ended during FAILED Error",
            "ended newborn SUCCEEDED Completed",
            "ended vanishes LOST PodNotFound"),
        seen.sorted("ended"));
    assertEquals(List.of("removed leaves"), seen.sorted("removed"));
    assertEquals(List.of("missing never"), seen.sorted("missing"));
  }

  @Test
  void aBadRequestEndsTheWatchAndAMissingKeyEndsAWait() {
    try (Server server = new Server(directory, "");
        PodherdClient client = PodherdClient.builder(server.address()).build()) {
      for (var bad :
          List.of(
              request.toBuilder().setLabelSelector("in ("), request.toBuilder().setCluster("x"))) {
        PodherdException error = Await.failure(client.watch(bad.build(), seen).done());
        assertEquals(Status.Code.INVALID_ARGUMENT, error.code());
      }
      assertEquals(List.of(), seen.lines);

      var never = request.toBuilder().addKeys("never").addExpectedKeys("never").build();
      assertEquals(Status.Code.NOT_FOUND, Await.failure(client.waitFor(never)).code());
    }
  }
}
