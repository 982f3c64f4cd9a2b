package dev.podherd.testing;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;

/** Commands, files and variables, without checked exceptions. */
public final class Shell {
  private Shell() {}

  /** Runs a command, which must succeed, and gives its standard output. */
  public static String run(String input, List<String> command) {
    try {
      Process process = new ProcessBuilder(command).start();
      try (var stdin = process.getOutputStream()) {
        stdin.write(input.getBytes(UTF_8));
      }
      String output = new String(process.getInputStream().readAllBytes(), UTF_8);
      String errors = new String(process.getErrorStream().readAllBytes(), UTF_8);
      assertEquals(0, process.onExit().join().exitValue(), command + ": " + output + errors);
      return output;
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  public static String read(Path file) {
    try {
      return Files.readString(file);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  public static Path write(Path file, String text) {
    try {
      return Files.writeString(file, text);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  public static String env(String name) {
    return Objects.requireNonNull(System.getenv(name), name + " is not set: see scripts/tiers/jvm");
  }
}
