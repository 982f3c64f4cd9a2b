package example;

import static dev.podherd.testing.Cluster.RUNNING;
import static dev.podherd.testing.Cluster.exited;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.podherd.testing.Await;
import dev.podherd.testing.Cluster;
import dev.podherd.testing.Server;
import dev.podherd.testing.Shell;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * Each example, as a process with only the installed jars, drives the three streaming calls of the
 * real podherd on a real control plane. The kubelet and the sidecar are simulated.
 */
class ExamplesIT {
  @TempDir Path directory;
  private final Cluster cluster = new Cluster();
  private Server server;
  private Process example;

  @BeforeEach
  void start() {
    cluster.createPod("etl", "", "main", "istio-proxy");
    cluster.report("etl", "Running", Map.of("main", RUNNING, "istio-proxy", RUNNING));
    server = new Server(directory, "");
  }

  @AfterEach
  void stop() {
    server.close();
    example.destroyForcibly();
  }

  @Test
  void jobManager() throws Exception {
    launch("example.JobManager", server.address(), cluster.name);
    finishTheTask();
    try (var commands = example.outputWriter()) {
      commands.write("list\ndrain " + cluster.name + "\n");
    }
    assertDrained();
    awaitOutput("etl\tTASK_STATE_FAILED\tError");
  }

  @Test
  void retireNode() throws Exception {
    launch("example.RetireNode", server.address(), cluster.name, "etl");
    finishTheTask();
    assertDrained();
    awaitOutput("etl is TASK_STATE_FAILED, exit code 3");
  }

  private void launch(String... arguments) throws IOException {
    String java = System.getProperty("java.home") + "/bin/java";
    var command = new ArrayList<>(List.of(java, "-XX:TieredStopAtLevel=1", "-cp", "target/lib/*"));
    command.addAll(List.of(arguments));
    example =
        new ProcessBuilder(command)
            .redirectErrorStream(true)
            .redirectOutput(directory.resolve("output").toFile())
            .start();
  }

  private void finishTheTask() {
    awaitOutput("etl is TASK_STATE_RUNNING");
    cluster.report("etl", "Running", Map.of("main", exited(3), "istio-proxy", RUNNING));
    awaitOutput("SIDECAR_STEP_REQUESTED");
    cluster.report("etl", "Failed", Map.of("main", exited(3), "istio-proxy", exited(0)));
    awaitOutput("SIDECAR_STEP_DONE");
  }

  private void assertDrained() throws InterruptedException {
    awaitOutput("DRAIN_STEP_DONE");
    assertEquals(0, example.waitFor(), this::output);
    String path = "jsonpath={.spec.unschedulable}";
    assertEquals("true", cluster.kubectl("get", "node", cluster.name, "-o", path));
  }

  private void awaitOutput(String text) {
    Await.until(text, this::output, seen -> seen.contains(text) || !example.isAlive());
    assertTrue(output().contains(text), this::output);
  }

  private String output() {
    return Shell.read(directory.resolve("output"));
  }
}
