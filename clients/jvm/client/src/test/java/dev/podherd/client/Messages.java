package dev.podherd.client;

import com.google.protobuf.Duration;
import dev.podherd.v1.*;
import java.util.List;

/** Watch messages for tests. A task's UID, name and key are the same. */
final class Messages {
  static final WatchTaskStatesRequest ALL = WatchTaskStatesRequest.getDefaultInstance();
  static final WatchTaskStatesResponse RESET = builder().setReset(Reset.newBuilder()).build();
  static final WatchTaskStatesResponse SYNCED = builder().setSynced(Synced.newBuilder()).build();

  private Messages() {}

  static Task task(String name, TaskState state) {
    return Task.newBuilder().setUid(name).setPodName(name).setKey(name).setState(state).build();
  }

  static WatchTaskStatesResponse of(String name, TaskState state) {
    return of(task(name, state));
  }

  static WatchTaskStatesResponse of(Task task) {
    return builder().setTask(task).build();
  }

  static WatchTaskStatesResponse batch(String resumeToken, Task... tasks) {
    TaskBatch batch = TaskBatch.newBuilder().addAllTasks(List.of(tasks)).build();
    return builder().setBatch(batch).setResumeToken(resumeToken).build();
  }

  static WatchTaskStatesResponse removed(String name) {
    return builder().setRemoved(Removed.newBuilder().setUid(name)).build();
  }

  static WatchTaskStatesResponse missing(String key) {
    return builder().setMissing(Missing.newBuilder().setKey(key)).build();
  }

  static WatchTaskStatesResponse heartbeat(boolean live, long intervalSeconds) {
    Duration interval = Duration.newBuilder().setSeconds(intervalSeconds).build();
    return builder()
        .setHeartbeat(Heartbeat.newBuilder().setLive(live).setInterval(interval))
        .build();
  }

  static WatchTaskStatesResponse.Builder builder() {
    return WatchTaskStatesResponse.newBuilder();
  }
}
