package dev.podherd.client;

import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.logging.Logger;

/** Calls on a channel, as futures. Cancelling a future cancels its call. */
final class Connection {
  private static final Logger LOG = Logger.getLogger(PodherdClient.class.getName());

  private final ManagedChannel channel;
  private final CallOptions options;
  private final Duration callTimeout;

  Connection(ManagedChannel channel, CallOptions options, Duration callTimeout) {
    this.channel = channel;
    this.options = options;
    this.callTimeout = callTimeout;
  }

  static PodherdException closed() {
    return new PodherdException(Status.CANCELLED.withDescription("closed by this client"), "");
  }

  <Q, A, T> CompletableFuture<T> unary(
      MethodDescriptor<Q, A> method, Q request, Function<A, T> result) {
    CallOptions timed = options.withDeadlineAfter(callTimeout.toMillis(), TimeUnit.MILLISECONDS);
    return call(method, timed, request, answer -> {}, result);
  }

  /**
   * For a call that changes something. Its failure is also logged, since a future is easily lost.
   */
  <Q, A> CompletableFuture<A> steps(MethodDescriptor<Q, A> method, Q request, Consumer<A> onStep) {
    CompletableFuture<A> done = call(method, options, request, onStep, Function.identity());
    done.whenComplete(
        (last, error) -> {
          if (error != null && !done.isCancelled()) {
            LOG.warning(method.getBareMethodName() + " did not complete: " + error.getMessage());
          }
        });
    return done;
  }

  <Q, A> CompletableFuture<Void> pieces(
      MethodDescriptor<Q, A> method, Q request, Consumer<A> onPiece) {
    return call(method, options, request, onPiece, last -> null);
  }

  <Q, A> WatchStream<A> watch(MethodDescriptor<Q, A> method, Q request) {
    return new WatchStream<>(channel, options, method, request);
  }

  /** Left alone, gRPC waits up to two minutes between attempts to connect. */
  void skipBackoff() {
    channel.resetConnectBackoff();
  }

  /** New calls get a new connection, since one that has gone silent may never say so. */
  void replaceTransport() {
    channel.enterIdle();
  }

  boolean isShutdown() {
    return channel.isShutdown();
  }

  void shutdown() {
    channel.shutdownNow();
  }

  private <Q, A, T> CompletableFuture<T> call(
      MethodDescriptor<Q, A> method,
      CallOptions callOptions,
      Q request,
      Consumer<A> onMessage,
      Function<A, T> result) {
    ClientCall<Q, A> call = channel.newCall(method, callOptions);
    CompletableFuture<T> future = new CompletableFuture<>();
    call.start(
        new ClientCall.Listener<A>() {
          private A last;

          @Override
          public void onMessage(A message) {
            if (future.isDone()) {
              return;
            }
            try {
              last = message;
              onMessage.accept(message);
              call.request(1);
            } catch (RuntimeException error) {
              future.completeExceptionally(error);
            }
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            if (status.isOk() && last != null) {
              future.complete(result.apply(last));
              return;
            }
            if (status.getCode() == Status.Code.UNAVAILABLE) {
              skipBackoff();
            }
            Status end = status.isOk() ? Status.INTERNAL.withDescription("no answer") : status;
            future.completeExceptionally(PodherdException.from(end.asRuntimeException(trailers)));
          }
        },
        new Metadata());
    call.request(1);
    call.sendMessage(request);
    call.halfClose();
    future.whenComplete(
        (value, error) -> {
          if (error != null) {
            call.cancel("the client left", null);
          }
        });
    return future;
  }
}
