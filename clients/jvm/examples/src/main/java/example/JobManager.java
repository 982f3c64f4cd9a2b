package example;

import dev.podherd.client.PodherdClient;
import dev.podherd.client.TaskWatch;
import dev.podherd.client.Tasks;
import dev.podherd.client.WatchListener;
import dev.podherd.v1.DrainNodeRequest;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesRequest;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Mirrors a namespace's tasks into a table, and stops the sidecars that outlive them.
 *
 * <p>{@code JobManager HOST:PORT NAMESPACE}, then type {@code list} or {@code drain NODE}.
 */
public final class JobManager implements WatchListener {
  private final Map<String, Task> tasksByUid = new ConcurrentHashMap<>();
  private final PodherdClient podherd;

  private JobManager(PodherdClient podherd) {
    this.podherd = podherd;
  }

  public static void main(String[] args) {
    try (PodherdClient podherd = PodherdClient.builder(args[0]).build()) {
      JobManager manager = new JobManager(podherd);
      TaskWatch watch =
          podherd.watch(
              WatchTaskStatesRequest.newBuilder().addNamespaces(args[1]).build(), manager);
      watch.synced().join();
      for (Scanner commands = new Scanner(System.in); commands.hasNext(); ) {
        switch (commands.next()) {
          case "list" -> manager.list();
          case "drain" -> manager.drain(commands.next());
          default -> System.out.println("list, or drain NODE");
        }
      }
    }
  }

  @Override
  public void onChanged(Task task) {
    tasksByUid.put(task.getUid(), task);
    System.out.println(task.getKey() + " is " + task.getState());
  }

  @Override
  public void onEnded(Task task) {
    onChanged(task);
    if (Tasks.isHeldBySidecar(task)) {
      podherd
          .shutdownSidecar(Tasks.shutdownRequest(task), step -> System.out.println(step.getStep()))
          .whenComplete(
              (done, error) -> {
                if (error != null) {
                  System.out.println(task.getKey() + " keeps its sidecar: " + error.getMessage());
                }
              });
    }
  }

  private void list() {
    for (Task task : tasksByUid.values()) {
      System.out.println(task.getKey() + "\t" + task.getState() + "\t" + task.getReason());
    }
  }

  private void drain(String node) {
    DrainNodeRequest request = DrainNodeRequest.newBuilder().setNode(node).build();
    podherd.drainNode(request, step -> System.out.println(step.getStep())).join();
  }
}
