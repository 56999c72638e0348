"""What the Redis tests share: numbered streams, and readers that check the numbers."""

import asyncio
import itertools

from tests.stores import readers
from tests.support.waiting import eventually

# With this lease, nothing lapses and only a hint can move a remote reader within a test's time.
PATIENT = {"lease": 600}


async def count_to(stop):
    for number in range(stop):
        yield str(number)


async def count_until(done):
    for number in itertools.count():
        yield str(number)
        if done.is_set():
            return
        await asyncio.sleep(0.01)


async def send_each(writer, numbers):
    """Commits each number alone."""
    for number in numbers:
        await writer.send(str(number))
        await writer.flush()


class Reading(readers.Reading):
    """Reads a stream of counted events in the background. `seen` is how many came, in order."""

    def __init__(self, hub, stream_id, after=None):
        self.stream_id = stream_id
        self.seen = 0 if after is None else after + 1
        super().__init__(hub, stream_id, after)

    def _see(self, event):
        assert (event.id, event.data) == (f"{self.stream_id}:{self.seen}", str(self.seen))
        self.seen += 1

    async def reaches(self, count):
        await eventually(lambda: self.seen >= count or self._task.done())
        assert self.seen >= count, repr(self._task.result())

    async def error(self):
        """What ended the reading, or `None` if the stream completed."""
        return await self


async def go_on(readings):
    """Waits until each has read some more."""
    for reading, seen in [(reading, reading.seen) for reading in readings]:
        await reading.reaches(seen + 5)


async def complete(hub, readings):
    for reading in readings:
        assert await reading.error() is None
        assert reading.seen == (await hub.status(reading.stream_id)).events


async def round_trip(hub, other=None):
    """Writes a new stream and reads all of it."""
    reading = Reading(other or hub, await hub.start(count_to(3)))
    assert (await reading.error(), reading.seen) == (None, 3)
    return reading.stream_id


async def is_intact_for(store, seconds):
    return await store.intact_for() >= seconds
