package dev.podherd.client;

import dev.podherd.v1.*;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import java.util.function.Function;

/**
 * A client of one podherd. It is thread-safe, and meant to be kept.
 *
 * <p>A future fails with a {@link PodherdException}, and cancelling it cancels the call. Only
 * watches call again by themselves.
 */
public final class PodherdClient implements AutoCloseable {
  private final Connection connection;
  private final int rememberedEndings;
  private final Set<TaskWatch> watches = ConcurrentHashMap.newKeySet();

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
    TaskWatch watch =
        new TaskWatch(connection, request, Objects.requireNonNull(listener), rememberedEndings);
    watches.add(watch);
    watch.done().whenComplete((ignored, error) -> watches.remove(watch));
    watch.start();
    return watch;
  }

  /** Waits for the ending of the task with this key, whose pod need not exist yet. */
  public CompletableFuture<Task> waitFor(String namespace, String key) {
    return waitFor(
        WatchTaskStatesRequest.newBuilder().addNamespaces(namespace).addKeys(key).build());
  }

  /**
   * Waits until a matching task has ended and none is unfinished, and gives the newest. Fails with
   * NOT_FOUND if one of the request's expected keys is missing.
   */
  public CompletableFuture<Task> waitFor(WatchTaskStatesRequest request) {
    Waiter waiter = new Waiter();
    TaskWatch watch = watch(request, waiter);
    watch
        .done()
        .whenComplete(
            (ignored, error) ->
                waiter.result.completeExceptionally(
                    error == null ? Connection.closed() : error.getCause()));
    waiter.result.whenComplete((task, error) -> watch.stop());
    return waiter.result;
  }

  /** Gives one task and its pod's warning Events, or fails with NOT_FOUND. */
  public CompletableFuture<GetTaskResponse> getTask(GetTaskRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getGetTaskMethod(), request, Function.identity());
  }

  /** Gives the matching tasks of every page. */
  public CompletableFuture<List<Task>> listTasks(ListTasksRequest request) {
    CompletableFuture<List<Task>> result = new CompletableFuture<>();
    listFrom(request, new ArrayList<>(), result);
    return result;
  }

  /** Deletes an unfinished task's pod, and gives the task once that has begun. */
  public CompletableFuture<Task> killTask(KillTaskRequest request) {
    return connection.unary(
        PodLifecycleServiceGrpc.getKillTaskMethod(), request, KillTaskResponse::getTask);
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
    List<TaskWatch> open = new ArrayList<>(watches);
    open.forEach(TaskWatch::stop);
    // Before waiting for the listeners, one of which may be waiting for a call.
    connection.shutdown();
    open.forEach(TaskWatch::close);
  }

  private void listFrom(
      ListTasksRequest request, List<Task> tasks, CompletableFuture<List<Task>> result) {
    connection
        .unary(PodLifecycleServiceGrpc.getListTasksMethod(), request, Function.identity())
        .whenComplete(
            (page, error) -> {
              if (error != null) {
                result.completeExceptionally(error);
                return;
              }
              tasks.addAll(page.getTasksList());
              String next = page.getNextPageToken();
              if (next.isEmpty()) {
                result.complete(tasks);
              } else if (!result.isDone()) {
                listFrom(request.toBuilder().setPageToken(next).build(), tasks, result);
              }
            });
  }
}
