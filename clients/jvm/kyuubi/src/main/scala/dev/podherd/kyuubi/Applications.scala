package dev.podherd.kyuubi

import scala.util.{Failure, Success, Try}

import dev.podherd.client.{PodherdClient, Tasks}
import dev.podherd.v1.Task
import org.apache.kyuubi.config.KyuubiConf
import org.apache.kyuubi.engine.{ApplicationInfo, ApplicationState, KubernetesInfo}
import org.apache.kyuubi.server.metadata.MetadataManager
import org.slf4j.LoggerFactory

/** Gets and kills Kyuubi's applications by tag. */
private final class Applications(
    settings: Settings,
    client: PodherdClient,
    metadata: Option[MetadataManager]
) extends AutoCloseable {
  import Translation.noApplication

  private val log = LoggerFactory.getLogger(getClass)
  private val drivers = new Drivers(client)
  private val steward = metadata.map(new Steward(drivers, _, settings.judge))

  def serves(info: KubernetesInfo): Boolean = settings.serves(info)

  def get(info: KubernetesInfo, tag: String, submitTime: Option[Long]): ApplicationInfo =
    placesOf(info) match {
      case Left(refusal) => noApplication(ApplicationState.NOT_FOUND, Some(refusal))
      case Right(places) =>
        // Before the call: a slow answer must not use up the driver's time to appear.
        val mayYetAppear =
          submitTime.exists(System.currentTimeMillis - _ <= settings.submitTimeoutMillis)
        val sources = places.map(place => () => current(place, tag)) :+ (() => stored(tag))
        val answers = sources.toStream.map(source => Try(source()))
        answers.collectFirst { case Success(Some(application)) => application }.getOrElse {
          answers.collectFirst { case Failure(error) => unsure(tag, error) }.getOrElse {
            val state = if (mayYetAppear) ApplicationState.UNKNOWN else ApplicationState.NOT_FOUND
            noApplication(state, None)
          }
        }
    }

  def kill(info: KubernetesInfo, tag: String, user: Option[String]): (Boolean, String) =
    placesOf(info) match {
      case Left(refusal) => (false, refusal)
      case Right(places) =>
        val reason = "killed by Kyuubi" + user.fold("")(" for " + _)
        val outcomes = places.map(place => Try(drivers.kill(place, tag, reason)))
        val (killed, ended) = outcomes.flatMap(_.getOrElse(Nil)).partition(isBeingKilled)
        if (killed.nonEmpty) {
          (true, s"podherd is deleting the driver pod ${killed.map(_.getPodName).mkString(", ")}")
        } else {
          steward.foreach(_.onFailedKill(tag))
          val why = ended.headOption
            .map(task => s"it is in ${Translation.state(task)} state")
            .orElse(outcomes.collectFirst { case Failure(error) => error.getMessage })
          (
            false,
            s"podherd did not kill application $tag: ${why.getOrElse("it has no driver pod")}"
          )
        }
    }

  override def close(): Unit = {
    steward.foreach(_.close())
    client.close()
  }

  private def placesOf(info: KubernetesInfo): Either[String, List[Place]] = {
    val places = settings.places(info)
    for (steward <- steward; place <- places.getOrElse(Nil)) steward.follow(place)
    places
  }

  private def current(place: Place, tag: String): Option[ApplicationInfo] =
    drivers.find(place, tag).map { task =>
      Translation.application(settings.judge(task), place.context, settings.urlPattern)
    }

  private def stored(tag: String): Option[ApplicationInfo] =
    metadata.flatMap(_.getKubernetesApplicationInfo(tag))

  /** NOT_FOUND would fail a batch that may well be running. */
  private def unsure(tag: String, error: Throwable): ApplicationInfo = {
    val message = s"Can't tell the state of application $tag: ${error.getMessage}"
    log.warn(message)
    noApplication(ApplicationState.UNKNOWN, Some(message))
  }

  /** podherd answers once the deletion has begun, even where its cache doesn't show that yet. */
  private def isBeingKilled(task: Task): Boolean =
    !Tasks.hasEnded(task) || Translation.isCancelled(task)
}

private[kyuubi] object Applications {

  /** None where podherd is not configured at all. */
  def start(conf: KyuubiConf, metadata: Option[MetadataManager]): Option[Applications] = {
    val settings = new Settings(conf)
    settings.client.map { client =>
      linkKyuubisClasses()
      val applications = new Applications(settings, client.build, metadata)
      settings.stateContainer.foreach(_.annotateDrivers(conf))
      applications
    }
  }

  /** A Kyuubi that changed them is to fail now, and not at each batch. */
  private def linkKyuubisClasses(): Unit = {
    Translation.application(Task.getDefaultInstance, None, "")
    Translation.record(Task.getDefaultInstance, None, 0)
  }
}
