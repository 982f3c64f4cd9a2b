package dev.podherd.client;

import dev.podherd.v1.Heartbeat;
import java.util.Optional;
import java.util.concurrent.ExecutionException;

/**
 * The calls behind a {@link WatchLoop}.
 *
 * @param <T> the items that are watched: tasks or Jobs
 * @param <M> the stream's messages
 */
interface Source<T, M> {
  Tracker<T> tracker();

  /** Opens a stream that continues after the last message. */
  WatchStream<M> open();

  /** Passes a message to the tracker. */
  void accept(M message);

  boolean isSynced(M message);

  Optional<Heartbeat> heartbeat(M message);

  /** Asks what became of an item that a snapshot lacked. */
  T lookUp(T doubtful) throws ExecutionException, InterruptedException;

  /** Whether an item that was looked up still passes the watch's label selector. */
  boolean isSelected(T found) throws ExecutionException, InterruptedException;
}
