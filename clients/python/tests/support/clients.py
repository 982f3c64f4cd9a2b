"""Lets one test drive either client."""

import asyncio
import inspect
import threading
from unittest.mock import patch

import podherd
from podherd._tracker import Tracker
from support.waiting import eventually


class BlockingAio:
    """The asyncio client, on a loop of its own, behind the blocking one's interface."""

    def __init__(self, *args, **options):
        self._client = podherd.aio.Client(*args, **options)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __getattr__(self, name):
        async def call(*args, **options):
            result = getattr(self._client, name)(*args, **options)
            return self._iterate(result) if inspect.isasyncgen(result) else await result

        return lambda *args, **options: self._run(call(*args, **options))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _iterate(self, generator):
        async def step():
            return await anext(generator, None)

        while (item := self._run(step())) is not None:
            yield item


def until_heartbeat(watches=1):
    """Waits until that many watches have had a heartbeat. Before one tells the interval, a watch waits much longer."""
    heard, received = set(), Tracker.received

    def spy(tracker, message):
        events = received(tracker, message)
        if message.HasField("heartbeat"):
            heard.add(id(tracker))
        return events

    with patch.object(Tracker, "received", spy):
        eventually("a heartbeat", lambda: len(heard) >= watches)


class Recorder:
    """Reads a watch in the background."""

    def __init__(self, watch):
        self.events = []
        self.error = None
        self.thread = threading.Thread(target=self._read, args=[watch], daemon=True)
        self.thread.start()

    def _read(self, watch):
        try:
            for event in watch:
                self.events.append(event)
        except Exception as error:
            self.error = error

    def of(self, kind):
        assert self.error is None
        return [event for event in self.events if isinstance(event, kind)]

    def until(self, kind, count=1):
        eventually(f"{count} of {kind.__name__}", lambda: len(self.of(kind)) >= count)
        return self.of(kind)

    def until_task(self, kind, name, is_it=lambda _: True):
        def find():
            return next((e.task for e in self.of(kind) if e.task.pod_name == name and is_it(e.task)), None)

        return eventually(f"{kind.__name__} of {name}", find)

    def until_job(self, kind, name, is_it=lambda _: True):
        def find():
            return next((e.job for e in self.of(kind) if e.job.name == name and is_it(e.job)), None)

        return eventually(f"{kind.__name__} of {name}", find)

    def job_endings(self):
        return sorted((event.job.name, event.job.reason) for event in self.of(podherd.JobEnded))

    def endings(self):
        return sorted((event.task.pod_name, event.task.reason) for event in self.of(podherd.Ended))
