package dev.podherd.client;

import dev.podherd.v1.Job;

/**
 * What a {@link JobWatch} reports.
 *
 * <p>Calls come in order, on the watch's own thread, and may block: the stream waits for them. An
 * exception from one ends the watch.
 */
@FunctionalInterface
public interface JobListener {
  /** A Job has its verdict. Called once for each UID, also for Jobs that ended earlier. */
  void onEnded(Job job);

  /** An unfinished Job appeared or changed. Its state never moves backward. */
  default void onChanged(Job job) {}

  /** An ended Job was sent again, perhaps because it was deleted. */
  default void onUpdatedAfterEnd(Job job) {}

  /** An unfinished Job, given as last seen, left the label selector. It has not ended. */
  default void onRemoved(Job job) {}

  /** Everything up to now has been reported. Called again after each reconnection. */
  default void onSynced() {}

  /** States may be out of date: podherd is out of reach, or can't reach the API server. */
  default void onStale(String why) {}

  /** States are current again, after {@link #onStale}. */
  default void onLive() {}
}
