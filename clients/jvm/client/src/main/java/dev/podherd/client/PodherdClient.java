package dev.podherd.client;

import dev.podherd.v1.*;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.logging.Logger;

/**
 * A client of one podherd. It is thread-safe, and meant to be kept.
 *
 * <p>A future fails with a {@link PodherdException}, and cancelling it cancels the call. Only
 * watches and waits call again by themselves.
 */
public final class PodherdClient implements AutoCloseable {
  private static final Logger LOG = Logger.getLogger(PodherdClient.class.getName());
  private static final Duration FOR_EVER = ChronoUnit.FOREVER.getDuration();

  /** After this long, a wait that has yet to see its task or Job says so. */
  private static final Duration TIME_TO_WONDER = Duration.ofSeconds(30);

  private final Connection connection;
  private final int rememberedEndings;
  private final Set<WatchLoop<?, ?>> watches = ConcurrentHashMap.newKeySet();

  PodherdClient(Connection connection, int rememberedEndings) {
    this.connection = connection;
    this.rememberedEndings = rememberedEndings;
  }

  /** Starts to set up a client of the podherd at {@code host:port}. */
  public static PodherdClientBuilder builder(String address) {
    return new PodherdClientBuilder(address);
  }

  /** Reports every matching task and each change to {@code listener}, until it is closed. */
  public TaskWatch watch(WatchTaskStatesRequest request, WatchListener listener) {
    Listener<Task> adapted = Listener.of(Objects.requireNonNull(listener));
    TaskWatch watch =
        new TaskWatch(connection, new TaskTracker(request, adapted, rememberedEndings));
    start(watch.loop);
    return watch;
  }

  /**
   * Waits for the ending of the task with this key, whose pod need not exist yet. A Job's pod is
   * only one try: use {@link #waitForJob(String, String)} for the Job's result.
   */
  public CompletableFuture<Task> waitFor(String namespace, String key) {
    return waitFor(
        WatchTaskStatesRequest.newBuilder().addNamespaces(namespace).addKeys(key).build());
  }

  /**
   * Waits until a matching task has ended and none is unfinished, and gives the newest. Fails with
   * NOT_FOUND if one of the request's expected keys is missing.
   */
  public CompletableFuture<Task> waitFor(WatchTaskStatesRequest request) {
    return waitFor(request, FOR_EVER);
  }

  /** As without a timeout, after which it fails with DEADLINE_EXCEEDED and says what held it up. */
  public CompletableFuture<Task> waitFor(WatchTaskStatesRequest request, Duration timeout) {
    return waitFor(new TaskTarget(this, request, "", ""), timeout);
  }

  /**
   * Waits for the verdict of the task that {@link #getTask} would give. Without a UID it waits for
   * a pod to appear; with one it fails with NOT_FOUND if there is no such task.
   */
  public CompletableFuture<Task> waitFor(GetTaskRequest request) {
    return waitFor(request, FOR_EVER);
  }

  /** As without a timeout, after which it fails with DEADLINE_EXCEEDED and says what held it up. */
  public CompletableFuture<Task> waitFor(GetTaskRequest request, Duration timeout) {
    return waitFor(TaskTarget.of(this, request), timeout);
  }

  /** Gives one task and its pod's warning Events, or fails with NOT_FOUND. */
  public CompletableFuture<GetTaskResponse> getTask(GetTaskRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getGetTaskMethod(), request, Function.identity());
  }

  /** Gives the matching tasks of every page. */
  public CompletableFuture<List<Task>> listTasks(ListTasksRequest request) {
    return Pages.tasks(connection, request);
  }

  /** Gives one page, as for the newest few tasks of a long history. */
  public CompletableFuture<ListTasksResponse> listTasksPage(ListTasksRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getListTasksMethod(), request, Function.identity());
  }

  /** Counts the matching tasks in groups, with the run time that their failures lost. */
  public CompletableFuture<SummarizeTasksResponse> summarizeTasks(SummarizeTasksRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getSummarizeTasksMethod(), request, Function.identity());
  }

  /**
   * Passes a container's log to {@code onPiece}, in order, and completes at its end. {@code
   * onPiece} may block: the stream waits for it. Fails with NOT_FOUND and the reason {@code NO_LOG}
   * if the task has no log, or {@code TASK_NOT_FOUND} if there is no such task.
   */
  public CompletableFuture<Void> getTaskLogs(
      GetTaskLogsRequest request, Consumer<GetTaskLogsResponse> onPiece) {
    return connection.pieces(
        PodLifecycleServiceGrpc.getGetTaskLogsMethod(), request, Objects.requireNonNull(onPiece));
  }

  /**
   * Deletes an unfinished task's pod, and gives the task once that has begun. Logs a warning if
   * that may not end the work, as where a Job will replace the pod.
   */
  public CompletableFuture<Task> killTask(KillTaskRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getKillTaskMethod(),
        request,
        response -> {
          if (!response.getWarning().isEmpty()) {
            LOG.warning(response.getWarning());
          }
          return response.getTask();
        });
  }

  /** Reports every matching Job and each change to {@code listener}, until it is closed. */
  public JobWatch watchJobs(WatchJobStatesRequest request, JobListener listener) {
    Listener<Job> adapted = Listener.of(Objects.requireNonNull(listener));
    JobWatch watch = new JobWatch(connection, new JobTracker(request, adapted, rememberedEndings));
    start(watch.loop);
    return watch;
  }

  /** Waits for the verdict of the newest Job of this name, which need not exist yet. */
  public CompletableFuture<Job> waitForJob(String namespace, String name) {
    return waitForJob(GetJobRequest.newBuilder().setNamespace(namespace).setName(name).build());
  }

  /**
   * Waits for the verdict of the Job that {@link #getJob} would give. Without a UID it waits for a
   * Job to appear; with one it fails with NOT_FOUND if there is no such Job.
   */
  public CompletableFuture<Job> waitForJob(GetJobRequest request) {
    return waitForJob(request, FOR_EVER);
  }

  /** As without a timeout, after which it fails with DEADLINE_EXCEEDED and says what held it up. */
  public CompletableFuture<Job> waitForJob(GetJobRequest request, Duration timeout) {
    JobTarget target = new JobTarget(this, request);
    Waiter<Job> waiter = newWaiter(target, timeout);
    JobTracker tracker = new JobTracker(target.watchRequest(), waiter, rememberedEndings);
    waiter.listenTo(tracker);
    start(new JobWatch(connection, tracker).loop, waiter.result);
    return waiter.result;
  }

  /** Gives one Job, or fails with NOT_FOUND. Of several with one name, it gives the newest. */
  public CompletableFuture<Job> getJob(GetJobRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getGetJobMethod(), request, GetJobResponse::getJob);
  }

  /** Gives the matching Jobs of every page. */
  public CompletableFuture<List<Job>> listJobs(ListJobsRequest request) {
    return Pages.jobs(connection, request);
  }

  /** Gives one page with its gaps, as for the newest few Jobs of a long history. */
  public CompletableFuture<ListJobsResponse> listJobsPage(ListJobsRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getListJobsMethod(), request, Function.identity());
  }

  /** Gives the matching CronJobs of every page. A healthy one has no reason. */
  public CompletableFuture<List<CronJob>> listCronJobs(ListCronJobsRequest request) {
    return Pages.cronJobs(connection, request);
  }

  /** Deletes an unfinished Job and its pods, and gives the Job once that has begun. */
  public CompletableFuture<Job> killJob(KillJobRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getKillJobMethod(), request, KillJobResponse::getJob);
  }

  /** Stops a finished pod's sidecars, and gives the last step once they have terminated. */
  public CompletableFuture<ShutdownSidecarResponse> shutdownSidecar(
      ShutdownSidecarRequest request, Consumer<ShutdownSidecarResponse> onStep) {
    return connection.steps(PodLifecycleServiceGrpc.getShutdownSidecarMethod(), request, onStep);
  }

  /**
   * Empties a node, and gives the last step once it is empty. The drain goes on if the call is
   * cancelled or fails, and a second call attaches to it.
   */
  public CompletableFuture<DrainNodeResponse> drainNode(
      DrainNodeRequest request, Consumer<DrainNodeResponse> onStep) {
    return connection.steps(PodLifecycleServiceGrpc.getDrainNodeMethod(), request, onStep);
  }

  /**
   * Drains nodes a few at a time, and gives the last step once all were drained. Resume or delete
   * each node after its {@code DONE} step. The roll goes on if the call is cancelled or fails.
   */
  public CompletableFuture<DrainNodesResponse> drainNodes(
      DrainNodesRequest request, Consumer<DrainNodesResponse> onStep) {
    return connection.steps(PodLifecycleServiceGrpc.getDrainNodesMethod(), request, onStep);
  }

  /** Gives each roll and what holds it. */
  public CompletableFuture<List<Roll>> listRolls(ListDrainsRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getListDrainsMethod(), request, ListDrainsResponse::getRollsList);
  }

  /** Stops the roll that the request names. Nodes that are cordoned stay so. */
  public CompletableFuture<Roll> cancelRoll(CancelDrainRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getCancelDrainMethod(), request, CancelDrainResponse::getRoll);
  }

  /** Gives each drain and what holds it. */
  public CompletableFuture<List<Drain>> listDrains(ListDrainsRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getListDrainsMethod(), request, ListDrainsResponse::getDrainsList);
  }

  /** Stops a drain. The node stays cordoned. */
  public CompletableFuture<Drain> cancelDrain(CancelDrainRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getCancelDrainMethod(), request, CancelDrainResponse::getDrain);
  }

  /** Lifts podherd's cordons, and gives the last step once the nodes are healthy. */
  public CompletableFuture<ResumeNodesResponse> resumeNodes(
      ResumeNodesRequest request, Consumer<ResumeNodesResponse> onStep) {
    return connection.steps(PodLifecycleServiceGrpc.getResumeNodesMethod(), request, onStep);
  }

  /** Describes the server: versions, clusters and their health, profiles and limits. */
  public CompletableFuture<GetServerInfoResponse> getServerInfo(GetServerInfoRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getGetServerInfoMethod(), request, Function.identity());
  }

  /** Closes the watches, and ends the calls in progress. */
  @Override
  public void close() {
    List<WatchLoop<?, ?>> open = new ArrayList<>(watches);
    open.forEach(WatchLoop::stop);
    // Before waiting for the listeners, one of which may be waiting for a call.
    connection.shutdown();
    open.forEach(WatchLoop::close);
  }

  private CompletableFuture<Task> waitFor(TaskTarget target, Duration timeout) {
    Waiter<Task> waiter = newWaiter(target, timeout);
    target
        .watchRequest()
        .thenAccept(
            request -> {
              TaskTracker tracker = new TaskTracker(request, waiter, rememberedEndings);
              waiter.listenTo(tracker);
              start(new TaskWatch(connection, tracker).loop, waiter.result);
            });
    return waiter.result;
  }

  private static <T> Waiter<T> newWaiter(Target<T> target, Duration timeout) {
    Waiter<T> waiter = new Waiter<>(target);
    Timers.unlessDone(waiter.result, timeout, waiter::timeOut);
    Timers.unlessDone(waiter.result, TIME_TO_WONDER, waiter::warnIfAbsent);
    return waiter;
  }

  private void start(WatchLoop<?, ?> watch) {
    watches.add(watch);
    watch.done().whenComplete((ignored, error) -> watches.remove(watch));
    watch.start();
  }

  /** Whichever of a wait and its watch ends first ends the other. */
  private void start(WatchLoop<?, ?> watch, CompletableFuture<?> result) {
    start(watch);
    watch
        .done()
        .whenComplete(
            (ignored, error) ->
                result.completeExceptionally(
                    error == null ? Connection.closed() : error.getCause()));
    result.whenComplete((value, error) -> watch.stop());
  }
}
