package dev.podherd.client;

import io.grpc.Status;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;

/** What a {@link Waiter} waits for. Its {@code toString} names it for a person. */
interface Target<T> {
  /** Whether an item of the watch can be the one. */
  boolean matches(T item);

  boolean hasUid();

  /** With a namespace and a name, podherd asks the API server for that very object. */
  boolean hasFullName();

  /** The one that is meant now, given the newest that the watch has shown to end. */
  Optional<T> lookUp(Optional<T> newestEnded) throws ExecutionException, InterruptedException;

  /** The error for a UID that does not exist. */
  PodherdException notFound();

  default void onSeen(T item) {}

  /** A watch's filter for a request's field, which passes all where that is empty. */
  static List<String> filter(String value) {
    return value.isEmpty() ? Collections.emptyList() : Collections.singletonList(value);
  }

  static <T> Optional<T> unlessNotFound(CompletableFuture<T> call)
      throws ExecutionException, InterruptedException {
    try {
      return Optional.of(call.get());
    } catch (ExecutionException failed) {
      if (((PodherdException) failed.getCause()).code() == Status.Code.NOT_FOUND) {
        return Optional.empty();
      }
      throw failed;
    }
  }
}
