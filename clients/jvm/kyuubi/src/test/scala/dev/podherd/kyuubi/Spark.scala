package dev.podherd.kyuubi

import java.util.UUID

import scala.collection.JavaConverters._

import dev.podherd.testing.Cluster
import org.apache.kyuubi.config.KyuubiConf

/** A simulated Spark application: the pod and Service that spark-submit would create. */
final class Spark(
    cluster: Cluster,
    val tag: String = UUID.randomUUID.toString,
    other: String = "istio-proxy",
    conf: Map[String, String] = Map.empty
) {
  val id = s"spark-$tag"
  val pod = s"driver-$tag"
  private val main = "spark-kubernetes-driver"
  private val annotation = "spark.kubernetes.driver.annotation."
  private val labels = s"kyuubi-unique-tag: '$tag', spark-app-selector: $id, spark-role: driver"

  def submit(node: String = cluster.name, name: String = pod): Spark = {
    val annotations = conf.collect {
      case (key, value) if key.startsWith(annotation) => s"${key.stripPrefix(annotation)}: $value"
    }
    val manifest = cluster
      .manifest(name, s"$labels, spark-app-name: etl", node, main, other)
      .replace("metadata: {", s"metadata: {annotations: {${annotations.mkString(", ")}}, ")
    cluster.create(s"""$manifest
      |---
      |apiVersion: v1
      |kind: Service
      |metadata: {name: $name-svc, labels: {spark-app-selector: $id}}
      |spec: {clusterIP: None, selector: {$labels}, ports: [{name: spark-ui, port: 4040}]}
      |""".stripMargin)
    this
  }

  def run(): Unit = report(Cluster.RUNNING)

  /** The sidecar goes on, so the pod stays Running. */
  def exit(code: Int): Unit = report(Cluster.exited(code))

  def report(ofDriver: String, ofOther: String = Cluster.RUNNING, phase: String = "Running"): Unit =
    cluster.report(pod, phase, Map(main -> ofDriver, other -> ofOther).asJava)
}

object Conf {
  val StateSource = "kyuubi.kubernetes.application.state.source"
  val StateContainer = "kyuubi.kubernetes.application.state.container"
  val MainContainer = "spark.kubernetes.driver.annotation.podherd.dev/main-container"

  /** Keys that begin with a dot are the plug-in's. */
  def apply(settings: (String, Any)*): KyuubiConf =
    settings.foldLeft(new KyuubiConf(false)) { case (conf, (key, value)) =>
      conf.set(if (key.startsWith(".")) Settings.Prefix + key.tail else key, value.toString)
    }
}
