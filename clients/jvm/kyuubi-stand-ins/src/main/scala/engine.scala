package org.apache.kyuubi.engine

import java.util.ServiceLoader

import scala.collection.JavaConverters._

import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.server.metadata.MetadataManager

trait ApplicationOperation {
  def initialize(conf: KyuubiConf, metadataManager: Option[MetadataManager]): Unit
  def stop(): Unit
  def isSupported(manager: ApplicationManagerInfo): Boolean
  def supportPersistedAppState: Boolean

  def killApplicationByTag(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String] = None
  ): (Boolean, String)

  def getApplicationInfoByTag(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String] = None,
      submitTime: Option[Long] = None
  ): ApplicationInfo
}

object ApplicationState extends Enumeration {
  type ApplicationState = Value
  val PENDING, RUNNING, FINISHED, KILLED, FAILED, ZOMBIE, NOT_FOUND, UNKNOWN = Value
}

case class ApplicationInfo(
    id: String,
    name: String,
    state: ApplicationState.Value,
    url: Option[String],
    error: Option[String],
    podName: Option[String]
)

case class KubernetesInfo(context: Option[String], namespace: Option[String])

case class ApplicationManagerInfo(resourceManager: Option[String], kubernetesInfo: KubernetesInfo)

/** For the tests alone. It has none of Kyuubi's own operations. */
class KyuubiApplicationManager(metadata: Option[MetadataManager]) {
  private val loaded = ServiceLoader.load(classOf[ApplicationOperation]).asScala.toList

  def initialize(conf: KyuubiConf): Unit = loaded.foreach(_.initialize(conf, metadata))
  def stop(): Unit = loaded.foreach(_.stop())

  def killApplication(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String]
  ): (Boolean, String) =
    loaded.filter(_.isSupported(manager)).head.killApplicationByTag(manager, tag, proxyUser)

  def getApplicationInfo(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String],
      submitTime: Option[Long]
  ): Option[ApplicationInfo] =
    loaded
      .find(_.isSupported(manager))
      .map(_.getApplicationInfoByTag(manager, tag, proxyUser, submitTime))
}
