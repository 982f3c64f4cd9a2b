package dev.podherd.kyuubi

import java.util.Locale

import scala.util.control.NonFatal

import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.engine.{ApplicationInfo, ApplicationManagerInfo, ApplicationOperation}
import org.apache.kyuubi.server.metadata.MetadataManager
import org.slf4j.LoggerFactory

/** Kyuubi's way to Spark applications on Kubernetes, through podherd. */
final class PodherdApplicationOperation extends ApplicationOperation {
  private val log = LoggerFactory.getLogger(getClass)

  /** Empty unless the plug-in is configured, and well. Kyuubi's own operation then does the work. */
  @volatile private var applications: Option[Applications] = None

  override def initialize(conf: KyuubiConf, metadataManager: Option[MetadataManager]): Unit =
    try {
      val settings = new Settings(conf)
      applications = settings.client.map(c => new Applications(settings, c.build, metadataManager))
      if (applications.isDefined) log.info("The podherd plug-in is on")
      else log.warn(s"The podherd plug-in is off: ${Settings.Prefix}address is not set")
    } catch {
      case NonFatal(error) =>
        log.error(s"The podherd plug-in is off: ${error.getMessage}")
        throw error
    }

  override def stop(): Unit = applications.foreach(_.close())

  override def isSupported(manager: ApplicationManagerInfo): Boolean =
    manager.resourceManager.exists(_.toLowerCase(Locale.ROOT).startsWith("k8s")) &&
      applications.exists(_.serves(manager.kubernetesInfo))

  override def killApplicationByTag(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String]
  ): (Boolean, String) = active.kill(manager.kubernetesInfo, tag, proxyUser)

  override def getApplicationInfoByTag(
      manager: ApplicationManagerInfo,
      tag: String,
      proxyUser: Option[String],
      submitTime: Option[Long]
  ): ApplicationInfo = active.get(manager.kubernetesInfo, tag, submitTime)

  /** With false, Kyuubi would count a driver that it can't find as a success. */
  override def supportPersistedAppState: Boolean = true

  private def active: Applications =
    applications.getOrElse(throw new IllegalStateException("the podherd plug-in is off"))
}
