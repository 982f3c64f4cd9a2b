package dev.podherd.client;

import dev.podherd.v1.GetTaskRequest;
import dev.podherd.v1.GetTaskResponse;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesRequest;
import io.grpc.Status;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.logging.Logger;

/** The newest of the tasks that pass a watch's filters, and have the UID or pod name if given. */
final class TaskTarget implements Target<Task> {
  private static final Logger LOG = Logger.getLogger(PodherdClient.class.getName());

  /** A wait goes on while any task is unfinished, so those come last. */
  private static final Comparator<Task> BY_CLAIM =
      Comparator.comparing((Task task) -> !Tasks.hasEnded(task))
          .thenComparingLong(task -> States.creationSecond(task.getHistoryList()));

  private final WatchTaskStatesRequest filters;
  private final PodherdClient client;
  private final String uid;
  private final String podName;
  private boolean hasWarned;

  TaskTarget(PodherdClient client, WatchTaskStatesRequest filters, String uid, String podName) {
    this.client = client;
    this.filters = filters;
    this.uid = uid;
    this.podName = podName;
  }

  static TaskTarget of(PodherdClient client, GetTaskRequest request) {
    if (request.getUid().isEmpty()
        && request.getKey().isEmpty()
        && request.getPodName().isEmpty()) {
      throw new IllegalArgumentException("waitFor needs a uid, a key or a pod name");
    }
    WatchTaskStatesRequest filters =
        WatchTaskStatesRequest.newBuilder()
            .setCluster(request.getCluster())
            .addAllNamespaces(Target.filter(request.getNamespace()))
            .addAllProfiles(Target.filter(request.getProfile()))
            .addAllKeys(Target.filter(request.getKey()))
            .build();
    return new TaskTarget(client, filters, request.getUid(), request.getPodName());
  }

  /**
   * A watch can't filter by UID or pod name, so it asks for the key that the task has. Only where
   * that can't be looked up does it follow all the tasks that pass the filters.
   */
  CompletableFuture<WatchTaskStatesRequest> watchRequest() {
    if (filters.getKeysCount() > 0 || name().isEmpty()) {
      return CompletableFuture.completedFuture(filters);
    }
    String namespace = orAny(filters.getNamespacesList()).get(0);
    String profile = orAny(filters.getProfilesList()).get(0);
    return client
        .getTask(request(namespace, profile, ""))
        .thenApply(found -> filters.toBuilder().addKeys(found.getTask().getKey()).build())
        .exceptionally(error -> filters);
  }

  @Override
  public boolean matches(Task task) {
    return (uid.isEmpty() || uid.equals(task.getUid()))
        && (podName.isEmpty() || podName.equals(task.getPodName()));
  }

  @Override
  public boolean hasUid() {
    return !uid.isEmpty();
  }

  @Override
  public boolean hasFullName() {
    return filters.getNamespacesCount() > 0 && !podName.isEmpty();
  }

  /**
   * GetTask makes podherd catch up with the API server, but takes no selector and needs a name.
   * Where it can't say which task is meant, a list that follows it does.
   */
  @Override
  public Optional<Task> lookUp(Optional<Task> newestEnded)
      throws ExecutionException, InterruptedException {
    if (!name().isEmpty() && filters.getLabelSelector().isEmpty()) {
      return getEachKey().stream().max(BY_CLAIM);
    }
    if (!newestEnded.isPresent()) {
      return Optional.empty();
    }
    Task newest = newestEnded.get();
    get(newest.getNamespace(), newest.getProfile(), newest.getKey());
    ListTasksRequest list =
        ListTasksRequest.newBuilder()
            .setCluster(filters.getCluster())
            .addAllNamespaces(filters.getNamespacesList())
            .setLabelSelector(filters.getLabelSelector())
            .addAllProfiles(filters.getProfilesList())
            .addAllKeys(filters.getKeysList())
            .build();
    List<Task> tasks = new ArrayList<>(client.listTasks(list).get());
    // First, so that it wins a tie: the stream had it last.
    tasks.add(0, newest);
    return tasks.stream().max(BY_CLAIM);
  }

  @Override
  public PodherdException notFound() {
    Status status = Status.NOT_FOUND.withDescription("no such task has the UID " + uid);
    return new PodherdException(status, "TASK_NOT_FOUND");
  }

  @Override
  public void onSeen(Task task) {
    if (!hasWarned && !task.getJobName().isEmpty()) {
      hasWarned = true;
      LOG.warning(
          String.format(
              "the pod %1$s/%2$s is one try of the Job %3$s, which may retry it or need more pods,"
                  + " so waitFor may not give the Job's result: use waitForJob(\"%1$s\", \"%3$s\")",
              task.getNamespace(), task.getPodName(), task.getJobName()));
    }
  }

  @Override
  public String toString() {
    return name().isEmpty() ? "a matching task" : "the task " + name();
  }

  private String name() {
    if (hasUid()) {
      return uid;
    }
    return podName.isEmpty() ? String.join(" or ", filters.getKeysList()) : podName;
  }

  private List<Task> getEachKey() throws ExecutionException, InterruptedException {
    List<Task> found = new ArrayList<>();
    for (String namespace : orAny(filters.getNamespacesList())) {
      for (String profile : orAny(filters.getProfilesList())) {
        for (String key : orAny(filters.getKeysList())) {
          get(namespace, profile, key).ifPresent(found::add);
        }
      }
    }
    return found;
  }

  private Optional<Task> get(String namespace, String profile, String key)
      throws ExecutionException, InterruptedException {
    return Target.unlessNotFound(client.getTask(request(namespace, profile, key)))
        .map(GetTaskResponse::getTask);
  }

  private GetTaskRequest request(String namespace, String profile, String key) {
    return GetTaskRequest.newBuilder()
        .setCluster(filters.getCluster())
        .setNamespace(namespace)
        .setProfile(profile)
        .setKey(key)
        .setUid(uid)
        .setPodName(podName)
        .build();
  }

  private static List<String> orAny(List<String> filter) {
    return filter.isEmpty() ? Collections.singletonList("") : filter;
  }
}
