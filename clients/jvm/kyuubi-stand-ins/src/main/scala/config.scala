// Every signature in this module must be Kyuubi's own, or the plug-in won't link against it.
// The tests show that they are when PODHERD_TEST_KYUUBI_HOME is set: see docs/kyuubi.md.
package org.apache.kyuubi.config

import java.time.Duration

import scala.collection.concurrent.TrieMap

trait ConfigEntry[T] {
  private[config] def read(conf: KyuubiConf): T
}

final class OptionalConfigEntry[T] private[config] (key: String, parse: String => T)
    extends ConfigEntry[Option[T]] {
  private[config] def read(conf: KyuubiConf): Option[T] = conf.getOption(key).map(parse)
}

class KyuubiConf(val loadSysDefault: Boolean) {
  private val values = TrieMap.empty[String, String]

  def set(key: String, value: String): KyuubiConf = {
    values(key) = value
    this
  }

  def get[T](entry: ConfigEntry[T]): T = entry.read(this)
  def getOption(key: String): Option[String] = values.get(key)
  def getAll: Map[String, String] = values.toMap
}

object KyuubiConf {
  val KUBERNETES_CONTEXT: OptionalConfigEntry[String] =
    new OptionalConfigEntry("kyuubi.kubernetes.context", identity)
  val KUBERNETES_CONTEXT_ALLOW_LIST: ConfigEntry[Set[String]] =
    names("kyuubi.kubernetes.context.allow.list")
  val KUBERNETES_NAMESPACE_ALLOW_LIST: ConfigEntry[Set[String]] =
    names("kyuubi.kubernetes.namespace.allow.list")
  val KUBERNETES_SPARK_APP_URL_PATTERN: ConfigEntry[String] = entry(
    "kyuubi.kubernetes.spark.appUrlPattern",
    "http://{{SPARK_DRIVER_SVC}}.{{KUBERNETES_NAMESPACE}}.svc:{{SPARK_UI_PORT}}"
  )(identity)
  val ENGINE_KUBERNETES_SUBMIT_TIMEOUT: ConfigEntry[Long] =
    entry("kyuubi.engine.kubernetes.submit.timeout", "PT30S")(Duration.parse(_).toMillis)

  private def names(key: String) = entry(key, "")(_.split(',').filter(_.nonEmpty).toSet)

  private def entry[T](key: String, default: String)(parse: String => T): ConfigEntry[T] =
    conf => parse(conf.getOption(key).getOrElse(default))
}
