package dev.podherd.testing;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** A throwaway certificate authority, with a certificate for loopback and one for {@link #USER}. */
public final class Certificates {
  public static final String USER = "scheduler";

  private final Path directory;

  public Certificates(Path directory) {
    this.directory = directory;
    issue("ca", List.of());
    issueLeaf("server", "subjectAltName=IP:127.0.0.1");
    issueLeaf(USER, "extendedKeyUsage=clientAuth");
  }

  public Path certificate(String name) {
    return directory.resolve(name + ".crt");
  }

  public Path key(String name) {
    return directory.resolve(name + ".key");
  }

  /** podherd's settings for TLS and authentication. */
  public String serverSettings() {
    return """
    tls: {cert_file: "%s", key_file: "%s", client_ca_file: "%s"}
    auth: {enabled: true}
    """
        .formatted(certificate("server"), key("server"), certificate("ca"));
  }

  private void issueLeaf(String name, String extension) {
    issue(
        name,
        List.of(
            "-CA=" + certificate("ca"),
            "-CAkey=" + key("ca"),
            "-addext=basicConstraints=critical,CA:FALSE",
            "-addext=" + extension));
  }

  private void issue(String name, List<String> options) {
    String request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1";
    var command = new ArrayList<>(List.of(request.split(" ")));
    command.addAll(
        List.of("-subj=/CN=" + name, "-keyout=" + key(name), "-out=" + certificate(name)));
    command.addAll(options);
    Shell.run("", command);
  }
}
