package dev.podherd.kyuubi

import com.google.protobuf.Timestamp
import dev.podherd.v1.ContainerRole._
import dev.podherd.v1.ContainerState._
import dev.podherd.v1.TaskState._
import dev.podherd.v1.{Container, Task, TaskState}
import org.junit.jupiter.api.Assertions.assertEquals
import org.junit.jupiter.api.Test

/** Drivers whose main container is Spark's, while Kyuubi reads `upload`. */
class StateContainerTest {
  private val DriverExit = 100L

  private def running = Container.newBuilder
    .setName("upload")
    .setRole(CONTAINER_ROLE_SIDECAR)
    .setState(CONTAINER_STATE_RUNNING)

  private def exited(code: Int, second: Long) = running
    .setState(CONTAINER_STATE_TERMINATED)
    .setExitCode(code)
    .setFinishTime(Timestamp.newBuilder.setSeconds(second))

  private def task(state: TaskState, upload: Container.Builder) = Task.newBuilder
    .setState(state)
    .setReason("AsJudged")
    .addContainers(exited(0, DriverExit).setName("driver").setRole(CONTAINER_ROLE_MAIN))
    .addContainers(upload)

  private def success(upload: Container.Builder) = task(TASK_STATE_SUCCEEDED, upload)

  private def check(state: TaskState, reason: String, task: Task.Builder): Unit = {
    val judged = StateContainer("upload").judge(task.build)
    assertEquals((state, reason), (judged.getState, judged.getReason))
  }

  @Test def aSuccessNeedsAnExitThatCameBeforeTheDrivers(): Unit = {
    check(TASK_STATE_SUCCEEDED, "AsJudged", success(exited(0, DriverExit - 1)))
    check(TASK_STATE_FAILED, "ExitUnconfirmed", success(exited(0, DriverExit)))
    check(TASK_STATE_FAILED, "ExitUnconfirmed", success(exited(0, DriverExit + 1)))
    check(TASK_STATE_FAILED, "ExitUnconfirmed", success(exited(0, 1).clearFinishTime))
  }

  @Test def theContainerIsWaitedForWhileThePodLives(): Unit = {
    check(TASK_STATE_RUNNING, "", success(running))
    check(TASK_STATE_RUNNING, "", success(running.setRole(CONTAINER_ROLE_HELPER)))
    check(TASK_STATE_FAILED, "Deleted", success(running).setPodDeleted(true))
    check(TASK_STATE_FAILED, "Unknown", success(running).setPodPhase("Failed"))
  }

  @Test def itsFailureWaitsForNothing(): Unit = {
    check(TASK_STATE_FAILED, "Error", task(TASK_STATE_RUNNING, exited(3, 1)))
    check(TASK_STATE_FAILED, "Error", success(exited(3, 1)))
    check(TASK_STATE_FAILED, "OOMKilled", success(exited(0, 1).setReason("OOMKilled")))
  }

  @Test def anInterruptionOrAFailureKeepsItsCause(): Unit =
    for {
      state <- List(TASK_STATE_TERMINATING, TASK_STATE_KILLED, TASK_STATE_FAILED, TASK_STATE_LOST)
      code <- List(0, 143)
    } check(state, "AsJudged", task(state, exited(code, 1)))

  @Test def aMainAnInitOrAMissingContainerLeavesTheVerdict(): Unit = {
    check(TASK_STATE_SUCCEEDED, "AsJudged", success(exited(0, 200).setRole(CONTAINER_ROLE_MAIN)))
    check(TASK_STATE_SUCCEEDED, "AsJudged", success(running.setRole(CONTAINER_ROLE_NATIVE_SIDECAR)))
    check(TASK_STATE_SUCCEEDED, "AsJudged", success(running.setName("istio-proxy")))
  }
}
