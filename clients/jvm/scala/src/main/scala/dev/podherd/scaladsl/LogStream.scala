package dev.podherd.scaladsl

import java.util.concurrent.CompletableFuture

import scala.concurrent.Future

/** A log that is being read. Close it to stop following. */
final class LogStream private[scaladsl] (call: CompletableFuture[Void]) extends AutoCloseable {

  /** Completes at the log's end, or when this is closed. */
  val done: Future[Unit] =
    toScala(call.handle[Unit]((_, error) => if (error != null && !call.isCancelled) throw error))

  override def close(): Unit = call.cancel(true)
}
