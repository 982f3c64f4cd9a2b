package dev.podherd.kyuubi

import java.util.concurrent.{Executors, TimeUnit}

import scala.collection.concurrent.TrieMap
import scala.util.Try
import scala.util.control.NonFatal

import com.google.common.cache.CacheBuilder
import com.google.common.util.concurrent.ThreadFactoryBuilder
import dev.podherd.client.{TaskWatch, Tasks, WatchListener}
import dev.podherd.v1.{Task, TaskState}
import org.apache.kyuubi.server.metadata.MetadataManager
import org.slf4j.LoggerFactory

/**
 * The work that no call of Kyuubi's asks for: it stores each driver's final state, and kills the
 * drivers of cancelled batches.
 */
private final class Steward(
    drivers: Drivers,
    metadata: MetadataManager,
    judge: Task => Task,
    retryAfterNanos: Long = TimeUnit.MINUTES.toNanos(1)
) extends AutoCloseable {
  import Steward._

  private val watches = TrieMap.empty[Place, Watch]

  /** By UID. */
  private val unfinished = TrieMap.empty[String, Driver]

  /** Kyuubi marks such a batch as cancelled only after the kill, so one look is not enough. */
  private val tagsOfFailedKills =
    CacheBuilder.newBuilder.maximumSize(MaxFailedKills).build[String, String]().asMap

  private val sweeper = Executors.newSingleThreadScheduledExecutor(
    new ThreadFactoryBuilder().setDaemon(true).setNameFormat("podherd-steward").build
  )
  sweeper.scheduleWithFixedDelay(() => sweep(), SweepSeconds, SweepSeconds, TimeUnit.SECONDS)

  /** Watches the place from now on. A watch that podherd refused is tried again after a while. */
  def follow(place: Place): Unit = synchronized {
    if (!sweeper.isShutdown && watches.get(place).forall(_.isDueForRetry(retryAfterNanos))) {
      watches(place) = new Watch(drivers.watch(place, new Listener(place)))
    }
  }

  def onFailedKill(tag: String): Unit = tagsOfFailedKills.put(tag, tag)

  override def close(): Unit = synchronized {
    sweeper.shutdownNow()
    watches.values.foreach(_.watch.close())
  }

  private def sweep(): Unit = {
    watches.keys.foreach(follow)
    checkDrivers()
  }

  private def checkDrivers(): Unit = unfinished.foreach { case (uid, driver) =>
    if (!driver.isChecked || tagsOfFailedKills.containsKey(driver.tag)) {
      try {
        if (killIfCancelled(driver)) unfinished.remove(uid)
        else unfinished.replace(uid, driver, driver.copy(isChecked = true))
      } catch {
        case NonFatal(error) => log.warn(s"Can't yet check on the driver of ${driver.tag}: $error")
      }
    }
  }

  private def killIfCancelled(driver: Driver): Boolean = {
    val isCancelled = metadata.getBatchSessionMetadata(driver.tag).exists(_.state == "CANCELED")
    if (isCancelled) {
      log.warn(s"Batch ${driver.tag} is cancelled, so its driver is being killed")
      drivers.kill(driver.place, driver.tag, "its Kyuubi batch was cancelled")
    }
    isCancelled
  }

  private final class Listener(place: Place) extends WatchListener {

    /** Each new state is a reason to look at the batch again. */
    override def onChanged(task: Task): Unit =
      if (!unfinished.get(task.getUid).exists(_.state == task.getState)) {
        val where = place.copy(namespace = task.getNamespace)
        unfinished(task.getUid) = Driver(where, task.getKey, task.getState, isChecked = false)
      }

    override def onEnded(task: Task): Unit = {
      unfinished -= task.getUid
      // LOST says only that this server missed the ending. Another may have stored it.
      def isStored = Try(
        metadata.getKubernetesApplicationInfo(task.getKey)
      ).toOption.flatten.nonEmpty
      if (task.getState != TaskState.TASK_STATE_LOST || !isStored) store(judge(task))
    }

    /** The container that Kyuubi reads can outlive the verdict. */
    override def onUpdatedAfterEnd(task: Task): Unit = {
      val judged = judge(task)
      if (judged.getState != task.getState) store(judged)
    }

    private def store(task: Task): Unit = if (Tasks.hasEnded(task)) {
      val record = Translation.record(task, place.context, System.currentTimeMillis)
      metadata.upsertKubernetesMetadata(record)
    }
  }
}

private object Steward {
  private val log = LoggerFactory.getLogger(classOf[Steward])

  private val SweepSeconds = 1L
  private val MaxFailedKills = 10000L

  private final case class Driver(place: Place, tag: String, state: TaskState, isChecked: Boolean)

  private final class Watch(val watch: TaskWatch) {
    private val done = watch.done
    private val startNanos = System.nanoTime

    def isDueForRetry(afterNanos: Long): Boolean =
      done.isDone && System.nanoTime - startNanos > afterNanos
  }
}
