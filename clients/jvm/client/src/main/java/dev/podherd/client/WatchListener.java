package dev.podherd.client;

import dev.podherd.v1.Task;

/**
 * What a {@link TaskWatch} reports.
 *
 * <p>Calls come in order, on the watch's own thread, and may block: the stream waits for them. An
 * exception from one ends the watch.
 */
@FunctionalInterface
public interface WatchListener {
  /** A task has its verdict. Called once for each UID, also for tasks that ended earlier. */
  void onEnded(Task task);

  /** An unfinished task appeared or changed. Its state never moves backward. */
  default void onChanged(Task task) {}

  /** An ended task was sent again, perhaps because its sidecars stopped or its pod is gone. */
  default void onUpdatedAfterEnd(Task task) {}

  /** An unfinished task, given as last seen, left the label selector. It has not ended. */
  default void onRemoved(Task task) {}

  /** One of the request's expected keys has no pod. Called once for each key. */
  default void onMissing(String key) {}

  /** Everything up to now has been reported. Called again after each reconnection. */
  default void onSynced() {}

  /** States may be out of date: podherd is out of reach, or can't reach the API server. */
  default void onStale(String why) {}

  /** States are current again, after {@link #onStale}. */
  default void onLive() {}
}
