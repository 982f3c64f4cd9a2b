package dev.podherd.kyuubi

import org.apache.kyuubi.engine.{ApplicationManagerInfo, KubernetesInfo}
import org.junit.jupiter.api.Assertions._
import org.junit.jupiter.api.Test

class SettingsTest {
  private def info(context: String, namespace: String) =
    KubernetesInfo(Option(context), Option(namespace))

  @Test def aContextNamesAClusterUnlessClustersSaysOtherwise(): Unit = {
    def cluster(context: String, conf: (String, Any)*) =
      new Settings(Conf(conf: _*)).places(info(context, "etl")).toOption.map(_.head.cluster)
    val mapped = ".clusters" -> "arn:aws:eks:1/a=east, b = west"

    assertEquals(Some(""), cluster(null))
    assertEquals(Some("b"), cluster("b"))
    assertEquals(Some("east"), cluster("arn:aws:eks:1/a", mapped))
    assertEquals(Some("west"), cluster(null, mapped, "kyuubi.kubernetes.context" -> "b"))
    assertFalse(new Settings(Conf(mapped)).serves(info("c", "etl")))
  }

  @Test def withNoNamespaceEveryAllowedOneIsSearched(): Unit = {
    def namespaces(conf: (String, Any)*) =
      new Settings(Conf(conf: _*)).places(info(null, null)).map(_.map(_.namespace))

    assertEquals(Right(List("")), namespaces())
    assertEquals(
      Right(List("a", "b")),
      namespaces("kyuubi.kubernetes.namespace.allow.list" -> "b,a")
    )
  }

  @Test def newDriversAreAnnotatedOnlyWhereKyuubiReadsAnotherContainerThanSparks(): Unit = {
    val forEngines = Conf.MainContainer
    val forBatches = "kyuubi.batchConf.spark." + Conf.MainContainer
    def annotations(settings: (String, Any)*) = {
      val conf = Conf(settings: _*)
      val operation = new PodherdApplicationOperation
      operation.initialize(conf, None)
      operation.stop()
      List(forEngines, forBatches).flatMap(conf.getOption)
    }
    val on = ".address" -> "127.0.0.1:1"
    val source = Conf.StateSource -> "CONTAINER"
    val container = Conf.StateContainer -> "Upload"

    assertEquals(List("upload", "upload"), annotations(on, source, container))
    assertEquals(List("upload", "own"), annotations(on, source, container, forBatches -> "own"))
    assertEquals(Nil, annotations(on, source))
    assertEquals(Nil, annotations(on, container))
    assertEquals(Nil, annotations(on, Conf.StateSource -> "POD", container))
    assertEquals(Nil, annotations(source, container))
  }

  @Test def aBadSettingIsNamedAndLeavesThePlugInOff(): Unit =
    for {
      (key, value) <- List(
        ".tokenfile" -> "token",
        ".clusters" -> "east",
        ".timeout" -> "5",
        ".tls.enabled" -> "yes",
        ".tls.certFile" -> "client.crt",
        Conf.StateSource -> "sidecar"
      )
    } {
      val operation = new PodherdApplicationOperation
      val error = assertThrows(
        classOf[IllegalArgumentException],
        () => operation.initialize(Conf(".address" -> "127.0.0.1:1", key -> value), None)
      )
      assertTrue(error.getMessage.contains(key), error.getMessage)
      assertFalse(operation.isSupported(ApplicationManagerInfo(Some("k8s://"), info(null, null))))
    }
}
