package dev.podherd.client;

import static org.junit.jupiter.api.Assertions.*;

import com.google.protobuf.ByteString;
import dev.podherd.testing.Await;
import dev.podherd.v1.*;
import io.grpc.Status;
import io.grpc.stub.ServerCallStreamObserver;
import io.grpc.stub.StreamObserver;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Against a simulated server, since the test control plane has no kubelet to give logs. */
class LogsTest {
  private static final GetTaskLogsRequest FOLLOW =
      GetTaskLogsRequest.newBuilder().setPodName("a").setFollow(true).build();

  private final BlockingQueue<ServerCallStreamObserver<GetTaskLogsResponse>> calls =
      new LinkedBlockingQueue<>();
  private final List<GetTaskLogsResponse> pieces = new CopyOnWriteArrayList<>();
  private SimulatedServer server;

  @BeforeEach
  void connect() throws IOException {
    server =
        new SimulatedServer(
            new PodLifecycleServiceGrpc.PodLifecycleServiceImplBase() {
              @Override
              public void getTaskLogs(
                  GetTaskLogsRequest request, StreamObserver<GetTaskLogsResponse> out) {
                var call = (ServerCallStreamObserver<GetTaskLogsResponse>) out;
                call.setOnCancelHandler(() -> {});
                calls.add(call);
              }
            });
  }

  @AfterEach
  void disconnect() {
    server.close();
  }

  private static GetTaskLogsResponse piece(LogSource source, String hex) {
    return GetTaskLogsResponse.newBuilder()
        .setSource(source)
        .setData(ByteString.fromHex(hex))
        .build();
  }

  @Test
  void piecesComeInOrderAndUndecoded() throws Exception {
    var sent =
        List.of(
            piece(LogSource.LOG_SOURCE_KEPT, "61c3"), piece(LogSource.LOG_SOURCE_KEPT, "a9ff0a"));
    var done = server.client.getTaskLogs(FOLLOW, pieces::add);
    var call = calls.take();
    sent.forEach(call::onNext);
    assertFalse(done.isDone());
    call.onCompleted();

    done.get();
    assertEquals(sent, pieces);
  }

  @Test
  void cancellingStopsFollowing() throws Exception {
    var done = server.client.getTaskLogs(FOLLOW, pieces::add);
    var call = calls.take();
    call.onNext(piece(LogSource.LOG_SOURCE_LIVE, "61"));
    done.cancel(true);

    Await.until("the call's end", call::isCancelled);
    assertEquals(1, pieces.size());
  }

  @Test
  void aLogThatBreaksOffFailsAndIsNotRepeated() throws Exception {
    var done = server.client.getTaskLogs(FOLLOW, pieces::add);
    var call = calls.take();
    call.onNext(piece(LogSource.LOG_SOURCE_LIVE, "61"));
    call.onError(Status.UNAVAILABLE.asException());

    assertEquals(Status.Code.UNAVAILABLE, Await.failure(done).code());
    assertTrue(calls.isEmpty());
  }

  @Test
  void aConsumersExceptionEndsTheCall() throws Exception {
    RuntimeException thrown = new IllegalStateException();
    var done =
        server.client.getTaskLogs(
            FOLLOW,
            piece -> {
              throw thrown;
            });
    var call = calls.take();
    call.onNext(piece(LogSource.LOG_SOURCE_LIVE, "61"));

    assertSame(thrown, assertThrows(ExecutionException.class, done::get).getCause());
    Await.until("the call's end", call::isCancelled);
  }
}
