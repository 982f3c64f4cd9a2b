package dev.podherd.client;

import io.grpc.BindableService;
import io.grpc.CallOptions;
import io.grpc.Server;
import io.grpc.inprocess.InProcessChannelBuilder;
import io.grpc.inprocess.InProcessServerBuilder;
import java.io.IOException;
import java.time.Duration;

/** An in-process stand-in for podherd, and a client of it. */
final class SimulatedServer implements AutoCloseable {
  final PodherdClient client;
  private final Server server;

  SimulatedServer(BindableService service) throws IOException {
    String name = InProcessServerBuilder.generateName();
    server =
        InProcessServerBuilder.forName(name).directExecutor().addService(service).build().start();
    var channel = InProcessChannelBuilder.forName(name).directExecutor().build();
    client =
        new PodherdClient(new Connection(channel, CallOptions.DEFAULT, Duration.ofHours(1)), 9);
  }

  @Override
  public void close() {
    client.close();
    server.shutdownNow();
  }
}
