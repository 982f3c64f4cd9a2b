package dev.podherd.client;

import io.grpc.CallCredentials;
import io.grpc.Metadata;
import io.grpc.Status;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.Executor;

/** A bearer token that is read anew for each call, since the kubelet rotates it. */
final class TokenFile extends CallCredentials {
  private static final Metadata.Key<String> AUTHORIZATION =
      Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);

  private final Path path;

  TokenFile(Path path) {
    this.path = path;
  }

  @Override
  public void applyRequestMetadata(RequestInfo call, Executor executor, MetadataApplier applier) {
    executor.execute(
        () -> {
          try {
            Metadata headers = new Metadata();
            headers.put(AUTHORIZATION, "Bearer " + read());
            applier.apply(headers);
          } catch (IOException error) {
            applier.fail(
                Status.UNAUTHENTICATED
                    .withDescription("can't read the token file " + path)
                    .withCause(error));
          }
        });
  }

  String read() throws IOException {
    String token = new String(Files.readAllBytes(path), StandardCharsets.UTF_8).trim();
    // gRPC would drop any other header, and write its value to the log.
    if (token.isEmpty() || !token.chars().allMatch(c -> c > ' ' && c <= '~')) {
      throw new IOException(path + " does not hold one token in printable ASCII");
    }
    return token;
  }
}
