package dev.podherd.kyuubi

import java.io.IOException
import java.net.{HttpURLConnection, InetAddress, Proxy, ServerSocket, URI}
import java.nio.charset.StandardCharsets.UTF_8
import java.nio.file.{Files, Path, Paths}

import scala.io.Source

import dev.podherd.testing.{Await, Cluster, Server, Shell}
import org.junit.jupiter.api.Assertions._
import org.junit.jupiter.api.Test
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable
import org.junit.jupiter.api.io.TempDir

/** A real Kyuubi server with the plug-in installed as the docs say. Spark is simulated. */
@EnabledIfEnvironmentVariable(named = "PODHERD_TEST_KYUUBI_HOME", matches = ".+")
class KyuubiServerIT {
  private val cluster = new Cluster
  private val port = {
    val socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress)
    try socket.getLocalPort
    finally socket.close()
  }

  @Test def batchesEndAsPodherdSays(@TempDir directory: Path): Unit = {
    val podherd = new Server(directory, "")
    val kyuubi = startKyuubi(directory, podherd)
    try {
      Await.until("Kyuubi to listen", () => !kyuubi.isAlive || isUp)
      assertTrue(kyuubi.isAlive, () => Shell.read(directory.resolve("kyuubi.log")))
      val held, deleted, cancelled = submit()

      // By the pod's phase, which Kyuubi's own operation goes by, this one would run for ever.
      held.exit(0)
      assertTrue(await(held, "FINISHED").contains(s"${held.pod}-svc.${cluster.name}.svc:4040"))

      cluster.kubectl("delete", "pod", deleted.pod, "--wait=false")
      deleted.exit(0)
      assertTrue(await(deleted, "ERROR").contains(s"Pod ${deleted.pod} is deleted"))

      assertTrue(rest("DELETE", s"batches/${cancelled.tag}").contains("podherd is deleting"))
      await(cancelled, "CANCELED")
      assertTrue(cluster.isBeingDeleted(cancelled.pod))
    } finally {
      kyuubi.destroyForcibly().waitFor()
      podherd.close()
    }
  }

  private def submit(): Spark = {
    val request = s"""{"batchType": "SPARK", "resource": "local:///etl.jar", "className": "Etl",
      "name": "etl", "conf": {"spark.master": "k8s://simulated", "spark.submit.deployMode": "cluster",
      "spark.kubernetes.namespace": "${cluster.name}"}}"""
    val tag = """"id":"([^"]+)"""".r.findFirstMatchIn(rest("POST", "batches", request)).get.group(1)
    val spark = new Spark(cluster, tag).submit()
    spark.run()
    await(spark, "RUNNING")
    spark
  }

  private def await(spark: Spark, state: String): String =
    Await.until[String](
      state,
      () => rest("GET", s"batches/${spark.tag}"),
      _.contains(s""""state":"$state"""")
    )

  private def isUp: Boolean =
    try rest("GET", "ping").nonEmpty
    catch { case _: IOException => false }

  private def rest(method: String, path: String, body: String = ""): String = {
    val url = URI.create(s"http://127.0.0.1:$port/api/v1/$path").toURL
    val http = url.openConnection(Proxy.NO_PROXY).asInstanceOf[HttpURLConnection]
    http.setRequestMethod(method)
    if (body.nonEmpty) {
      http.setDoOutput(true)
      http.setRequestProperty("Content-Type", "application/json")
      http.getOutputStream.write(body.getBytes(UTF_8))
    }
    Source.fromInputStream(http.getInputStream, "UTF-8").mkString
  }

  private def startKyuubi(directory: Path, podherd: Server): Process = {
    def write(name: String, text: String) = {
      Files.createDirectories(directory.resolve(name).getParent)
      Shell.write(directory.resolve(name), text)
    }
    val plugIn = classOf[PodherdApplicationOperation]
    val jar = Paths.get(plugIn.getProtectionDomain.getCodeSource.getLocation.toURI)
    val home = directory.resolve("kyuubi")
    run("cp", "-RL", Shell.env("PODHERD_TEST_KYUUBI_HOME"), home.toString)
    run("cp", jar.toString, s"$home/jars")
    write("conf/META-INF/services/org.apache.kyuubi.engine.ApplicationOperation", plugIn.getName)
    write(
      "conf/kyuubi-defaults.conf",
      s"""kyuubi.kubernetes.podherd.address ${podherd.address}
         |kyuubi.engine.kubernetes.submit.timeout PT1H
         |kyuubi.batch.application.check.interval PT0.2S
         |kyuubi.frontend.protocols REST
         |kyuubi.frontend.bind.host 127.0.0.1
         |kyuubi.frontend.rest.bind.port $port
         |kyuubi.zookeeper.embedded.client.port.address 127.0.0.1
         |kyuubi.zookeeper.embedded.client.port 0
         |kyuubi.metrics.enabled false
         |""".stripMargin
    )
    write("spark/bin/spark-submit", "#!/bin/sh\n").toFile.setExecutable(true)
    write("spark/jars/spark-core_2.12-3.5.0.jar", "")

    val command = new ProcessBuilder(s"$home/bin/kyuubi", "run").directory(home.toFile)
    command.environment.put("KYUUBI_HOME", home.toString)
    command.environment.put("KYUUBI_CONF_DIR", s"$directory/conf")
    command.environment.put("SPARK_HOME", s"$directory/spark")
    command.environment.put("JAVA_HOME", System.getProperty("java.home"))
    command.environment.put("KYUUBI_JAVA_OPTS", "-XX:TieredStopAtLevel=1")
    command.redirectErrorStream(true).redirectOutput(directory.resolve("kyuubi.log").toFile).start()
  }

  private def run(command: String*): Unit = Shell.run("", java.util.Arrays.asList(command: _*))
}
