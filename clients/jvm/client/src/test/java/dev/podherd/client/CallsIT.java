package dev.podherd.client;

import static dev.podherd.testing.Cluster.RUNNING;
import static dev.podherd.testing.Cluster.exited;
import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.testing.Await;
import dev.podherd.testing.Cluster;
import dev.podherd.testing.Server;
import dev.podherd.v1.*;
import io.grpc.Status;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Every call but the watch: the real podherd on a real control plane, with a simulated kubelet. */
class CallsIT {
  private static Server server;
  private static PodherdClient client;
  private final Cluster cluster = new Cluster();

  @BeforeAll
  static void start(@TempDir Path directory) {
    server = new Server(directory, "");
    client = PodherdClient.builder(server.address()).build();
  }

  @AfterAll
  static void stop() {
    client.close();
    server.close();
  }

  private GetTaskRequest named(String pod) {
    return GetTaskRequest.newBuilder().setNamespace(cluster.name).setPodName(pod).build();
  }

  @Test
  void tasksAreFoundListedAndKilled() throws Exception {
    var info = client.getServerInfo(GetServerInfoRequest.getDefaultInstance()).get();
    assertTrue(info.getClusters(0).getSynced());

    List.of("a", "b", "c").forEach(pod -> cluster.createPod(pod, "", "main"));
    assertEquals("c", client.getTask(named("c")).get().getTask().getKey());
    var inPages = ListTasksRequest.newBuilder().addNamespaces(cluster.name).setPageSize(1).build();
    assertEquals(
        List.of("a", "b", "c"),
        client.listTasks(inPages).get().stream().map(Task::getKey).sorted().toList());

    var ending = client.waitFor(cluster.name, "a");
    client
        .killTask(KillTaskRequest.newBuilder().setNamespace(cluster.name).setKey("a").build())
        .get();
    cluster.remove("a");
    assertEquals("Cancelled", ending.get().getReason());

    PodherdException error = Await.failure(client.getTask(named("nothing")));
    assertEquals(Status.Code.NOT_FOUND, error.code());
    assertEquals("TASK_NOT_FOUND", error.reason());
  }

  @Test
  void aWaitTakesAPodNameOrAUidAndGivesUpOnOneThatDoesNotExist() throws Exception {
    cluster.run("reused");
    cluster.finish("reused", 0);
    String old = client.waitFor(named("reused")).get().getUid();
    cluster.remove("reused");
    cluster.run("reused");
    var ending = client.waitFor(named("reused"));
    cluster.finish("reused", 3);
    assertEquals(3, ending.get().getExitCode());
    var byUid = named("reused").toBuilder().setUid(old);
    assertEquals(TaskState.TASK_STATE_SUCCEEDED, client.waitFor(byUid.build()).get().getState());

    var never = client.waitFor(byUid.setUid("00000000-0000-0000-0000-000000000000").build());
    assertEquals("TASK_NOT_FOUND", Await.failure(never).reason());
  }

  @Test
  void aWaitThatTimesOutNamesTheOutage() {
    try (PodherdClient lonely = PodherdClient.builder("127.0.0.1:1").build()) {
      var job = GetJobRequest.newBuilder().setName("a").build();
      Duration timeout = Duration.ofSeconds(3);
      for (var wait :
          List.of(lonely.waitFor(named("a"), timeout), lonely.waitForJob(job, timeout))) {
        PodherdException error = Await.failure(wait);
        assertEquals(Status.Code.DEADLINE_EXCEEDED, error.code());
        assertTrue(error.getMessage().contains("not live: UNAVAILABLE"), error::getMessage);
      }
    }
  }

  @Test
  void aSidecarIsStopped() throws Exception {
    cluster.createPod("held", "", "main", "istio-proxy");
    cluster.report("held", "Running", Map.of("main", exited(0), "istio-proxy", RUNNING));
    Task task = client.waitFor(cluster.name, "held").get();
    assertTrue(Tasks.isHeldBySidecar(task));

    List<SidecarStep> steps = new CopyOnWriteArrayList<>();
    var dryRun = Tasks.shutdownRequest(task).toBuilder().setDryRun(true).build();
    client.shutdownSidecar(dryRun, step -> steps.add(step.getStep())).get();
    assertTrue(steps.contains(SidecarStep.SIDECAR_STEP_PLANNED), steps::toString);

    var done =
        client.shutdownSidecar(Tasks.shutdownRequest(task), step -> steps.add(step.getStep()));
    Await.until(
        "the request", () -> steps, seen -> seen.contains(SidecarStep.SIDECAR_STEP_REQUESTED));
    cluster.report("held", "Succeeded", Map.of("main", exited(0), "istio-proxy", exited(0)));
    assertEquals(SidecarStep.SIDECAR_STEP_DONE, done.get().getStep());
    assertTrue(steps.contains(SidecarStep.SIDECAR_STEP_STOPPED), steps::toString);
  }

  @Test
  void aRollIsListedAndCancelled() throws Exception {
    cluster.run("busy");
    client.getTask(named("busy")).get();
    var request = DrainNodesRequest.newBuilder().addNodes(cluster.name).build();
    var id = new CompletableFuture<String>();
    client.drainNodes(request, step -> id.complete(step.getRollId()));
    var cancel = CancelDrainRequest.newBuilder().setRollId(id.get()).build();

    List<Roll> rolls = client.listRolls(ListDrainsRequest.getDefaultInstance()).get();
    assertTrue(rolls.stream().anyMatch(roll -> roll.getId().equals(cancel.getRollId())));
    assertEquals(RollState.ROLL_STATE_CANCELLED, client.cancelRoll(cancel).get().getState());
  }

  @Test
  void aNodeIsDrainedAndResumed() throws Exception {
    cluster.run("busy");
    client.getTask(named("busy")).get();
    var drain = DrainNodeRequest.newBuilder().setNode(cluster.name).build();
    List<DrainStep> steps = new CopyOnWriteArrayList<>();
    var first = client.drainNode(drain, step -> steps.add(step.getStep()));
    Await.until("a wait", () -> steps, seen -> seen.contains(DrainStep.DRAIN_STEP_WAITING));
    first.cancel(true);

    List<Drain> drains = client.listDrains(ListDrainsRequest.getDefaultInstance()).get();
    assertTrue(drains.stream().anyMatch(listed -> listed.getNode().equals(cluster.name)));
    var cancel = CancelDrainRequest.newBuilder().setNode(cluster.name).build();
    assertEquals(DrainState.DRAIN_STATE_CANCELLED, client.cancelDrain(cancel).get().getState());

    var second = client.drainNode(drain, step -> {});
    cluster.finish("busy", 0);
    assertEquals(DrainStep.DRAIN_STEP_DONE, second.get().getStep());

    cluster.reportNodeReady();
    var resume = ResumeNodesRequest.newBuilder().addNodes(cluster.name).build();
    assertEquals(
        ResumeStep.RESUME_STEP_DONE, client.resumeNodes(resume, step -> {}).get().getStep());
  }
}
