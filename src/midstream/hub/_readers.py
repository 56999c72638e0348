"""Who is reading a stream, across all the processes that share a store."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from time import time

import msgspec

from midstream.errors import StoreUnavailable
from midstream.stores.contract import Tallies
from midstream.stores.limits import Limits

_ANNOUNCE_DELAY = 0.1  # gathers the comings and goings of a busy moment into one write
_RESUMES_KEPT = 50
_STREAMS_REMEMBERED = 1000  # whose readers have left: a returning one adds to their resumes


class Resume(msgspec.Struct, frozen=True, gc=False):
    """A reader joined a stream at time `at`, after the event numbered `after`."""

    at: float
    after: int


class _OwnTally(msgspec.Struct, omit_defaults=True):
    """One process's tally on one stream, stored as JSON."""

    readers: int = 0
    resumes: list[Resume] = []
    older_resumes: int = 0  # how many more there were


class Readership(msgspec.Struct, frozen=True):
    """A stream's readers in all processes."""

    readers: int
    idle: float  # seconds since the last one was seen
    resumes: tuple[Resume, ...]
    resume_count: int = 0


_decode_tally = msgspec.json.Decoder(_OwnTally).decode


class ReaderCounter:
    """Counts this loop's readers, and tells the store soon after each change."""

    def __init__(self, store: Tallies, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._process = secrets.token_hex(8)
        self._reading: dict[str, _OwnTally] = {}
        self._left: OrderedDict[str, _OwnTally] = OrderedDict()
        self._changed: dict[str, _OwnTally] = {}
        self._due = asyncio.Event()
        self._announcing = asyncio.Lock()

    def join(self, stream_id: str, after: int | None) -> None:
        local = self._reading.get(stream_id) or self._left.pop(stream_id, None) or _OwnTally()
        local.readers += 1
        if after is not None:
            local.older_resumes += len(local.resumes) == _RESUMES_KEPT
            local.resumes = [*local.resumes[1 - _RESUMES_KEPT :], Resume(time(), after)]
        self._reading[stream_id] = self._changed[stream_id] = local
        self._due.set()

    def leave(self, stream_id: str) -> None:
        local = self._changed[stream_id] = self._reading[stream_id]
        local.readers -= 1
        if not local.readers:
            del self._reading[stream_id]
            if local.resumes:
                self._left[stream_id] = local
                if len(self._left) > _STREAMS_REMEMBERED:
                    self._left.popitem(last=False)
        self._due.set()

    def renew(self) -> None:
        """A tally older than the lease counts for no reader, since its process may be dead."""
        if self._reading:
            self._changed.update(self._reading)
            self._due.set()

    async def readerships(self, stream_ids: Sequence[str]) -> list[Readership]:
        """Each stream's readers, this loop's latest changes included."""
        await self.announce()
        readerships = []
        for tallies in await self._store.tallies(stream_ids):
            decoded = [(_decode_tally(tally.text), tally.age) for tally in tallies]
            readers = sum(local.readers for local, age in decoded if age < self._limits.lease)
            idle = 0.0 if readers else min((age for _, age in decoded), default=float("inf"))
            resumes = [resume for local, _ in decoded for resume in local.resumes]
            resumes.sort(key=lambda resume: resume.at)
            count = len(resumes) + sum(local.older_resumes for local, _ in decoded)
            readerships.append(Readership(readers, idle, tuple(resumes), count))
        return readerships

    async def announce(self) -> None:
        """Write the tallies that changed. If that fails, `renew` or their age puts it right."""
        async with self._announcing:  # or an older tally could overtake a newer one
            changed, self._changed = self._changed, {}
            texts = {key: msgspec.json.encode(local).decode() for key, local in changed.items()}
            if texts:
                with suppress(StoreUnavailable):
                    await self._store.put_tallies(self._process, texts)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            await asyncio.sleep(_ANNOUNCE_DELAY)
            self._due.clear()
            await self.announce()
