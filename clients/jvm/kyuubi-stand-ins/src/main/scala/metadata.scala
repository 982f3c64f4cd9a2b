package org.apache.kyuubi

import scala.collection.concurrent.TrieMap

import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.engine.{ApplicationInfo, ApplicationState}

package session {
  object SessionType extends Enumeration {
    val INTERACTIVE, BATCH = Value
  }
}

package server.metadata {

  /** In memory, where Kyuubi's has a database. */
  class MetadataManager {
    private val batches = TrieMap.empty[String, api.Metadata]
    private val engines = TrieMap.empty[String, api.KubernetesEngineInfo]

    def initialize(conf: KyuubiConf): Unit = ()
    def stop(): Unit = ()

    def insertMetadata(batch: api.Metadata, retry: Boolean): Unit = updateMetadata(batch, retry)
    def updateMetadata(batch: api.Metadata, retry: Boolean): Unit = batches(batch.identifier) =
      batch
    def getBatchSessionMetadata(id: String): Option[api.Metadata] = batches.get(id)

    def upsertKubernetesMetadata(engine: api.KubernetesEngineInfo): Unit =
      engines(engine.identifier) = engine

    def getKubernetesApplicationInfo(id: String): Option[ApplicationInfo] =
      engines.get(id).map { engine =>
        import engine._
        val state = ApplicationState.withName(engineState)
        ApplicationInfo(engineId, engineName, state, None, engineError, Some(podName))
      }
  }
}

package server.metadata.api {
  case class KubernetesEngineInfo(
      identifier: String,
      context: Option[String],
      namespace: Option[String],
      podName: String,
      podState: String,
      containerState: String,
      engineId: String,
      engineName: String,
      engineState: String,
      engineError: Option[String],
      updateTime: Long
  )

  case class Metadata(
      identifier: String,
      sessionType: session.SessionType.Value = null,
      realUser: String = null,
      username: String = null,
      ipAddress: String = null,
      kyuubiInstance: String = null,
      state: String = null,
      resource: String = null,
      className: String = null,
      requestName: String = null,
      requestConf: Map[String, String] = Map.empty,
      requestArgs: Seq[String] = Nil,
      createTime: Long = 0,
      engineType: String = null,
      clusterManager: Option[String] = None,
      engineOpenTime: Long = 0,
      engineId: String = null,
      engineName: String = null,
      engineUrl: String = null,
      engineState: String = null,
      engineError: Option[String] = None,
      endTime: Long = 0,
      priority: Int = 0,
      peerInstanceClosed: Boolean = false
  )
}
