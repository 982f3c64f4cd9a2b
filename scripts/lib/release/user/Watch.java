import dev.podherd.client.PodherdClient;
import dev.podherd.client.WatchListener;
import dev.podherd.v1.Task;
import dev.podherd.v1.WatchTaskStatesRequest;
import java.nio.file.Path;

/** {@code Watch ADDRESS CA_FILE TOKEN_FILE} prints the endings in the namespace {@code tasks}. */
public final class Watch implements WatchListener {
  public static void main(String[] args) throws InterruptedException {
    try (PodherdClient podherd =
        PodherdClient.builder(args[0])
            .caFile(Path.of(args[1]))
            .tokenFile(Path.of(args[2]))
            .build()) {
      var request = WatchTaskStatesRequest.newBuilder().addNamespaces("tasks").build();
      podherd.watch(request, new Watch()).synced().join();
      System.out.println("synced");
      Thread.currentThread().join();
    }
  }

  @Override
  public void onEnded(Task task) {
    System.out.println(task.getPodName() + " " + task.getState());
  }
}
