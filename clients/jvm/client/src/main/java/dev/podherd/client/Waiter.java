package dev.podherd.client;

import com.google.protobuf.Timestamp;
import dev.podherd.v1.Task;
import io.grpc.Status;
import java.util.Comparator;
import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;

/** Waits until no watched task is unfinished, and gives the newest of those that ended. */
final class Waiter implements WatchListener {
  private static final Comparator<Task> BY_CREATION =
      Comparator.comparingLong(task -> creationTime(task).getSeconds());

  final CompletableFuture<Task> result = new CompletableFuture<>();
  private final Set<String> unfinished = new HashSet<>();
  private Task newest;
  private boolean isSynced;

  @Override
  public void onChanged(Task task) {
    unfinished.add(task.getUid());
  }

  @Override
  public void onEnded(Task task) {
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

  private static Timestamp creationTime(Task task) {
    return task.getHistoryCount() == 0
        ? Timestamp.getDefaultInstance()
        : task.getHistory(0).getTime();
  }
}
