package dev.podherd.kyuubi

import java.nio.file.Paths
import java.time.Duration
import java.util.Locale

import scala.util.Try

import dev.podherd.client.{PodherdClient, PodherdClientBuilder}
import dev.podherd.v1.Task
import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.engine.KubernetesInfo

/** Where to look for a driver. An empty `cluster` is the default one, an empty `namespace` any. */
private final case class Place(context: Option[String], cluster: String, namespace: String)

/** The plug-in's keys, and those of Kyuubi's own that it honours. */
private final class Settings(conf: KyuubiConf) {
  import Settings._

  val submitTimeoutMillis: Long = conf.get(KyuubiConf.ENGINE_KUBERNETES_SUBMIT_TIMEOUT)
  val urlPattern: String = conf.get(KyuubiConf.KUBERNETES_SPARK_APP_URL_PATTERN)

  /** Kyuubi reads its container's name only with the source CONTAINER, and ignores its case. */
  val stateContainer: Option[StateContainer] =
    conf.getOption(StateSourceKey).map(_.trim.toUpperCase(Locale.ROOT)).flatMap {
      case "POD" => None
      case "CONTAINER" =>
        val name = conf.getOption(StateContainerKey).getOrElse(StateContainer.Default)
        Some(StateContainer(name.trim.toLowerCase(Locale.ROOT)))
      case other => throw new IllegalArgumentException(s"$StateSourceKey can't be $other")
    }

  private val clusters: Option[Map[String, String]] = parsed("clusters") {
    _.split(',').map(_.split('=').map(_.trim)).map { case Array(from, to) => from -> to }.toMap
  }

  /** The task with the result that Kyuubi is to get. */
  def judge(task: Task): Task = stateContainer.fold(task)(_.judge(task))

  /** A context that `clusters` leaves out stays with Kyuubi's own operation. */
  def serves(info: KubernetesInfo): Boolean = clusterOf(info).isDefined

  /** Where such an application can be, or why it is not allowed. */
  def places(info: KubernetesInfo): Either[String, List[Place]] = {
    val allowedNamespaces = conf.get(KyuubiConf.KUBERNETES_NAMESPACE_ALLOW_LIST)
    for {
      _ <- allowed("context", info.context, conf.get(KyuubiConf.KUBERNETES_CONTEXT_ALLOW_LIST))
      _ <- allowed("namespace", info.namespace, allowedNamespaces)
      cluster <- clusterOf(info).toRight(s"${Prefix}clusters lacks the context")
    } yield {
      // With no namespace named, Spark picks one that Kyuubi doesn't know.
      val namespaces = info.namespace.fold(allowedNamespaces)(Set(_)).toList.sorted
      (if (namespaces.isEmpty) List("") else namespaces).map(Place(contextOf(info), cluster, _))
    }
  }

  /** None where podherd is not configured at all. */
  def client: Option[PodherdClientBuilder] = {
    val unknown = conf.getAll.keySet.filter(_.startsWith(Prefix)) -- Keys.map(Prefix + _)
    require(unknown.isEmpty, s"unknown keys: ${unknown.mkString(", ")}")
    text("address").map { address =>
      val client = PodherdClient.builder(address)
      client.callTimeout(parsed("timeout")(Duration.parse(_)).getOrElse(DefaultTimeout))
      if (isOn("tls.enabled")) client.tls()
      path("tls.caFile").foreach(client.caFile)
      (path("tls.certFile"), path("tls.keyFile")) match {
        case (Some(certificate), Some(key)) => client.clientCertificate(certificate, key)
        case (certificate, key) =>
          require(certificate == key, s"set both ${Prefix}tls.certFile and tls.keyFile, or neither")
      }
      path("tokenFile").foreach(client.tokenFile)
      if (isOn("allowTokenWithoutTls")) client.allowTokenWithoutTls()
      client
    }
  }

  private def contextOf(info: KubernetesInfo): Option[String] =
    info.context.orElse(conf.get(KyuubiConf.KUBERNETES_CONTEXT))

  private def clusterOf(info: KubernetesInfo): Option[String] =
    contextOf(info).fold(Option(""))(context => clusters.fold(Option(context))(_.get(context)))

  private def allowed(kind: String, name: Option[String], list: Set[String]): Either[String, Unit] =
    name
      .filter(name => list.nonEmpty && !list(name))
      .map(name => s"Kubernetes $kind $name is not in the allowed list [${list.mkString(", ")}]")
      .toLeft(())

  private def text(key: String) = conf.getOption(Prefix + key).map(_.trim).filter(_.nonEmpty)
  private def path(key: String) = text(key).map(Paths.get(_))
  private def isOn(key: String) = parsed(key)(_.toBoolean).contains(true)

  private def parsed[A](key: String)(parse: String => A): Option[A] = text(key).map { value =>
    Try(parse(value)).getOrElse(throw new IllegalArgumentException(s"$Prefix$key can't be $value"))
  }
}

private object Settings {
  val Prefix = "kyuubi.kubernetes.podherd."

  private val StateSourceKey = "kyuubi.kubernetes.application.state.source"
  private val StateContainerKey = "kyuubi.kubernetes.application.state.container"
  private val DefaultTimeout = Duration.ofSeconds(15)
  private val Keys = Set(
    "address",
    "clusters",
    "timeout",
    "tls.enabled",
    "tls.caFile",
    "tls.certFile",
    "tls.keyFile",
    "tokenFile",
    "allowTokenWithoutTls"
  )
}
