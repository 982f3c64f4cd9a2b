"""Both watches on Jobs through faults of a real podherd."""

import signal

import podherd
from podherd import Health, JobAmended, JobEnded, JobRemoved, JobUpdated, Synced, v1
from support.clients import Recorder, until_heartbeat
from support.waiting import eventually

MINE = {"owner": "me"}


def test_every_ending_arrives_once_when_podherd_is_killed_and_restarted(client, server, space, jobs):
    watch = Recorder(client.watch_jobs(namespaces=[space.name], label_selector="owner=me"))
    for name in ["before", "gone-before", "during", "vanishes", "replaced", "leaves", "ends-and-leaves", "after"]:
        jobs.create(name, labels=MINE)
    jobs.finish("before")
    jobs.finish("gone-before", 1)
    watch.until_job(JobEnded, "gone-before")
    jobs.delete("gone-before")
    watch.until_job(JobAmended, "gone-before", lambda job: job.job_deleted)
    watch.until_job(JobEnded, "before")

    server.kill()
    jobs.finish("during", 3)
    jobs.delete("vanishes")
    jobs.delete("replaced")
    jobs.create("replaced", labels=MINE)
    jobs.finish("replaced")
    jobs.finish("ends-and-leaves")
    for name in ("leaves", "ends-and-leaves"):
        jobs.label(name, {"owner": "another"})
    eventually("the outage to show", lambda: any(not health.live for health in watch.of(Health)))
    synced = len(watch.of(Synced))
    server.start()
    watch.until(Synced, synced + 1)
    jobs.delete("before")
    jobs.finish("after")
    watch.until_job(JobEnded, "after")

    assert watch.job_endings() == [
        ("after", "Completed"),
        ("before", "Completed"),
        ("during", "Error"),
        ("ends-and-leaves", "Completed"),
        ("gone-before", "Error"),
        ("replaced", "Completed"),
        ("replaced", "JobNotFound"),
        ("vanishes", "JobNotFound"),
    ]
    assert [event.job.name for event in watch.of(JobRemoved)] == ["leaves"]
    eventually("the watch to be live", lambda: watch.of(Health)[-1].live)


def test_a_silent_server_is_noticed_and_the_watch_resumes_from_its_token(client, server, space, jobs):
    jobs.create("untouched")
    jobs.create("ends")
    jobs.start_try("untouched")
    watch = Recorder(client.watch_jobs(namespaces=[space.name]))
    watch.until_job(JobUpdated, "untouched", lambda job: job.state == v1.TASK_STATE_RUNNING and job.pods.active)
    watch.until(Synced)
    until_heartbeat()
    seen = len(watch.events)

    server.process.send_signal(signal.SIGSTOP)
    eventually("the silence to show", lambda: any("heartbeats stopped" in e.problem for e in watch.of(Health)))
    jobs.finish("ends")
    server.process.send_signal(signal.SIGCONT)
    watch.until(Synced, 2)
    watch.until(JobEnded)

    assert watch.job_endings() == [("ends", "Completed")]
    assert "untouched" not in [event.job.name for event in watch.events[seen:] if isinstance(event, JobUpdated)]


def test_a_new_watch_accounts_for_unfinished_jobs_and_ends_with_its_client(client, space, jobs):
    jobs.create("other")
    gone = podherd.Job(uid="gone", namespace=space.name, name="gone")
    watch = Recorder(client.watch_jobs(namespaces=[space.name], names=["gone"], unfinished=[gone]))
    watch.until(Synced)
    assert (watch.job_endings(), watch.of(JobUpdated)) == ([("gone", "JobNotFound")], [])
    client.close()
    eventually("the watch to end", lambda: not watch.thread.is_alive())
    assert watch.error is None
