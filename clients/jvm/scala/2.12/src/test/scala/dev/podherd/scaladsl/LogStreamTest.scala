package dev.podherd.scaladsl

import java.util.concurrent.CompletableFuture

import scala.util.{Failure, Success}

import org.junit.jupiter.api.Assertions._
import org.junit.jupiter.api.Test

class LogStreamTest {
  private val call = new CompletableFuture[Void]
  private val log = new LogStream(call)

  @Test def closingCancelsTheCallAndIsNoFailure(): Unit = {
    log.close()
    assertTrue(call.isCancelled)
    assertEquals(Some(Success(())), log.done.value)
  }

  @Test def aFailureComesUnwrapped(): Unit = {
    val error = new IllegalStateException
    call.completeExceptionally(error)
    log.close()
    assertEquals(Some(Failure(error)), log.done.value)
  }
}
