package dev.podherd.scaladsl

import java.nio.file.Path

import scala.concurrent.ExecutionContext.Implicits.global
import scala.concurrent.duration.Duration
import scala.concurrent.{Await, Future, Promise}

import dev.podherd.client.PodherdException
import dev.podherd.testing.{Cluster, Server}
import dev.podherd.v1._
import org.junit.jupiter.api.Assertions._
import org.junit.jupiter.api.Test
import org.junit.jupiter.api.io.TempDir

/** The real podherd on a real control plane, with a simulated kubelet. The examples test 2.13. */
class PodherdIT {
  private val cluster = new Cluster

  private def result[A](future: Future[A]): A = Await.result(future, Duration.Inf)

  @Test def answersComeInScalasTypes(@TempDir directory: Path): Unit = {
    cluster.run("etl")
    val server = new Server(directory, "")
    val podherd = Podherd(server.address)
    def get(key: String) =
      podherd.getTask(GetTaskRequest.newBuilder.setNamespace(cluster.name).setKey(key).build)
    try {
      val tasks = result(
        podherd.listTasks(ListTasksRequest.newBuilder.addNamespaces(cluster.name).build)
      )
      assertEquals(
        Vector((Some("etl"), None)),
        tasks.map(task => (task.label("app"), task.exitCode))
      )
      assertEquals(Some("etl"), result(get("etl")).map(_.getTask.getKey))
      assertEquals(None, result(get("nothing")))

      val request = WatchTaskStatesRequest.newBuilder.addNamespaces(cluster.name)
      val ended = Promise[Task]()
      val watch = podherd.watch(request.build) { case WatchEvent.Ended(task) =>
        ended.success(task)
      }
      result(watch.synced)
      cluster.finish("etl", 3)
      assertEquals(Some(3), result(ended.future).exitCode)

      val refused = podherd.watch(request.setCluster("nowhere").build)(PartialFunction.empty)
      assertEquals(classOf[PodherdException], result(refused.done.failed).getClass)
      server.kill()
      assertEquals(classOf[PodherdException], result(get("etl").failed).getClass)
    } finally {
      podherd.close()
      server.close()
    }
  }
}
