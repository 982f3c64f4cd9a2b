package dev.podherd.kyuubi

import java.util.concurrent.{ExecutionException, Future}

import scala.collection.JavaConverters._

import dev.podherd.client.{PodherdClient, PodherdException, TaskWatch, Tasks, WatchListener}
import dev.podherd.v1._
import io.grpc.Status

/** Blocking calls about Spark drivers. Each throws unless podherd gave a sure answer. */
private final class Drivers(client: PodherdClient) {

  def find(place: Place, tag: String): Option[Task] = {
    val request = GetTaskRequest.newBuilder
      .setCluster(place.cluster)
      .setNamespace(place.namespace)
      .setProfile(Translation.Profile)
      .setKey(tag)
    unlessNotFound(await(client.getTask(request.build)).getTask)
  }

  /** The tag's drivers as they are afterwards. */
  def kill(place: Place, tag: String, reason: String): List[Task] = {
    val request = KillTaskRequest.newBuilder
      .setCluster(place.cluster)
      .setNamespace(place.namespace)
      .setProfile(Translation.Profile)
      .setKey(tag)
      .setReason(reason)
    def killed(request: KillTaskRequest) = unlessNotFound(await(client.killTask(request))).toList

    try killed(request.build)
    catch {
      // A batch that Kyuubi recovered can have been submitted twice.
      case error: PodherdException if error.reason == "SEVERAL_UNFINISHED_PODS" =>
        unfinished(place, tag).flatMap(task => killed(request.setUid(task.getUid).build))
    }
  }

  def watch(place: Place, listener: WatchListener): TaskWatch = {
    val request = WatchTaskStatesRequest.newBuilder
      .setCluster(place.cluster)
      .addAllNamespaces(namespaces(place))
      .addProfiles(Translation.Profile)
    client.watch(request.build, listener)
  }

  private def unfinished(place: Place, tag: String): List[Task] = {
    val request = ListTasksRequest.newBuilder
      .setCluster(place.cluster)
      .addAllNamespaces(namespaces(place))
      .addProfiles(Translation.Profile)
      .addKeys(tag)
    await(client.listTasks(request.build)).asScala.filterNot(Tasks.hasEnded).toList
  }

  private def namespaces(place: Place) = List(place.namespace).filter(_.nonEmpty).asJava

  private def await[A](call: Future[A]): A =
    try call.get()
    catch { case failed: ExecutionException => throw failed.getCause }

  private def unlessNotFound(call: => Task): Option[Task] =
    try Some(call)
    catch { case error: PodherdException if error.code == Status.Code.NOT_FOUND => None }
}
