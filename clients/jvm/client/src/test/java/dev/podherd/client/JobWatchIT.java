package dev.podherd.client;

import static dev.podherd.v1.TaskState.*;
import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.testing.Cluster;
import dev.podherd.testing.Server;
import dev.podherd.v1.*;
import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The real podherd and the real Job controller, with a simulated kubelet. */
class JobWatchIT {
  @TempDir Path directory;
  private final Cluster cluster = new Cluster();
  private final JobRecorder seen = new JobRecorder();

  private String run(String job) {
    return cluster.runNextPod(cluster.createJob(job, 0));
  }

  @Test
  void everyEndingArrivesOnceThoughPodherdIsKilledMidStream() throws Exception {
    String before = run("before");
    String during = run("during");
    String after = run("after");
    List.of("vanishes", "leaves").forEach(this::run);
    var request =
        WatchJobStatesRequest.newBuilder()
            .addNamespaces(cluster.name)
            .setLabelSelector("app=etl")
            .build();
    try (Server server = new Server(directory, "");
        PodherdClient client = PodherdClient.builder(server.address()).build()) {
      client.watchJobs(request, seen).synced().get();
      var waiting = client.waitForJob(cluster.name, "during");
      cluster.finish(before, 0);
      seen.await("ended before SUCCEEDED Completed");

      server.kill();
      seen.await("stale");
      cluster.finish(during, 3);
      cluster.kubectl("delete", "job", "vanishes");
      cluster.kubectl("label", "job", "leaves", "app-");
      server.start();

      seen.await("live");
      seen.await("removed leaves");
      seen.await("ended vanishes LOST JobNotFound");
      seen.await("ended during FAILED Error");
      assertEquals(3, waiting.get().getExitCode());
      cluster.finish(after, 0);
      seen.await("ended after SUCCEEDED Completed");
      cluster.kubectl("delete", "job", "after");
      seen.await("updated after deleted");
    }

    assertEquals(
        List.of(
            "ended after SUCCEEDED Completed",
            "ended before SUCCEEDED Completed",
            "ended during FAILED Error",
            "ended vanishes LOST JobNotFound"),
        seen.sorted("ended"));
    assertEquals(List.of("removed leaves"), seen.sorted("removed"));
  }
}
