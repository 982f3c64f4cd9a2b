package dev.podherd.kyuubi

import java.nio.file.Path

import dev.podherd.testing.Cluster.exited
import dev.podherd.testing.{Await, Certificates, Cluster, Server, Shell}
import dev.podherd.v1.{Task, TaskState}
import org.apache.kyuubi.engine.ApplicationState._
import org.apache.kyuubi.engine._
import org.apache.kyuubi.server.metadata.MetadataManager
import org.apache.kyuubi.server.metadata.api.Metadata
import org.apache.kyuubi.session.SessionType
import org.junit.jupiter.api.Assertions._
import org.junit.jupiter.api.io.TempDir
import org.junit.jupiter.api.{AfterEach, BeforeEach, Test}

/**
 * The plug-in's jar and the real podherd on a real control plane. Spark and the kubelet are
 * simulated, and so is Kyuubi unless PODHERD_TEST_KYUUBI_HOME is set.
 */
class OperationIT {
  private val cluster = new Cluster
  private val metadata = new MetadataManager
  private val operation = new PodherdApplicationOperation
  private val here = on(None, cluster.name)
  private val readsUpload = List(Conf.StateSource -> "CONTAINER", Conf.StateContainer -> "upload")
  private var directory: Path = _
  private var server: Server = _

  @BeforeEach def prepare(@TempDir temporary: Path): Unit = {
    directory = temporary
    metadata.initialize(Conf("kyuubi.metadata.store.jdbc.url" -> s"jdbc:sqlite:$directory/db"))
  }

  @AfterEach def stop(): Unit = {
    operation.stop()
    server.close()
    metadata.stop()
  }

  private def start(settings: (String, Any)*): Unit = startWith("", settings: _*)

  private def startWith(podherd: String, settings: (String, Any)*): Unit = {
    server = new Server(directory, podherd)
    operation.initialize(Conf(settings :+ (".address" -> server.address): _*), Some(metadata))
  }

  private def on(context: Option[String], namespace: String) =
    ApplicationManagerInfo(Some("k8s://simulated"), KubernetesInfo(context, Option(namespace)))

  private def get(spark: Spark, at: ApplicationManagerInfo = here, submitted: Option[Long] = None) =
    operation.getApplicationInfoByTag(at, spark.tag, None, submitted)

  private def kill(spark: Spark, at: ApplicationManagerInfo = here) =
    operation.killApplicationByTag(at, spark.tag, None)

  private def await(spark: Spark, state: ApplicationState.Value): ApplicationInfo =
    Await.until[ApplicationInfo](state.toString, () => get(spark), _.state == state)

  private def awaitStored(spark: Spark): Unit =
    Await.until("a stored state", () => metadata.getKubernetesApplicationInfo(spark.tag).nonEmpty)

  private def batch(spark: Spark, state: String) =
    Metadata(
      spark.tag,
      SessionType.BATCH,
      "analyst",
      "analyst",
      state = state,
      engineType = "SPARK"
    )

  @Test def kyuubiLoadsThePlugInAndRoutesKubernetesToIt(): Unit = {
    start()
    val spark = new Spark(cluster).submit()
    await(spark, PENDING)
    val kyuubi = new KyuubiApplicationManager(Some(metadata))
    kyuubi.initialize(Conf(".address" -> server.address))
    try {
      val (killed, message) = kyuubi.killApplication(here, spark.tag, Some("analyst"))
      assertTrue(killed && message.startsWith("podherd"), message)
      cluster.remove(spark.pod)
      await(spark, KILLED)
      // Kyuubi's own operation has no way to answer KILLED here.
      val application = kyuubi.getApplicationInfo(here, spark.tag, None, None).get
      assertEquals(KILLED, application.state)
      assertTrue(
        application.error.get.contains("killed by Kyuubi for analyst"),
        application.toString
      )
    } finally kyuubi.stop()
    assertFalse(operation.isSupported(ApplicationManagerInfo(Some("yarn"), here.kubernetesInfo)))
  }

  @Test def aDriverGoesFromSubmissionToItsResult(): Unit = {
    start("kyuubi.engine.kubernetes.submit.timeout" -> "PT1H")
    val spark = new Spark(cluster)
    assertEquals(UNKNOWN, get(spark, submitted = Some(System.currentTimeMillis)).state)
    assertEquals(NOT_FOUND, get(spark, submitted = Some(0)).state)
    assertEquals(NOT_FOUND, get(spark).state)

    await(spark.submit(), PENDING)
    spark.run()
    val url = s"http://${spark.pod}-svc.${cluster.name}.svc:4040"
    val running = ApplicationInfo(spark.id, "etl", RUNNING, Some(url), None, Some(spark.pod))
    Await.until[ApplicationInfo]("its URL", () => get(spark), _ == running)
    assertEquals(running, get(spark, on(None, null)))

    spark.exit(0)
    await(spark, FINISHED)
    assertFalse(kill(spark)._1)
    assertFalse(cluster.isBeingDeleted(spark.pod))

    val unscheduled = new Spark(cluster).submit(node = "")
    await(unscheduled, PENDING)
    cluster.kubectl("delete", "pod", unscheduled.pod)
    assertTrue(
      await(unscheduled, FAILED).error.get.startsWith(s"Pod ${unscheduled.pod} is deleted")
    )
  }

  @Test def theContainerThatKyuubiReadsDecidesForNewDrivers(): Unit = {
    server = new Server(directory, "")
    val conf = Conf(readsUpload :+ (".address" -> server.address): _*)
    operation.initialize(conf, Some(metadata))
    val late, early, failed, deleted =
      new Spark(cluster, other = "upload", conf = conf.getAll).submit()

    List(late, failed, deleted).foreach(_.exit(0))
    List(late, failed, deleted).foreach(await(_, RUNNING))

    late.report(exited(0), exited(0), "Succeeded")
    early.report(Cluster.RUNNING, exited(0))
    failed.report(exited(0), exited(3), "Failed")
    cluster.kubectl("delete", "pod", deleted.pod, "--wait=false")
    deleted.report(exited(0), exited(0), "Succeeded")

    List(late, early).foreach(await(_, FINISHED))
    assertTrue(await(failed, FAILED).error.get.contains("upload"))
    assertTrue(await(deleted, FAILED).error.get.contains("is deleted"))
  }

  @Test def aDriverWithoutTheAnnotationIsNoFalseSuccess(): Unit = {
    start(readsUpload: _*)
    val failed, deleted, removed = new Spark(cluster, other = "upload").submit()
    val all = List(failed, deleted, removed)
    val lacksIt = new Spark(cluster).submit()
    await(lacksIt, PENDING)

    (all :+ lacksIt).foreach(_.exit(0))
    awaitStored(lacksIt)
    assertEquals(FINISHED, get(lacksIt).state)
    for (spark <- all) {
      assertEquals(RUNNING, get(spark).state)
      assertEquals(None, metadata.getKubernetesApplicationInfo(spark.tag))
    }

    failed.report(exited(0), exited(3), "Failed")
    cluster.kubectl("delete", "pod", deleted.pod, "--wait=false")
    deleted.report(exited(0), exited(0), "Succeeded")
    cluster.remove(removed.pod)
    all.foreach(awaitStored)
    assertEquals(List(FAILED, FAILED, FAILED), all.map(get(_).state))
    server.kill()
    assertEquals(List(FAILED, FAILED, FAILED), all.map(get(_).state))
    assertTrue(get(failed).error.get.endsWith("Error: container upload exited with code 3"))
  }

  @Test def anOutageIsUnknownAndFinalStatesOutliveIt(): Unit = {
    start()
    val lost, storedByAPeer, failed, running = new Spark(cluster).submit()
    await(running, PENDING)
    failed.exit(3)
    awaitStored(failed)

    server.kill()
    assertEquals(UNKNOWN, get(running).state)
    assertEquals(UNKNOWN, get(running, submitted = Some(0)).state)
    assertFalse(kill(running)._1)
    val succeeded =
      Task.newBuilder.setKey(storedByAPeer.tag).setState(TaskState.TASK_STATE_SUCCEEDED)
    metadata.upsertKubernetesMetadata(Translation.record(succeeded.build, None, 1))
    List(lost, storedByAPeer, failed).foreach(spark => cluster.remove(spark.pod))

    server.start()
    awaitStored(lost)
    running.exit(0)
    awaitStored(running)
    val stored = get(failed)
    assertEquals((failed.id, FAILED), (stored.id, stored.state))
    assertTrue(stored.error.get.contains("Error"), stored.toString)
    assertEquals(List(FAILED, FINISHED), List(lost, storedByAPeer).map(get(_).state))
  }

  @Test def onlyTheDriversOfCancelledBatchesAreKilledUnasked(): Unit = {
    start()
    val wanted, cancelledInOutage, late = new Spark(cluster)
    List(wanted, cancelledInOutage).foreach { spark =>
      metadata.insertMetadata(batch(spark, "RUNNING"), false)
      await(spark.submit(), PENDING)
    }

    metadata.insertMetadata(batch(late, "CANCELED"), false)
    late.submit()
    Await.until("the late driver's deletion", () => cluster.isBeingDeleted(late.pod))

    server.kill()
    List(wanted, cancelledInOutage).foreach(spark => assertFalse(kill(spark)._1))
    metadata.updateMetadata(batch(cancelledInOutage, "CANCELED"), false)
    server.start()
    Await.until("the other's deletion", () => cluster.isBeingDeleted(cancelledInOutage.pod))
    assertFalse(cluster.isBeingDeleted(wanted.pod))
  }

  @Test def everyDriverOfATagIsKilled(): Unit = {
    start()
    val spark = new Spark(cluster).submit().submit(name = "twin")
    val marker = new Spark(cluster).submit()
    await(marker, PENDING)

    assertTrue(kill(spark)._1)
    assertEquals(
      List(true, true, false),
      List(spark.pod, "twin", marker.pod).map(cluster.isBeingDeleted)
    )
  }

  @Test def contextsNamespacesAndTheirAllowListsHold(): Unit = {
    startWith(
      "clusters: [{name: east}]",
      ".clusters" -> "prod=east,typo=esat,other=east",
      "kyuubi.kubernetes.context.allow.list" -> "prod,typo",
      "kyuubi.kubernetes.namespace.allow.list" -> s"${cluster.name},elsewhere"
    )
    val spark = new Spark(cluster).submit()
    await(spark, PENDING)

    assertEquals(PENDING, get(spark, on(Some("prod"), null)).state)
    assertEquals(NOT_FOUND, get(spark, on(Some("prod"), "elsewhere")).state)
    assertEquals(UNKNOWN, get(spark, on(Some("typo"), cluster.name)).state)
    for (refused <- List(on(Some("other"), cluster.name), on(Some("prod"), "default"))) {
      assertTrue(get(spark, refused).error.get.contains("not in the allowed list"))
      assertFalse(kill(spark, refused)._1)
    }
    assertFalse(cluster.isBeingDeleted(spark.pod))
  }

  @Test def aTokenFileOrACertificateComesFromKyuubisConfiguration(): Unit = {
    val certificates = new Certificates(directory)
    val token = Shell.write(directory.resolve("token"), cluster.token(Certificates.USER))
    val trust = ".tls.caFile" -> certificates.certificate("ca")
    val spark = new Spark(cluster).submit()
    startWith(certificates.serverSettings, trust, ".tokenFile" -> token)
    assertEquals(PENDING, get(spark).state)

    Shell.write(token, "expired")
    assertEquals(UNKNOWN, get(spark).state)

    operation.stop()
    val conf = Conf(
      ".address" -> server.address,
      trust,
      ".tls.certFile" -> certificates.certificate(Certificates.USER),
      ".tls.keyFile" -> certificates.key(Certificates.USER)
    )
    operation.initialize(conf, None)
    assertEquals(PENDING, get(spark).state)
  }
}
