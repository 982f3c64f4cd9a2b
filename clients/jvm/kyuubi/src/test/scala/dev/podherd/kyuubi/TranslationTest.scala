package dev.podherd.kyuubi

import dev.podherd.v1.TaskState._
import dev.podherd.v1.{Fault, Task, TaskState}
import org.apache.kyuubi.engine.ApplicationState._
import org.junit.jupiter.api.Assertions.{assertEquals, assertFalse}
import org.junit.jupiter.api.Test

class TranslationTest {
  private val driver = Task.newBuilder
    .setNamespace("etl")
    .setPodName("d")
    .putAttributes("spark.app_id", "spark-1")
    .putAttributes("spark.ui_port", "4040")
    .build

  private def outcome(state: TaskState, reason: String, started: Boolean = true) = {
    val task = driver.toBuilder.setState(state).setReason(reason).setStarted(started).build
    val application = Translation.application(task, None, "")
    (application.state, application.error)
  }

  @Test def onlyASuccessIsFinishedAndAnInterruptionIsFailed(): Unit = {
    assertEquals((FINISHED, None), outcome(TASK_STATE_SUCCEEDED, "Completed"))
    assertEquals((KILLED, Some("Pod d: Cancelled")), outcome(TASK_STATE_KILLED, "Cancelled"))
    assertEquals((FAILED, Some("Pod d: Preempted")), outcome(TASK_STATE_KILLED, "Preempted"))
    assertEquals((FAILED, Some("Pod d: OOMKilled")), outcome(TASK_STATE_FAILED, "OOMKilled"))
    assertEquals(
      (FAILED, Some("Pod d is deleted: PodNotFound")),
      outcome(TASK_STATE_LOST, "PodNotFound")
    )
  }

  @Test def aReleasedDriverIsNeitherFailedNorCancelled(): Unit = {
    val task = driver.toBuilder
      .setState(TASK_STATE_KILLED)
      .setReason("Released")
      .setFault(Fault.FAULT_NONE)
      .build
    assertEquals(KILLED, Translation.state(task))
    assertFalse(Translation.isCancelled(task))
  }

  @Test def anUnfinishedDriverIsNotFinal(): Unit = {
    assertEquals((PENDING, Some("Pod d: FailedMount")), outcome(TASK_STATE_STARTING, "FailedMount"))
    assertEquals((PENDING, None), outcome(TASK_STATE_TERMINATING, "", started = false))
    assertEquals((RUNNING, None), outcome(TASK_STATE_TERMINATING, ""))
    assertEquals((UNKNOWN, None), outcome(TASK_STATE_UNSPECIFIED, ""))
  }

  @Test def theUrlWaitsForEveryValueThatItsPatternNeeds(): Unit = {
    val pattern = "http://{{SPARK_DRIVER_POD_IP}}:{{SPARK_UI_PORT}}/" +
      "{{KUBERNETES_CONTEXT}}/{{KUBERNETES_NAMESPACE}}/{{SPARK_APP_ID}}"
    def url(task: Task) = Translation.application(task, Some("east"), pattern).url

    assertEquals(None, url(driver))
    assertEquals(
      Some("http://127.0.0.1:4040/east/etl/spark-1"),
      url(driver.toBuilder.addPodIps("127.0.0.1").build)
    )
  }
}
