package dev.podherd.client;

import static org.junit.jupiter.api.Assertions.*;

import dev.podherd.testing.Shell;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** No call is made, so nothing is resolved and nothing connects. */
class PodherdClientBuilderTest {
  @TempDir Path directory;

  private PodherdClientBuilder withToken(String address, String token) {
    return PodherdClient.builder(address).tokenFile(Shell.write(directory.resolve("token"), token));
  }

  @ParameterizedTest
  @ValueSource(strings = {"localhost:1", "127.0.0.1:1", "[::1]:1"})
  void aTokenGoesInTheClearToLoopback(String address) {
    assertDoesNotThrow(() -> withToken(address, "secret\n").build().close());
  }

  @ParameterizedTest
  @ValueSource(strings = {"podherd.invalid:1", "localhost.invalid:1", "127.0.0.1.invalid:1"})
  void elsewhereItNeedsTlsOrConsent(String address) {
    var error = assertThrows(IllegalArgumentException.class, withToken(address, "secret")::build);
    assertTrue(error.getMessage().contains("in the clear"), error.getMessage());
    withToken(address, "secret").tls().build().close();
    withToken(address, "secret").allowTokenWithoutTls().build().close();
  }

  @ParameterizedTest
  @ValueSource(strings = {"", "localhost", ":1", "localhost:port", "https://localhost:1"})
  void anAddressIsHostAndPort(String address) {
    var error = assertThrows(IllegalArgumentException.class, () -> PodherdClient.builder(address));
    assertTrue(error.getMessage().contains("host:port"), error.getMessage());
  }

  @Test
  void aBadTokenFileIsNamedAndNotQuoted() {
    var builder = withToken("localhost:1", "secret\nsecret");
    String message = assertThrows(UncheckedIOException.class, builder::build).getMessage();
    assertTrue(message.contains(directory.toString()) && !message.contains("secret"), message);
  }
}
