package dev.podherd.client;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;

/** One call of a watch, read a message at a time, with a timeout. */
final class WatchStream<M> implements AutoCloseable {
  /** How far gRPC may read ahead of the listener, which bounds {@link #inbox}. */
  private static final int READ_AHEAD = 64;

  private final BlockingQueue<Supplier<M>> inbox = new LinkedBlockingQueue<>();
  private final ClientCall<?, M> call;

  <Q> WatchStream(Channel channel, CallOptions options, MethodDescriptor<Q, M> method, Q request) {
    ClientCall<Q, M> call = channel.newCall(method, options);
    this.call = call;
    call.start(
        new ClientCall.Listener<M>() {
          @Override
          public void onMessage(M message) {
            inbox.add(() -> message);
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            Status end =
                status.isOk() ? Status.UNAVAILABLE.withDescription("the stream ended") : status;
            inbox.add(
                () -> {
                  throw PodherdException.from(end.asRuntimeException(trailers));
                });
          }
        },
        new Metadata());
    call.request(READ_AHEAD);
    call.sendMessage(request);
    call.halfClose();
  }

  /** The next message, or null if none comes in time. Throws once the call has ended. */
  M next(long timeoutMillis) throws InterruptedException {
    Supplier<M> next = inbox.poll(timeoutMillis, TimeUnit.MILLISECONDS);
    if (next == null) {
      return null;
    }
    call.request(1);
    return next.get();
  }

  @Override
  public void close() {
    call.cancel("the client left", null);
  }
}
