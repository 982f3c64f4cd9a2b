package dev.podherd.client;

import com.google.common.net.HostAndPort;
import com.google.common.net.InetAddresses;
import io.grpc.CallOptions;
import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.TlsChannelCredentials;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.TimeUnit;

/** Sets up a {@link PodherdClient}. By default it has neither TLS nor credentials. */
public final class PodherdClientBuilder {
  private static final long KEEP_ALIVE_SECONDS = 60;

  private final HostAndPort address;
  private boolean tls;
  private Path caFile;
  private Path certificateFile;
  private Path keyFile;
  private Path tokenFile;
  private boolean allowTokenWithoutTls;
  private Duration callTimeout = Duration.ofSeconds(30);
  private int rememberedEndings = 100_000;

  PodherdClientBuilder(String address) {
    String problem = "podherd's address must be host:port, not '" + address + "'";
    try {
      this.address = HostAndPort.fromString(address);
    } catch (IllegalArgumentException malformed) {
      throw new IllegalArgumentException(problem, malformed);
    }
    if (!this.address.hasPort() || this.address.getHost().isEmpty() || address.contains("/")) {
      throw new IllegalArgumentException(problem);
    }
  }

  /** Uses TLS, and trusts the JVM's certificate authorities. */
  public PodherdClientBuilder tls() {
    tls = true;
    return this;
  }

  /** Uses TLS, and trusts only the certificate authorities in this PEM file. */
  public PodherdClientBuilder caFile(Path caFile) {
    this.caFile = Objects.requireNonNull(caFile);
    return tls();
  }

  /** Uses TLS, and presents this certificate. Both files are PEM, and the key is PKCS #8. */
  public PodherdClientBuilder clientCertificate(Path certificateFile, Path keyFile) {
    this.certificateFile = Objects.requireNonNull(certificateFile);
    this.keyFile = Objects.requireNonNull(keyFile);
    return tls();
  }

  /** Sends the Kubernetes token in this file, which is read anew for each call. */
  public PodherdClientBuilder tokenFile(Path tokenFile) {
    this.tokenFile = Objects.requireNonNull(tokenFile);
    return this;
  }

  /** Lets the token go without TLS to hosts other than loopback, as where a mesh encrypts. */
  public PodherdClientBuilder allowTokenWithoutTls() {
    allowTokenWithoutTls = true;
    return this;
  }

  /** The deadline of each call that is not a stream; 30 s by default. */
  public PodherdClientBuilder callTimeout(Duration callTimeout) {
    if (callTimeout.toMillis() <= 0) {
      throw new IllegalArgumentException("the call timeout must be positive, not " + callTimeout);
    }
    this.callTimeout = callTimeout;
    return this;
  }

  /**
   * How many endings of deleted pods or Jobs a watch remembers, so as to report each once; 100,000
   * by default. Keep it at twice the server's {@code tasks.max_retained}.
   */
  public PodherdClientBuilder rememberedEndings(int count) {
    if (count <= 0) {
      throw new IllegalArgumentException("remembered endings must be positive, not " + count);
    }
    rememberedEndings = count;
    return this;
  }

  /** Reads the files and gives the client, which connects on its first call. */
  public PodherdClient build() {
    try {
      CallOptions options = callOptions();
      ManagedChannel channel =
          Grpc.newChannelBuilderForAddress(address.getHost(), address.getPort(), credentials())
              .keepAliveTime(KEEP_ALIVE_SECONDS, TimeUnit.SECONDS)
              .build();
      return new PodherdClient(new Connection(channel, options, callTimeout), rememberedEndings);
    } catch (IOException error) {
      throw new UncheckedIOException("can't read the credentials for podherd: " + error, error);
    }
  }

  private CallOptions callOptions() throws IOException {
    if (tokenFile == null) {
      return CallOptions.DEFAULT;
    }
    if (!tls && !allowTokenWithoutTls && !isLoopback(address.getHost())) {
      throw new IllegalArgumentException(
          "the token would go to " + address + " in the clear: use TLS, or allow it explicitly");
    }
    TokenFile token = new TokenFile(tokenFile);
    token.read();
    return CallOptions.DEFAULT.withCallCredentials(token);
  }

  private ChannelCredentials credentials() throws IOException {
    if (!tls) {
      return InsecureChannelCredentials.create();
    }
    TlsChannelCredentials.Builder credentials = TlsChannelCredentials.newBuilder();
    if (caFile != null) {
      credentials.trustManager(caFile.toFile());
    }
    if (certificateFile != null) {
      credentials.keyManager(certificateFile.toFile(), keyFile.toFile());
    }
    return credentials.build();
  }

  /** By the name alone: what any other name resolves to can change. */
  private static boolean isLoopback(String host) {
    return InetAddresses.isInetAddress(host)
        ? InetAddresses.forString(host).isLoopbackAddress()
        : host.equalsIgnoreCase("localhost");
  }
}
