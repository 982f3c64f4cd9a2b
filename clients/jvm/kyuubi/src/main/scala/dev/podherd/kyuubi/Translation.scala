package dev.podherd.kyuubi

import scala.collection.JavaConverters._

import dev.podherd.v1.TaskState._
import dev.podherd.v1.{Fault, Task}
import org.apache.kyuubi.engine.{ApplicationInfo, ApplicationState}
import org.apache.kyuubi.server.metadata.api.KubernetesEngineInfo

/** A driver's task in Kyuubi's terms. */
private[kyuubi] object Translation {
  val Profile = "kyuubi"

  def application(task: Task, context: Option[String], urlPattern: String): ApplicationInfo =
    ApplicationInfo(
      id = id(task),
      name = name(task),
      state = state(task),
      url = url(task, context, urlPattern),
      error = error(task),
      podName = Some(task.getPodName)
    )

  def noApplication(state: ApplicationState.Value, error: Option[String]): ApplicationInfo =
    ApplicationInfo(id = null, name = null, state, url = None, error, podName = None)

  def record(task: Task, context: Option[String], nowMillis: Long): KubernetesEngineInfo =
    KubernetesEngineInfo(
      identifier = task.getKey,
      context = context,
      namespace = Some(task.getNamespace),
      podName = task.getPodName,
      podState = task.getPodPhase,
      containerState = task.getContainersList.asScala
        .map(c => s"${c.getName}->${c.getState.name.stripPrefix("CONTAINER_STATE_")}")
        .mkString(","),
      engineId = id(task),
      engineName = name(task),
      engineState = state(task).toString,
      engineError = error(task),
      updateTime = nowMillis
    )

  def state(task: Task): ApplicationState.Value = task.getState match {
    case TASK_STATE_PENDING | TASK_STATE_SCHEDULED | TASK_STATE_STARTING => ApplicationState.PENDING
    case TASK_STATE_TERMINATING if !task.getStarted => ApplicationState.PENDING
    case TASK_STATE_RUNNING | TASK_STATE_TERMINATING => ApplicationState.RUNNING
    case TASK_STATE_SUCCEEDED => ApplicationState.FINISHED
    // Kyuubi reads KILLED as its user's wish, so an eviction or a deletion is FAILED.
    case TASK_STATE_KILLED if isCancelled(task) => ApplicationState.KILLED
    // A driver that was no longer needed has not failed, and has not finished its work either.
    case TASK_STATE_KILLED if task.getFault == Fault.FAULT_NONE => ApplicationState.KILLED
    case TASK_STATE_KILLED | TASK_STATE_FAILED | TASK_STATE_LOST => ApplicationState.FAILED
    case TASK_STATE_UNSPECIFIED | UNRECOGNIZED => ApplicationState.UNKNOWN
  }

  def isCancelled(task: Task): Boolean =
    task.getState == TASK_STATE_KILLED && task.getReason == "Cancelled"

  private def attribute(task: Task, name: String) = Option(task.getAttributesMap.get(name))

  /** Never null, which Kyuubi would take for an application that was not submitted. */
  private def id(task: Task) = attribute(task, "spark.app_id").getOrElse(task.getUid)

  private def name(task: Task) = attribute(task, "spark.app_name").getOrElse(task.getPodName)

  private def error(task: Task): Option[String] =
    Some(task.getReason).filter(_.nonEmpty && task.getState != TASK_STATE_SUCCEEDED).map { reason =>
      val isDeleted = reason == "Deleted" || task.getState == TASK_STATE_LOST
      val pod = s"Pod ${task.getPodName}" + (if (isDeleted) " is deleted" else "")
      List(pod, reason, task.getMessage).filter(_.nonEmpty).mkString(": ")
    }

  /** None until every placeholder in the pattern has a value. */
  private def url(task: Task, context: Option[String], pattern: String): Option[String] = {
    val values = List(
      "{{SPARK_APP_ID}}" -> Some(id(task)),
      "{{SPARK_DRIVER_SVC}}" -> attribute(task, "spark.driver_service"),
      "{{SPARK_DRIVER_POD_IP}}" -> task.getPodIpsList.asScala.headOption,
      "{{SPARK_UI_PORT}}" -> attribute(task, "spark.ui_port"),
      "{{KUBERNETES_NAMESPACE}}" -> Some(task.getNamespace),
      "{{KUBERNETES_CONTEXT}}" -> context.orElse(Some(""))
    )
    values.foldLeft(Option(pattern)) { case (url, (placeholder, value)) =>
      if (pattern.contains(placeholder)) url.flatMap(url => value.map(url.replace(placeholder, _)))
      else url
    }
  }
}
