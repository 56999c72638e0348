"""Makes the store under a hub fail on command."""

import asyncio

from midstream import StoreUnavailable
from tests.support.waiting import eventually

_CALLS = "create", "write", "read", "delete", "find", "bind", "bound", "put_tallies", "tallies"


class Faults:
    """Attach this to a hub before its first use."""

    def __init__(self, hub):
        self.down = False
        self.lose_answers = 0  # so many writes are applied and then reported as failed
        self.answers_lost = 0
        self.writes_pass = asyncio.Event()
        self.writes_pass.set()
        self._refusals = 0
        new_store = hub._new_store
        hub._new_store = lambda: self._wrap(new_store())

    async def refused(self, count):
        """Wait until so many more calls have failed."""
        target = self._refusals + count
        await eventually(lambda: self._refusals >= target)

    def lose_tail(self, stream_id, keep):
        """Set a memory store back to a stream's first `keep` segments."""
        log = self._store._contents.streams[stream_id]
        del log.segments[keep:]
        log.next = log.segments[-1].end

    def _wrap(self, store):
        self._store = store
        for name in _CALLS:
            setattr(store, name, self._faulty(getattr(store, name), name in ("create", "write")))
        return store

    def _faulty(self, method, writes):
        async def call(*args):
            if writes:
                await self.writes_pass.wait()
            if self.down:
                self._refusals += 1
                raise StoreUnavailable("the store is down")
            result = await method(*args)
            if writes and self.lose_answers:
                self.lose_answers -= 1
                self.answers_lost += 1
                raise StoreUnavailable("the answer was lost")
            return result

        return call
