package dev.podherd.client;

import dev.podherd.v1.Task;

/** Keeps what a watch reports as lines, such as "ended etl-1 FAILED Error". */
class Recorder extends Lines implements WatchListener {
  @Override
  public void onEnded(Task task) {
    lines.add(("ended " + describe(task) + " " + task.getReason()).trim());
  }

  @Override
  public void onChanged(Task task) {
    lines.add("changed " + describe(task));
  }

  @Override
  public void onUpdatedAfterEnd(Task task) {
    lines.add("updated " + task.getPodName() + (task.getPodDeleted() ? " deleted" : ""));
  }

  @Override
  public void onRemoved(Task task) {
    lines.add("removed " + task.getPodName());
  }

  @Override
  public void onMissing(String key) {
    lines.add("missing " + key);
  }

  @Override
  public void onSynced() {
    lines.add("synced");
  }

  @Override
  public void onStale(String why) {
    lines.add("stale");
  }

  @Override
  public void onLive() {
    lines.add("live");
  }

  private static String describe(Task task) {
    return task.getPodName() + " " + task.getState().name().replace("TASK_STATE_", "");
  }
}
