package dev.podherd.scaladsl

import dev.podherd.client.JobListener
import dev.podherd.v1.Job

/** What a watch on Jobs reports. Each case is a method of [[dev.podherd.client.JobListener]]. */
sealed trait JobEvent extends Product with Serializable

object JobEvent {
  final case class Ended(job: Job) extends JobEvent
  final case class Changed(job: Job) extends JobEvent
  final case class UpdatedAfterEnd(job: Job) extends JobEvent
  final case class Removed(job: Job) extends JobEvent
  case object Synced extends JobEvent
  final case class Stale(why: String) extends JobEvent
  case object Live extends JobEvent

  private[scaladsl] def listener(handler: PartialFunction[JobEvent, Unit]): JobListener =
    new JobListener {
      private def send(event: JobEvent): Unit = handler.applyOrElse(event, (_: JobEvent) => ())

      override def onEnded(job: Job): Unit = send(Ended(job))
      override def onChanged(job: Job): Unit = send(Changed(job))
      override def onUpdatedAfterEnd(job: Job): Unit = send(UpdatedAfterEnd(job))
      override def onRemoved(job: Job): Unit = send(Removed(job))
      override def onSynced(): Unit = send(Synced)
      override def onStale(why: String): Unit = send(Stale(why))
      override def onLive(): Unit = send(Live)
    }
}
