package dev.podherd.testing;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.nio.file.Path;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** The real podherd binary, as a process on loopback. */
public final class Server implements AutoCloseable {
  private final Path config;
  private final Path log;
  private String address = "127.0.0.1:0";
  private Process process;

  /** Starts one with the YAML {@code settings}, and waits until it is ready. */
  public Server(Path directory, String settings) {
    String yaml = "watch: {heartbeat_interval: 1s, missing_after: 500ms}\n" + settings;
    config = Shell.write(directory.resolve("podherd.yaml"), yaml);
    log = directory.resolve("podherd.log");
    start();
  }

  public String address() {
    return address;
  }

  /** After {@link #kill}, starts it again on the same port. */
  public void start() {
    ProcessBuilder command =
        new ProcessBuilder(
            Shell.env("PODHERD_BIN"),
            "serve",
            "--no-store",
            "--log-format=json",
            "--config=" + config,
            "--listen=" + address,
            "--admin-listen=127.0.0.1:0");
    command.environment().put("KUBECONFIG", Cluster.KUBECONFIG);
    try {
      process = command.redirectError(log.toFile()).start();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    Runtime.getRuntime().addShutdownHook(new Thread(process::destroyForcibly));
    address = logged("grpc");
    String admin = logged("admin");
    Await.until("podherd to be ready", () -> isReady(admin));
  }

  /** Sends SIGKILL. */
  public void kill() {
    process.destroyForcibly().onExit().join();
  }

  @Override
  public void close() {
    kill();
  }

  private String logged(String field) {
    Pattern pattern = Pattern.compile('"' + field + "\":\"([^\"]+)\"");
    Await.until(
        "podherd to listen", () -> !process.isAlive() || pattern.matcher(Shell.read(log)).find());
    Matcher found = pattern.matcher(Shell.read(log));
    assertTrue(found.find(), () -> "podherd has exited: " + Shell.read(log));
    return found.group(1);
  }

  private static boolean isReady(String admin) {
    try {
      var ready = URI.create("http://" + admin + "/ready").toURL().openConnection(Proxy.NO_PROXY);
      return ((HttpURLConnection) ready).getResponseCode() == 200;
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
