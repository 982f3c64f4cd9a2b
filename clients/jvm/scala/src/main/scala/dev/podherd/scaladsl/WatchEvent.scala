package dev.podherd.scaladsl

import dev.podherd.client.WatchListener
import dev.podherd.v1.Task

/** What a watch reports. Each case is a method of [[dev.podherd.client.WatchListener]]. */
sealed trait WatchEvent extends Product with Serializable

object WatchEvent {
  final case class Ended(task: Task) extends WatchEvent
  final case class Changed(task: Task) extends WatchEvent
  final case class UpdatedAfterEnd(task: Task) extends WatchEvent
  final case class Removed(task: Task) extends WatchEvent
  final case class Missing(key: String) extends WatchEvent
  case object Synced extends WatchEvent
  final case class Stale(why: String) extends WatchEvent
  case object Live extends WatchEvent

  private[scaladsl] def listener(handler: PartialFunction[WatchEvent, Unit]): WatchListener =
    new WatchListener {
      private def send(event: WatchEvent): Unit = handler.applyOrElse(event, (_: WatchEvent) => ())

      override def onEnded(task: Task): Unit = send(Ended(task))
      override def onChanged(task: Task): Unit = send(Changed(task))
      override def onUpdatedAfterEnd(task: Task): Unit = send(UpdatedAfterEnd(task))
      override def onRemoved(task: Task): Unit = send(Removed(task))
      override def onMissing(key: String): Unit = send(Missing(key))
      override def onSynced(): Unit = send(Synced)
      override def onStale(why: String): Unit = send(Stale(why))
      override def onLive(): Unit = send(Live)
    }
}
