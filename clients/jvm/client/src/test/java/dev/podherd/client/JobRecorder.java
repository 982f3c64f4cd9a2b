package dev.podherd.client;

import dev.podherd.v1.Job;

/** Keeps what a watch on Jobs reports as lines, such as "ended etl FAILED Error". */
final class JobRecorder extends Lines implements JobListener {
  @Override
  public void onEnded(Job job) {
    lines.add(("ended " + describe(job) + " " + job.getReason()).trim());
  }

  @Override
  public void onChanged(Job job) {
    lines.add("changed " + describe(job));
  }

  @Override
  public void onUpdatedAfterEnd(Job job) {
    lines.add("updated " + job.getName() + (job.getJobDeleted() ? " deleted" : ""));
  }

  @Override
  public void onRemoved(Job job) {
    lines.add("removed " + job.getName());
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

  private static String describe(Job job) {
    return job.getName() + " " + job.getState().name().replace("TASK_STATE_", "");
  }
}
