package dev.podherd.client;

import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.Set;

/**
 * The UIDs whose ending has been reported, in bounded memory.
 *
 * <p>A pod or Job that exists can be sent again at any time, so its UID stays. One that is gone
 * comes back only while a server retains it, so only the latest of those are kept.
 */
final class Endings {
  private final Set<String> present = new HashSet<>();
  private final Set<String> gone = new LinkedHashSet<>();
  private final int maxGone;

  Endings(int maxGone) {
    this.maxGone = maxGone;
  }

  boolean contains(String uid) {
    return present.contains(uid) || gone.contains(uid);
  }

  Set<String> present() {
    return present;
  }

  void putPresent(String uid) {
    gone.remove(uid);
    present.add(uid);
  }

  void putGone(String uid) {
    present.remove(uid);
    gone.remove(uid);
    gone.add(uid);
    if (gone.size() > maxGone) {
      gone.remove(gone.iterator().next());
    }
  }
}
