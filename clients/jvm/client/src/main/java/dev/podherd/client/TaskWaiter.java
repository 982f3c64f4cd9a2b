package dev.podherd.client;

import dev.podherd.v1.Task;
import io.grpc.Status;
import java.util.Comparator;
import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.logging.Logger;

/** Waits until no watched task is unfinished, and gives the newest of those that ended. */
final class TaskWaiter implements WatchListener {
  private static final Logger LOG = Logger.getLogger(PodherdClient.class.getName());
  private static final Comparator<Task> BY_CREATION =
      Comparator.comparingLong(task -> States.creationSecond(task.getHistoryList()));

  final CompletableFuture<Task> result = new CompletableFuture<>();
  private final Set<String> unfinished = new HashSet<>();
  private Task newest;
  private boolean isSynced;
  private boolean hasWarned;

  @Override
  public void onChanged(Task task) {
    warnOfJob(task);
    unfinished.add(task.getUid());
  }

  @Override
  public void onEnded(Task task) {
    warnOfJob(task);
    if (newest == null || BY_CREATION.compare(task, newest) >= 0) {
      newest = task;
    }
    onRemoved(task);
  }

  @Override
  public void onRemoved(Task task) {
    unfinished.remove(task.getUid());
    settle();
  }

  @Override
  public void onMissing(String key) {
    Status status = Status.NOT_FOUND.withDescription("no pod has the key " + key);
    result.completeExceptionally(new PodherdException(status, "TASK_NOT_FOUND"));
  }

  @Override
  public void onSynced() {
    isSynced = true;
    settle();
  }

  private void settle() {
    if (isSynced && unfinished.isEmpty() && newest != null) {
      result.complete(newest);
    }
  }

  private void warnOfJob(Task task) {
    if (!hasWarned && !task.getJobName().isEmpty()) {
      hasWarned = true;
      LOG.warning(
          String.format(
              "the pod %1$s/%2$s is one try of the Job %3$s, which may retry it or need more pods,"
                  + " so waitFor may not give the Job's result: use waitForJob(\"%1$s\", \"%3$s\")",
              task.getNamespace(), task.getPodName(), task.getJobName()));
    }
  }
}
