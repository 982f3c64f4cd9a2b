package dev.podherd.bench;

import dev.podherd.client.PodherdClient;
import dev.podherd.client.TaskWatch;
import dev.podherd.client.WatchListener;
import dev.podherd.v1.GetTaskRequest;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesRequest;
import java.time.Duration;
import java.time.Instant;
import java.util.concurrent.Callable;

/**
 * Times this client for benches/run. Its arguments and its output are those of benches/clients.py.
 */
final class Timings {
  private static final int MAX_SAMPLES = 50;

  /** Long enough for the median to be of compiled code. */
  private static final Duration ENOUGH = Duration.ofSeconds(3);

  public static void main(String[] arguments) throws Exception {
    int tasks = Integer.parseInt(arguments[1]);
    String namespace = arguments[2];
    String pod = arguments[3];
    String job = arguments[4];
    double microsecondsATask = 1e6 / tasks;
    double milliseconds = 1e3;
    var all = ListTasksRequest.getDefaultInstance();
    var byName = GetTaskRequest.newBuilder().setNamespace(namespace).setPodName(pod).build();
    try (PodherdClient client = PodherdClient.builder(arguments[0]).build()) {
      sample("`listTasks`", () -> client.listTasks(all).get().size(), tasks, microsecondsATask);
      sample("watch", () -> countWatched(client), tasks, microsecondsATask);
      sample(
          "`waitFor` by name", () -> client.waitFor(byName).get().getPodName(), pod, milliseconds);
      sample("job", () -> client.waitForJob(namespace, job).get().getName(), job, milliseconds);
    }
  }

  /** Prints the seconds of each call, times {@code scale}. */
  private static void sample(String name, Callable<Object> call, Object expected, double scale)
      throws Exception {
    Instant deadline = Instant.now().plus(ENOUGH);
    for (int taken = 0; taken < MAX_SAMPLES && Instant.now().isBefore(deadline); taken++) {
      long began = System.nanoTime();
      Object result = call.call();
      System.out.println(name + ": " + (System.nanoTime() - began) / 1e9 * scale);
      if (!result.equals(expected)) {
        throw new IllegalStateException(name + " gave " + result + ", not " + expected);
      }
    }
  }

  private static int countWatched(PodherdClient client) throws Exception {
    var counter =
        new WatchListener() {
          int count;

          @Override
          public void onChanged(Task task) {
            count++;
          }

          @Override
          public void onEnded(Task task) {
            count++;
          }
        };
    try (TaskWatch watch = client.watch(WatchTaskStatesRequest.getDefaultInstance(), counter)) {
      watch.synced().get();
    }
    return counter.count;
  }
}
