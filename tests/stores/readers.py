"""Reading streams that `hub_process` writes."""

import asyncio

from midstream.errors import MidstreamError
from tests.stores.hub_process import payload
from tests.support.waiting import eventually


class Reading:
    """Reads in the background. Awaiting it gives the error that ended the stream, or `None`."""

    def __init__(self, hub, stream_id, after=None):
        self.events = []
        self._task = asyncio.create_task(self._read(hub.events(stream_id, after)))

    async def _read(self, events):
        try:
            async for event in events:
                self._see(event)
        except MidstreamError as error:
            return error
        return None

    def _see(self, event):
        self.events.append((event.id, event.data))

    def __await__(self):
        return asyncio.wait_for(self._task, 30).__await__()

    async def gets(self, more):
        goal = len(self.events) + more
        await eventually(lambda: len(self.events) >= goal or self._task.done())
        assert len(self.events) >= goal, f"it ended with {self._task.result()!r}"


async def begin(hub, writer, stream_id, pause=0.002):
    """Has the process write a stream without end, and reads it here."""
    writer.tell("write", stream_id, pause)
    await writer.says("started", stream_id)
    reading = Reading(hub, stream_id)
    await reading.gets(1)
    return reading


async def stored(hub, stream_id):
    """An ended stream's events, which must be its source's first ones, and its error."""
    reading = Reading(hub, stream_id)
    error = await reading
    assert reading.events == [(f"{stream_id}:{n}", payload(n)) for n in range(len(reading.events))]
    assert len(reading.events) == (await hub.status(stream_id)).events
    return reading.events, error
