package dev.podherd.kyuubi

import java.io.File
import java.nio.file.{Files, Path, Paths}
import javax.tools.ToolProvider

import dev.podherd.testing.Shell
import org.junit.jupiter.api.Assertions.{assertEquals, assertTrue}
import org.junit.jupiter.api.Test
import org.junit.jupiter.api.io.TempDir
import org.slf4j.Logger

/**
 * The plug-in's jar in Kyuubis that it is not for. Each is a stand-in in a JVM of its own, which has
 * that version's `initialize` and `supportPersistedAppState`, finds the plug-in by ServiceLoader,
 * and catches nothing. It has no gRPC, so that the version of Kyuubi's can't matter.
 */
class OtherKyuubisIT {
  private val scala212 = jarOf(classOf[Option[_]])
  private val scala213 = "target/dependency/scala-library.jar"
  private val tooOld = "it needs Kyuubi 1.11 or later"

  @Test def offUpTo_1_9_3_andIn_1_10_0_and_1_10_1(@TempDir home: Path): Unit =
    assertOff(tooOld, run(home, takesMetadata = false, persists = false, scala212))

  @Test def offIn_1_9_4_andFrom_1_10_2(@TempDir home: Path): Unit =
    assertOff(tooOld, run(home, takesMetadata = true, persists = false, scala212))

  @Test def offOnScala_2_13(@TempDir home: Path): Unit = assertOff(
    "it needs Kyuubi's build for Scala 2.12, not 2.13.",
    run(home, takesMetadata = true, persists = true, scala213)
  )

  @Test def offWhereKyuubiLacksWhatItCalls(@TempDir home: Path): Unit = assertOff(
    "it does not fit this Kyuubi's jars: java.lang.No",
    run(home, takesMetadata = true, persists = true, scala212)
  )

  private def assertOff(why: String, output: List[String]): Unit = {
    assertTrue(output.head.startsWith(s"WARN The podherd plug-in is off: $why"), output.toString)
    assertEquals(List("supported: false", "stopped"), output.tail)
  }

  private def run(home: Path, takesMetadata: Boolean, persists: Boolean, scalaLibrary: String) = {
    def source(name: String, body: String) = {
      val (folder, simpleName) = name.splitAt(name.lastIndexOf('.'))
      val text = s"package org.apache.kyuubi.$folder; $body"
      Shell.write(home.resolve(s"${simpleName.tail}.java"), text).toString
    }
    val conf = "org.apache.kyuubi.config.KyuubiConf"
    val sources = List(
      source("config.KyuubiConf", "public class KyuubiConf {}"),
      source("engine.ApplicationInfo", "public class ApplicationInfo {}"),
      source("engine.ApplicationManagerInfo", "public class ApplicationManagerInfo {}"),
      source(
        "engine.ApplicationOperation",
        s"""public interface ApplicationOperation {
           |  void initialize($conf conf ${if (takesMetadata) ", scala.Option<?> store" else ""});
           |  boolean isSupported(ApplicationManagerInfo manager);
           |  void stop();
           |  ${if (persists) "boolean supportPersistedAppState();" else ""}
           |}""".stripMargin
      ),
      source(
        "engine.Main",
        s"""public class Main {
           |  public static void main(String[] arguments) {
           |    for (var found : java.util.ServiceLoader.load(ApplicationOperation.class)) {
           |      found.initialize(new $conf() ${if (takesMetadata) ", scala.Option.empty()"
          else ""});
           |      System.out.println("supported: " + found.isSupported(new ApplicationManagerInfo()));
           |      found.stop();
           |      System.out.println("stopped");
           |    }
           |  }
           |}""".stripMargin
      )
    )
    val classes = Files.createDirectory(home.resolve("classes")).toString
    val options = List("-proc:none", "-cp", scalaLibrary, "-d", classes)
    assertEquals(
      0,
      ToolProvider.getSystemJavaCompiler.run(null, null, null, options ++ sources: _*)
    )

    val classPath = List(
      classes,
      jarOf(classOf[PodherdApplicationOperation]),
      scalaLibrary,
      jarOf(classOf[Logger]),
      "target/dependency/slf4j-simple.jar"
    )
    val command = java.util.Arrays.asList(
      s"${System.getProperty("java.home")}/bin/java",
      "-Dorg.slf4j.simpleLogger.logFile=System.out",
      "-Dorg.slf4j.simpleLogger.showThreadName=false",
      "-Dorg.slf4j.simpleLogger.showLogName=false",
      "-cp",
      classPath.mkString(File.pathSeparator),
      "org.apache.kyuubi.engine.Main"
    )
    Shell.run("", command).split('\n').toList
  }

  private def jarOf(inside: Class[_]): String =
    Paths.get(inside.getProtectionDomain.getCodeSource.getLocation.toURI).toString
}
