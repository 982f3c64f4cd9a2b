package dev.podherd.kyuubi

import java.util.Locale

import scala.util.Properties
import scala.util.control.NonFatal

import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.engine.{ApplicationInfo, ApplicationManagerInfo, ApplicationOperation}
import org.apache.kyuubi.server.metadata.MetadataManager
import org.slf4j.LoggerFactory

/**
 * Kyuubi's way to Spark applications on Kubernetes, through podherd.
 *
 * Any Kyuubi may load this class. What runs while the plug-in is off must link in them all, so it
 * uses no gRPC, and no function literal, which Scala 2.13 can't link.
 */
final class PodherdApplicationOperation extends ApplicationOperation {
  private val log = LoggerFactory.getLogger(getClass)

  /** Empty unless the plug-in is configured, and well. Kyuubi's own operation then does the work. */
  @volatile private var applications: Option[Applications] = None

  override def initialize(conf: KyuubiConf, metadataManager: Option[MetadataManager]): Unit =
    if (!isKyuubiRecent) stayOff("it needs Kyuubi 1.11 or later")
    else if (!Properties.versionNumberString.startsWith("2.12.")) {
      stayOff(s"it needs Kyuubi's build for Scala 2.12, not ${Properties.versionNumberString}")
    } else {
      try {
        applications = Applications.start(conf, metadataManager)
        if (applications.isDefined) log.info("The podherd plug-in is on")
        else stayOff(s"${Settings.Prefix}address is not set")
      } catch {
        // Kyuubi doesn't catch these, and would not start.
        case error: LinkageError => stayOff(s"it does not fit this Kyuubi's jars: $error")
        case NonFatal(error) =>
          log.error(s"The podherd plug-in is off: ${error.getMessage}")
          throw error
      }
    }

  /** What Kyuubi calls instead before 1.9.4, and in 1.10.0 and 1.10.1. */
  def initialize(conf: KyuubiConf): Unit = initialize(conf, None)

  override def stop(): Unit = if (applications.isDefined) active.close()

  override def isSupported(manager: ApplicationManagerInfo): Boolean =
    applications.isDefined &&
      manager.resourceManager.exists(_.toLowerCase(Locale.ROOT).startsWith("k8s")) &&
      active.serves(manager.kubernetesInfo)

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

  /** Before 1.11, Kyuubi stores no final states, and counts a driver that is gone as a success. */
  private def isKyuubiRecent: Boolean =
    try classOf[ApplicationOperation].getMethod("supportPersistedAppState") != null
    catch { case _: NoSuchMethodException => false }

  private def stayOff(why: String): Unit = log.warn(s"The podherd plug-in is off: $why")

  private def active: Applications =
    applications.getOrElse(throw new IllegalStateException("the podherd plug-in is off"))
}
