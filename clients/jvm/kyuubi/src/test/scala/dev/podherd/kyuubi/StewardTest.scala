package dev.podherd.kyuubi

import java.net.InetSocketAddress
import java.util.concurrent.atomic.AtomicInteger

import dev.podherd.client.PodherdClient
import dev.podherd.testing.Await
import dev.podherd.v1.{PodLifecycleServiceGrpc, WatchTaskStatesRequest, WatchTaskStatesResponse}
import io.grpc.Status
import io.grpc.netty.NettyServerBuilder
import io.grpc.stub.StreamObserver
import org.apache.kyuubi.server.metadata.MetadataManager
import org.junit.jupiter.api.Test

/** Against a simulated podherd that refuses every watch. */
class StewardTest {
  @Test def aRefusedWatchIsStartedAgainWithNoCallFromKyuubi(): Unit = {
    val calls = new AtomicInteger
    val service = new PodLifecycleServiceGrpc.PodLifecycleServiceImplBase {
      override def watchTaskStates(
          request: WatchTaskStatesRequest,
          out: StreamObserver[WatchTaskStatesResponse]
      ): Unit = {
        calls.incrementAndGet()
        out.onError(Status.PERMISSION_DENIED.asException)
      }
    }
    val loopback = new InetSocketAddress("127.0.0.1", 0)
    val server = NettyServerBuilder.forAddress(loopback).addService(service).build.start()
    val client = PodherdClient.builder(s"127.0.0.1:${server.getPort}").build
    val steward =
      new Steward(new Drivers(client), new MetadataManager, identity, retryAfterNanos = 0)
    try {
      steward.follow(Place(context = None, cluster = "", namespace = "spark"))
      Await.until("a second watch", () => calls.get > 1)
    } finally {
      steward.close()
      client.close()
      server.shutdownNow()
    }
  }
}
