package dev.podherd.scaladsl

import java.util.concurrent.CompletableFuture

import scala.concurrent.{ExecutionContext, Future}

import dev.podherd.client.{PodherdClient, PodherdException, TaskWatch}
import dev.podherd.v1._
import io.grpc.Status

/**
 * [[dev.podherd.client.PodherdClient]] with Scala's futures, options and pattern matching.
 * A Scala future can't be cancelled: for a call that you may give up on, use `underlying`.
 */
final class Podherd(val underlying: PodherdClient) extends AutoCloseable {

  /** Events come in order on the watch's own thread. Those that `handler` lacks are dropped. */
  def watch(request: WatchTaskStatesRequest)(handler: PartialFunction[WatchEvent, Unit]): Watch =
    new Watch(underlying.watch(request, WatchEvent.listener(handler)))

  def waitFor(namespace: String, key: String): Future[Task] =
    toScala(underlying.waitFor(namespace, key))

  def waitFor(request: WatchTaskStatesRequest): Future[Task] = toScala(underlying.waitFor(request))

  /** None only for NOT_FOUND: an outage fails the future. */
  def getTask(request: GetTaskRequest)(implicit
      context: ExecutionContext
  ): Future[Option[GetTaskResponse]] =
    toScala(underlying.getTask(request)).map(Option(_)).recover {
      case error: PodherdException if error.code == Status.Code.NOT_FOUND => None
    }

  def listTasks(request: ListTasksRequest): Future[Vector[Task]] =
    toVector(underlying.listTasks(request))

  def killTask(request: KillTaskRequest): Future[Task] = toScala(underlying.killTask(request))

  def shutdownSidecar(request: ShutdownSidecarRequest)(
      onStep: ShutdownSidecarResponse => Unit
  ): Future[ShutdownSidecarResponse] = toScala(underlying.shutdownSidecar(request, onStep(_)))

  def drainNode(request: DrainNodeRequest)(
      onStep: DrainNodeResponse => Unit
  ): Future[DrainNodeResponse] = toScala(underlying.drainNode(request, onStep(_)))

  def listDrains(request: ListDrainsRequest): Future[Vector[Drain]] =
    toVector(underlying.listDrains(request))

  def cancelDrain(request: CancelDrainRequest): Future[Drain] =
    toScala(underlying.cancelDrain(request))

  def resumeNodes(request: ResumeNodesRequest)(
      onStep: ResumeNodesResponse => Unit
  ): Future[ResumeNodesResponse] = toScala(underlying.resumeNodes(request, onStep(_)))

  def getServerInfo(request: GetServerInfoRequest): Future[GetServerInfoResponse] =
    toScala(underlying.getServerInfo(request))

  override def close(): Unit = underlying.close()

  // Scala 2.12 and 2.13 have no converters in common.
  private def toVector[A](future: CompletableFuture[java.util.List[A]]): Future[Vector[A]] =
    toScala(future.thenApply[Vector[A]](list => Vector.tabulate(list.size)(list.get)))
}

object Podherd {

  /** A client with neither TLS nor credentials. For those, wrap one from `PodherdClient.builder`. */
  def apply(address: String): Podherd = new Podherd(PodherdClient.builder(address).build())
}

/** A [[dev.podherd.client.TaskWatch]] with Scala's futures. */
final class Watch private[scaladsl] (underlying: TaskWatch) extends AutoCloseable {
  val synced: Future[Unit] = toScala(underlying.synced.thenApply[Unit](_ => ()))
  val done: Future[Unit] = toScala(underlying.done.thenApply[Unit](_ => ()))

  override def close(): Unit = underlying.close()
}
