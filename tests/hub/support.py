"""Short ways to write and read streams in the hub's tests."""

import asyncio

from midstream import MidstreamError

# For a test that waits out a lease, which until then must survive a pause of a busy machine.
LEASE = 3


async def items(*values):
    for value in values:
        yield value


async def write(hub, values, stream_id=None, *, singly=False):
    async with hub.writer(stream_id) as writer:
        for value in values:
            await writer.send(value)
            if singly:
                await writer.flush()
    return writer.stream_id


async def collect(events):
    """The data of the events, and the error that ended them, if any."""
    seen = []
    try:
        async for event in events:
            seen.append(event.data)
    except MidstreamError as error:
        return seen, error
    return seen, None


async def body_of(reply):
    return b"".join([chunk async for chunk in reply.body])


class Endless:
    """A source that yields `values`, then waits for ever, and tells when it is closed."""

    def __init__(self, *values):
        self.values = values
        self.waiting = asyncio.Event()
        self.closed = asyncio.Event()

    async def __aiter__(self):
        try:
            for value in self.values:
                yield value
            self.waiting.set()
            await asyncio.Event().wait()
        finally:
            self.closed.set()


def numbers(count):
    return [str(n) for n in range(count)]


class Unused:
    """A source that must not be read, and tells when it is closed."""

    closed = False

    def __aiter__(self):
        raise AssertionError("the source was read")

    async def aclose(self):
        self.closed = True
