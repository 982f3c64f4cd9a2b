package dev.podherd.kyuubi

import java.time.Instant

import scala.collection.JavaConverters._

import com.google.protobuf.Timestamp
import dev.podherd.v1.ContainerRole._
import dev.podherd.v1.ContainerState.CONTAINER_STATE_TERMINATED
import dev.podherd.v1.TaskState._
import dev.podherd.v1.{Container, Task}
import org.apache.kyuubi.config.KyuubiConf

/** The container that Kyuubi is configured to take an application's state from. */
private final case class StateContainer(name: String) {
  import StateContainer._

  /**
   * Has new drivers name it as their main container: only of such a one does podherd know whether
   * its exit was its own. Spark's container is main as it is, also where a template renames it.
   */
  def annotateDrivers(conf: KyuubiConf): Unit =
    for (key <- AnnotationKeys if name != Default && conf.getOption(key).isEmpty)
      conf.set(key, name)

  /** The task, with this container's result where podherd judged it by another. */
  def judge(task: Task): Task =
    task.getContainersList.asScala.find(c => c.getName == name && OtherRoles(c.getRole)) match {
      case None => task
      case Some(container) =>
        task.getState match {
          case TASK_STATE_RUNNING | TASK_STATE_SUCCEEDED if hasFailed(container) =>
            val reason = Some(container.getReason).filter(_.nonEmpty).getOrElse("Error")
            failed(task, reason, s"exited with code ${container.getExitCode}")
          case TASK_STATE_SUCCEEDED => afterSuccess(task, container)
          case _ => task
        }
    }

  /** A verdict is final, so nothing in the task shows an eviction that came after it. */
  private def afterSuccess(task: Task, container: Container): Task =
    if (exitedBeforeMains(task, container)) task
    else if (hasExited(container)) {
      val doubt = "exited 0 after the main container, and may have been stopped from outside"
      failed(task, "ExitUnconfirmed", s"$doubt; give the driver the annotation $Annotation=$name")
    } else if (task.getPodDeleted) failed(task, "Deleted", "was not seen to exit")
    else if (FinalPhases(task.getPodPhase)) failed(task, "Unknown", "was not seen to exit")
    else task.toBuilder.setState(TASK_STATE_RUNNING).clearReason.clearMessage.build

  private def failed(task: Task, reason: String, what: String): Task =
    task.toBuilder
      .setState(TASK_STATE_FAILED)
      .setReason(reason)
      .setMessage(s"container $name $what")
      .build
}

private object StateContainer {
  val Default = "spark-kubernetes-driver"

  private val Annotation = "podherd.dev/main-container"

  /** Interactive engines get the first, and batches only the second. */
  private val AnnotationKeys =
    List("", "kyuubi.batchConf.spark.").map(_ + "spark.kubernetes.driver.annotation." + Annotation)

  /** Kyuubi reads no init container. */
  private val OtherRoles = Set(CONTAINER_ROLE_SIDECAR, CONTAINER_ROLE_HELPER)
  private val FinalPhases = Set("Succeeded", "Failed")

  private def hasExited(container: Container) = container.getState == CONTAINER_STATE_TERMINATED

  private def hasFailed(container: Container) =
    hasExited(container) && (container.getExitCode != 0 || container.getReason == "OOMKilled")

  private def exitedBeforeMains(task: Task, container: Container) =
    hasExited(container) && container.hasFinishTime && task.getContainersList.asScala.exists { c =>
      c.getRole == CONTAINER_ROLE_MAIN &&
      instant(container.getFinishTime).isBefore(instant(c.getFinishTime))
    }

  private def instant(time: Timestamp) =
    Instant.ofEpochSecond(time.getSeconds, time.getNanos.toLong)
}
