package dev.podherd.client;

import dev.podherd.testing.Await;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** Lines that another thread adds to. */
class Lines {
  final List<String> lines = new CopyOnWriteArrayList<>();

  void await(String line) {
    Await.until(line, () -> lines, seen -> seen.contains(line));
  }

  List<String> sorted(String kind) {
    return lines.stream().filter(line -> line.startsWith(kind)).sorted().toList();
  }
}
