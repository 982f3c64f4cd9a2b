package dev.podherd.client;

import dev.podherd.v1.Job;
import dev.podherd.v1.Task;

/** What a watch reports, whether of tasks or of Jobs. {@link WatchListener} describes the calls. */
interface Listener<T> {
  void onEnded(T item);

  void onChanged(T item);

  default void onUpdatedAfterEnd(T item) {}

  default void onRemoved(T item) {}

  default void onMissing(String key) {}

  void onSynced();

  default void onStale(String why) {}

  /** The outage goes on, perhaps for another reason. */
  default void onStillStale(String why) {}

  default void onLive() {}

  /** A heartbeat said that the states are current. */
  default void onLiveHeartbeat() {}

  static Listener<Task> of(WatchListener listener) {
    return new Listener<Task>() {
      @Override
      public void onEnded(Task task) {
        listener.onEnded(task);
      }

      @Override
      public void onChanged(Task task) {
        listener.onChanged(task);
      }

      @Override
      public void onUpdatedAfterEnd(Task task) {
        listener.onUpdatedAfterEnd(task);
      }

      @Override
      public void onRemoved(Task task) {
        listener.onRemoved(task);
      }

      @Override
      public void onMissing(String key) {
        listener.onMissing(key);
      }

      @Override
      public void onSynced() {
        listener.onSynced();
      }

      @Override
      public void onStale(String why) {
        listener.onStale(why);
      }

      @Override
      public void onLive() {
        listener.onLive();
      }
    };
  }

  static Listener<Job> of(JobListener listener) {
    return new Listener<Job>() {
      @Override
      public void onEnded(Job job) {
        listener.onEnded(job);
      }

      @Override
      public void onChanged(Job job) {
        listener.onChanged(job);
      }

      @Override
      public void onUpdatedAfterEnd(Job job) {
        listener.onUpdatedAfterEnd(job);
      }

      @Override
      public void onRemoved(Job job) {
        listener.onRemoved(job);
      }

      @Override
      public void onSynced() {
        listener.onSynced();
      }

      @Override
      public void onStale(String why) {
        listener.onStale(why);
      }

      @Override
      public void onLive() {
        listener.onLive();
      }
    };
  }
}
