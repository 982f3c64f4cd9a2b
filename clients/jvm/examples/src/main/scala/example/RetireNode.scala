package example

import scala.concurrent.ExecutionContext.Implicits.global
import scala.concurrent.duration.Duration
import scala.concurrent.{Await, Future}
import scala.util.Using

import dev.podherd.scaladsl._
import dev.podherd.v1.{DrainNodeRequest, WatchTaskStatesRequest}

/**
 * Follows one task to its end, stops its sidecars, and drains the node that it ran on.
 *
 * `RetireNode HOST:PORT NAMESPACE KEY`
 */
object RetireNode {
  def main(args: Array[String]): Unit = Using.resource(Podherd(args(0))) { podherd =>
    val request = WatchTaskStatesRequest.newBuilder.addNamespaces(args(1)).addKeys(args(2)).build
    val watch = podherd.watch(request) {
      case WatchEvent.Changed(task) => println(s"${task.getKey} is ${task.getState}")
      case WatchEvent.Stale(why) => println(s"no news: $why")
    }

    val retired = for {
      _ <- watch.synced
      task <- podherd.waitFor(request)
      _ = println(
        s"${task.getKey} is ${task.getState}, exit code ${task.exitCode.getOrElse("none")}"
      )
      _ <-
        if (!task.isHeldBySidecar) Future.unit
        else podherd.shutdownSidecar(task.shutdownRequest)(step => println(step.getStep))
      drain = DrainNodeRequest.newBuilder.setNode(task.getNode.getName).build
      _ <- podherd.drainNode(drain)(step => println(step.getStep))
    } yield ()
    Await.result(retired, Duration.Inf)
  }
}
