package dev.podherd.client;

import static dev.podherd.client.Messages.*;
import static dev.podherd.v1.TaskState.*;
import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesResponse;
import java.time.Instant;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class TrackerTest {
  private final Recorder seen = new Recorder();
  private TaskTracker tracker = new TaskTracker(ALL, Listener.of(seen), 2);

  private void feed(WatchTaskStatesResponse... messages) {
    List.of(messages).forEach(tracker::accept);
  }

  private static Task deleted(Task task) {
    return task.toBuilder().setPodDeleted(true).build();
  }

  @Test
  void aReplicaThatIsBehindMovesNothingBackward() {
    feed(of("a", TASK_STATE_RUNNING), of("b", TASK_STATE_FAILED), SYNCED);
    feed(RESET, of("a", TASK_STATE_STARTING), of("b", TASK_STATE_RUNNING), SYNCED);
    feed(of("a", TASK_STATE_RUNNING), of("b", TASK_STATE_FAILED));

    assertEquals(List.of("changed a RUNNING", "ended b FAILED", "updated b"), seen.lines);
    assertEquals(List.of(), tracker.doubtful());
  }

  @Test
  void onlyAWholeSnapshotPutsATaskInDoubt() {
    feed(of("a", TASK_STATE_RUNNING), of("b", TASK_STATE_RUNNING), SYNCED);
    feed(RESET, of("a", TASK_STATE_RUNNING));
    assertEquals(List.of(), tracker.doubtful());

    feed(RESET, of("b", TASK_STATE_RUNNING), SYNCED);
    assertEquals(List.of(task("a", TASK_STATE_RUNNING)), tracker.doubtful());
  }

  @Test
  void aTaskFoundOutsideTheSnapshotWasRemovedOnlyIfItLeftTheSelector() {
    tracker =
        new TaskTracker(ALL.toBuilder().setLabelSelector("!adopted").build(), Listener.of(seen), 2);
    Task task = task("a", TASK_STATE_RUNNING);
    feed(of(task), SYNCED, RESET, SYNCED);

    assertTrue(tracker.selectorCheck(task).isEmpty());
    tracker.found(task.toBuilder().putLabels("other", "yes").build(), true);
    assertEquals(List.of(task), tracker.doubtful());

    tracker.found(task.toBuilder().putLabels("adopted", "yes").build(), false);
    feed(removed("a"), removed("unknown"));
    assertEquals(List.of("changed a RUNNING", "removed a"), seen.lines);
    assertEquals(List.of(), tracker.doubtful());
  }

  @Test
  void anExpectedKeyIsNoLongerAskedForOnceSeenOrMissing() {
    var request = ALL.toBuilder().addAllExpectedKeys(List.of("a", "b", "c")).build();
    tracker = new TaskTracker(request, Listener.of(seen), 2);
    feed(of("a", TASK_STATE_RUNNING), missing("b"), missing("b"));

    assertEquals(List.of("missing b"), seen.sorted("missing"));
    assertEquals(List.of("c"), tracker.nextRequest().getExpectedKeysList());
  }

  @Test
  void theTokenOfABatchCountsOnlyAfterItsLastTask() {
    feed(builder().setResumeToken("7").build());
    var singles =
        tracker.unpack(batch("9", task("a", TASK_STATE_FAILED), task("b", TASK_STATE_FAILED)));

    feed(singles.get(0));
    assertEquals("7", tracker.nextRequest().getResumeToken());
    feed(singles.get(1));
    assertEquals("9", tracker.nextRequest().getResumeToken());
  }

  @Test
  void theTokenOfAnUnknownEventIsKept() {
    feed(builder().setResumeToken("7").build(), SYNCED);
    assertEquals("7", tracker.nextRequest().getResumeToken());
  }

  @Test
  void onlyTheOldestEndingsOfPodsThatAreGoneAreForgotten() {
    feed(of("goneUnseen", TASK_STATE_FAILED), SYNCED);
    feed(RESET, of("present", TASK_STATE_FAILED), SYNCED);
    for (String name : List.of("a", "b", "c")) {
      feed(of(deleted(task(name, TASK_STATE_FAILED))));
    }
    seen.lines.clear();

    for (String name : List.of("present", "b", "c", "a", "goneUnseen")) {
      feed(of(name, TASK_STATE_FAILED));
    }
    assertEquals(List.of("ended a FAILED", "ended goneUnseen FAILED"), seen.sorted("ended"));
  }

  /** A simulated server that ends, deletes and forgets tasks, with or without a stream. */
  @Test
  void everyTaskEndsOnceWhereverTheStreamBreaks() {
    for (int seed = 0; seed < 200; seed++) {
      Random random = new Random(seed);
      Recorder recorder = new Recorder();
      tracker = new TaskTracker(ALL, Listener.of(recorder), 10);
      Map<String, Task> server = new HashMap<>();
      List<String> names = IntStream.range(0, 10).mapToObj(i -> "task" + i).toList();
      names.forEach(name -> server.put(name, task(name, TASK_STATE_RUNNING)));
      snapshot(server, server.size());

      boolean isConnected = true;
      while (!server.isEmpty()) {
        isConnected &= random.nextInt(4) > 0;
        Task changed = server.computeIfPresent(names.get(random.nextInt(10)), this::advance);
        if (isConnected && changed != null) {
          feed(of(changed));
        } else if (!isConnected && random.nextInt(20) == 0) {
          isConnected = snapshot(server, random.nextInt(15));
        }
      }
      snapshot(server, 0);

      List<String> ended = recorder.sorted("ended").stream().map(l -> l.split(" ")[1]).toList();
      assertEquals(names, ended, "seed " + seed);
    }
  }

  private Task advance(String name, Task task) {
    if (!Tasks.hasEnded(task)) {
      return task(name, TASK_STATE_SUCCEEDED);
    }
    return task.getPodDeleted() ? null : deleted(task);
  }

  /** Whether the snapshot got to its end within {@code limit} messages. */
  private boolean snapshot(Map<String, Task> server, int limit) {
    feed(RESET);
    server.values().stream().limit(limit).forEach(task -> feed(of(task)));
    if (limit < server.size()) {
      return false;
    }
    feed(SYNCED);
    tracker.doubtful().forEach(task -> tracker.notFound(task, Instant.EPOCH));
    return true;
  }
}
