package dev.podherd.client;

import static dev.podherd.testing.Certificates.USER;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.podherd.testing.Await;
import dev.podherd.testing.Certificates;
import dev.podherd.testing.Cluster;
import dev.podherd.testing.Server;
import dev.podherd.testing.Shell;
import dev.podherd.v1.ListTasksRequest;
import dev.podherd.v1.WatchTaskStatesRequest;
import io.grpc.Status;
import java.nio.file.Path;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The real podherd with TLS and authentication, and a real service account's token. */
class SecurityIT {
  @TempDir static Path directory;
  private static final Cluster cluster = new Cluster();
  private static final ListTasksRequest LIST =
      ListTasksRequest.newBuilder().addNamespaces(cluster.name).build();
  private static Certificates certificates;
  private static Server server;
  private static String token;

  @BeforeAll
  static void start() {
    cluster.createPod("a", "", "main");
    token = cluster.token(USER);
    certificates = new Certificates(directory);
    server = new Server(directory, certificates.serverSettings());
  }

  @AfterAll
  static void stop() {
    server.close();
  }

  private static PodherdClientBuilder trusting() {
    return PodherdClient.builder(server.address()).caFile(certificates.certificate("ca"));
  }

  @Test
  void aTokenFileIsReadAnewAndItsRightsApply() throws Exception {
    Path file = Shell.write(directory.resolve("token"), "expired");
    try (PodherdClient client = trusting().tokenFile(file).build()) {
      assertEquals(Status.Code.UNAUTHENTICATED, Await.failure(client.listTasks(LIST)).code());

      Shell.write(file, token);
      assertEquals(1, client.listTasks(LIST).get().size());
      var own = WatchTaskStatesRequest.newBuilder().addNamespaces(cluster.name).build();
      client.watch(own, task -> {}).synced().get();

      TaskWatch everywhere = client.watch(Messages.ALL, task -> {});
      assertEquals(Status.Code.PERMISSION_DENIED, Await.failure(everywhere.done()).code());
    }
  }

  @Test
  void aClientCertificateNamesTheCaller() throws Exception {
    var builder =
        trusting().clientCertificate(certificates.certificate(USER), certificates.key(USER));
    try (PodherdClient known = builder.build();
        PodherdClient anonymous = trusting().build()) {
      assertEquals(1, known.listTasks(LIST).get().size());
      assertEquals(Status.Code.UNAUTHENTICATED, Await.failure(anonymous.listTasks(LIST)).code());
    }
  }

  @Test
  void anUntrustedServerIsRefused() {
    try (PodherdClient client = PodherdClient.builder(server.address()).tls().build()) {
      String message = Await.failure(client.listTasks(LIST)).getMessage();
      assertTrue(message.contains("SSL"), message);
    }
  }
}
