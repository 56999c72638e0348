"""The catalog, which lists the streams and adds up their sizes. No reader depends on it.

In a cluster a stream and the catalog lie on different nodes, so no script can change both. Instead
the catalog holds a summary of each stream, and a *review* reads the stream and files its summary
anew. A review is always harmless, and three things bring one about:

- A process reviews the streams that it has changed, at its next sweep at the latest.
- A change of state is sent together with a *mark* for the catalog, which costs no round trip. A
  search first reviews all marked streams, so it is never behind. The process removes its marks when
  it reviews; if it dies first, any other's sweep does.
- Each summary falls *due* when its stream's lease or retention should have run out.

The ids in the index of earlier versions count as due, which moves them into the catalog.
"""

import asyncio
from collections.abc import Awaitable, Collection, Sequence
from contextlib import suppress
from typing import TypeVar

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.stores.contract import Search, Write
from midstream.stores.redis._scripts import DELETE, SUMMARIZE, Scripts

_Result = TypeVar("_Result")

_MICRO = 1_000_000
_AT_ONCE = 500  # as in catalog.lua
_TIME_DIGITS = 16
_GONE = b"9" * _TIME_DIGITS  # the summary of an absent stream, as seen later than any other

# After this many microseconds, the change that a mark announced has been made or never will be.
_MARK_LIFETIME = 10 * _MICRO

# A process looks at the store's size whenever it has added this share of the limit.
_UNCOUNTED_SHARE = 1 / 32
_STREAM_OVERHEAD, _ENTRY_OVERHEAD = 1500, 50  # as in summarize.lua

_CLOSING_TIME = 0.5


class Catalog:
    """One process's part in keeping the catalog. Times are microseconds."""

    def __init__(self, scripts: Scripts, lease: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._scripts = scripts
        self._spare_time = lease // 2  # covers what is written until the next sweep
        self._bytes = 0  # of all streams, as last heard
        self._uncounted = 0  # bytes added since then
        self._changed: set[str] = set()
        self._marks: list[bytes] = []  # of changes that have been made
        self._reviewing = asyncio.Lock()
        self._early_review: asyncio.Task[None] | None = None

    @property
    def full(self) -> bool:
        return self._bytes >= self.max_bytes

    async def open(self) -> None:
        self._bytes = await self._scripts.catalog("bytes")

    async def close(self) -> None:
        if self._early_review is not None:
            self._early_review.cancel()
            await asyncio.wait([self._early_review])
        # A process may be too short-lived ever to sweep.
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_TIME):
                await self.make_room()

    async def marking(
        self, stream_ids: Sequence[str], lifetime: int, change: Awaitable[_Result]
    ) -> _Result:
        """Make a change to the state of these streams, which then last for `lifetime`."""
        if not stream_ids:
            return await change
        marks, result = await asyncio.gather(self._mark(stream_ids, lifetime), change)
        self._changed.update(stream_ids)
        self._marks += marks
        if len(self._marks) >= _AT_ONCE and (not self._early_review or self._early_review.done()):
            self._early_review = asyncio.create_task(self.make_room())
        await self._grow(len(stream_ids) * _STREAM_OVERHEAD)
        return result

    async def count(self, writes: Sequence[Write]) -> None:
        """Take note of writes that were sent."""
        self._changed.update([write.stream_id for write in writes])
        await self._grow(
            sum([len(each.segment.data) + _ENTRY_OVERHEAD for each in writes if each.segment])
        )

    async def forget(self, stream_id: str) -> None:
        """Take note that a stream was deleted."""
        self._changed.add(stream_id)
        await self.make_room()

    async def make_room(self) -> None:
        """Bring the size up to date, and drop the streams that ended first until the rest fit."""
        with suppress(StoreUnavailable, InvalidStore):  # Those who use the store hear of it.
            await self._review_own()
            while self.full:
                surplus = await self._scripts.catalog("surplus", self.max_bytes)
                streams = [(stream_id.decode(), (created,)) for stream_id, created in surplus]
                await self._scripts.attempt(DELETE, (self._scripts.endings,), streams)
                failed = await self._review([stream_id for stream_id, _ in streams])
                if failed or not streams:
                    break

    async def sweep(self) -> None:
        with suppress(InvalidStore):
            await self._review_own()
            await self._review_doubts(_MARK_LIFETIME)
            await self.open()
            await self.make_room()

    async def find(self, search: Search) -> list[tuple[float, str]]:
        with suppress(StoreUnavailable):  # A Redis that takes no writes can still be searched.
            await self._review_own()
            await self._review_doubts(0)
        before = b"\xff"
        if search.before is not None:
            created_at, stream_id = search.before
            before = b"%016d%b" % (round(created_at * _MICRO), stream_id.encode())
        topic = "" if search.topic is None else "=" + search.topic
        filters = (search.id_prefix, search.state.value if search.state else "", topic)
        places: list[bytes] = []
        cursor: bytes | None = before
        while cursor and len(places) < search.limit:
            wanted = search.limit - len(places)
            found, next_cursor = await self._scripts.catalog("search", wanted, cursor, *filters)
            places += sorted((place for place in found if place < cursor), reverse=True)
            cursor = next_cursor
        return [
            (int(place[:_TIME_DIGITS]) / _MICRO, place[_TIME_DIGITS:].decode())
            for place in places[: search.limit]
        ]

    async def pool_continuity(self, fingerprint: str, seconds: float) -> float:
        """The longest that any process has known the servers by this fingerprint."""
        age: int = await self._scripts.catalog("continuity", fingerprint, int(seconds * _MICRO))
        return age / _MICRO

    async def _mark(self, stream_ids: Sequence[str], lifetime: int) -> list[bytes]:
        marks: list[bytes] = []
        # Without its mark, a stream is still reviewed by this process.
        with suppress(StoreUnavailable):
            for start in range(0, len(stream_ids), _AT_ONCE):
                some = stream_ids[start : start + _AT_ONCE]
                head, self._bytes = await self._scripts.catalog(
                    "mark", lifetime + self._spare_time, *some
                )
                marks += [head + stream_id.encode() for stream_id in some]
        return marks

    async def _grow(self, size: int) -> None:
        self._uncounted += size
        if self._uncounted > self.max_bytes * _UNCOUNTED_SHARE:
            await self.make_room()

    async def _review_own(self) -> None:
        async with self._reviewing:
            changed, marks = self._changed, self._marks
            self._changed, self._marks, self._uncounted = set(), [], 0
            try:
                changed = await self._review(changed, marks)
            finally:
                self._changed |= changed

    async def _review_doubts(self, age: int) -> None:
        """Review the streams that are due, and those with a mark of at least this age."""
        cursor = b"m"
        while True:
            now, marks, due = await self._scripts.catalog("doubts", cursor, age)
            spent = [each for each in marks if int(each[1:][:_TIME_DIGITS]) < now - _MARK_LIFETIME]
            stream_ids = {*map(_marked_id, marks), *map(bytes.decode, due)}
            failed = await self._review(stream_ids, spent)
            if len(marks) < _AT_ONCE and (len(due) < _AT_ONCE or failed):
                return
            cursor = marks[-1] if marks else cursor

    async def _review(self, stream_ids: Collection[str], marks: Sequence[bytes] = ()) -> set[str]:
        """File these streams anew and remove their `marks`. Return those that were not reached."""
        marks_of: dict[str, list[bytes]] = {stream_id: [] for stream_id in stream_ids}
        for mark in marks:
            marks_of[_marked_id(mark)].append(mark)
        streams = [(stream_id, ()) for stream_id in stream_ids]
        failed = set()
        for start in range(0, len(streams), _AT_ONCE):
            some = streams[start : start + _AT_ONCE]
            pairs: list[str | bytes] = []
            spent: list[bytes] = []
            summaries = await self._scripts.attempt(SUMMARIZE, (), some)
            for (stream_id, _), summary in zip(some, summaries, strict=True):
                if isinstance(summary, StoreUnavailable):
                    failed.add(stream_id)
                else:
                    pairs += stream_id, _GONE if isinstance(summary, InvalidStore) else summary
                    spent += marks_of[stream_id]
            if pairs:
                self._bytes = await self._scripts.catalog(
                    "file", self._spare_time, len(pairs) // 2, *pairs, *spent
                )
        return failed


def _marked_id(mark: bytes) -> str:
    return mark[1 + _TIME_DIGITS :].decode()
