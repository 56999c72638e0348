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
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.stores.contract import Binding, Search, Write
from midstream.stores.redis._link import stop
from midstream.stores.redis._scripts import (
    BATCH_SIZE,
    MICRO,
    Scripts,
    in_batches,
    microseconds,
    optional,
)

_TIME_DIGITS = 16
_HEAD = 1 + _TIME_DIGITS  # a mark is "m", a time and an id
_FOREIGN = b"9" * _TIME_DIGITS  # the summary of an absent stream, as seen later than any other

# By this age, the change that a mark announced has been made or never will be.
_MARK_LIFETIME = 10 * MICRO

# About what Redis adds, so that the limit also holds for many tiny streams, commits and keys. Most
# of a stream's is the first block of its log.
_STREAM_OVERHEAD, _ENTRY_OVERHEAD, _KEY_OVERHEAD = 6000, 50, 150

# A process looks at the store's size whenever it has added this share of the limit, and a store
# that has reached the limit frees as much.
_STEP = 1 / 32

_CLOSING_TIME = 0.5


class Catalog:
    """One process's part in keeping the catalog. Times are microseconds."""

    def __init__(self, scripts: Scripts, lease: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.full = False  # the limit is reached, and no stream that is over is left to drop
        self._scripts = scripts
        self._spare_time = lease // 2  # covers what is written until the next sweep
        self._bytes = 0  # the store's size, as last heard
        self._uncounted = 0  # what this process has added since its last review
        self._changed: set[str] = set()
        self._marks: list[bytes] = []  # of changes that have been made
        self._new_keys: dict[int, tuple[int, int]] = {}  # a lifetime and a size for each group
        self._reviewing = asyncio.Lock()
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._bytes = await self._scripts.on_catalog("count_keys")
        await self._keep_up()

    async def close(self) -> None:
        await stop(self._upkeep)
        # A process may be too short-lived ever to sweep.
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_TIME):
                await self._keep_up()

    async def sweep(self) -> None:
        with suppress(InvalidStore):  # A newer format is reported to those who use the store.
            await self._review_own()
            await self._review_doubts(_MARK_LIFETIME)
            self._bytes = await self._scripts.on_catalog("count_keys")
            await self._make_room()

    async def is_still_full(self) -> bool:
        if self.full:
            await self._keep_up()
        return self.full

    async def creating(
        self, stream_id: str, lifetime: int, change: Awaitable[list[Any]]
    ) -> list[Any]:
        """Await `change`, which may add or take a stream that then lasts for `lifetime`."""
        marks, replies = await asyncio.gather(self._mark([stream_id], lifetime), change)
        self._note([stream_id], marks, _STREAM_OVERHEAD)
        return replies

    async def writing(
        self, writes: Sequence[Write], retention: int, change: Awaitable[list[Any]]
    ) -> list[Any]:
        """Await `change`, which makes these writes."""

        async def mark() -> list[bytes]:
            with suppress(InvalidStore):  # Running streams go on beside those of a newer format.
                return await self._mark(ending, retention)
            return []

        if ending := [write.stream_id for write in writes if write.ending is not None]:
            marks, replies = await asyncio.gather(mark(), change)
        else:
            marks, replies = [], await change
        size = sum([len(each.segment.data) + _ENTRY_OVERHEAD for each in writes if each.segment])
        self._note([write.stream_id for write in writes], marks, size)
        return replies

    async def forget(self, stream_id: str) -> None:
        """Take note that a stream was deleted."""
        self._changed.add(stream_id)
        await self._keep_up()

    def count_keys(self, bindings: Iterable[Binding]) -> None:
        """Take note of keys that were bound. Those of about one lifetime are counted together."""
        for binding in bindings:
            lifetime = microseconds(binding.seconds)
            size = len(binding.name) + len(binding.value or "") + _KEY_OVERHEAD
            longest, total = self._new_keys.get(lifetime.bit_length(), (0, 0))
            self._new_keys[lifetime.bit_length()] = max(longest, lifetime), total + size
            self._note((), (), size)

    async def find(self, search: Search) -> list[tuple[float, str]]:
        await self._review_own()
        await self._review_doubts(0)
        # A place is a time of creation and an id, as text that sorts like the two.
        cursor: bytes | None = b"\xff"
        if search.before is not None:
            created_at, stream_id = search.before
            micros = round(max(0, min(created_at * MICRO, 10**16 - 1)))
            cursor = b"%016d%b" % (micros, stream_id.encode())
        state = search.state.value if search.state else ""
        filters = (search.id_prefix, state, optional(search.topic))
        places: list[bytes] = []
        while cursor and (wanted := search.limit - len(places)) > 0:
            found, following = await self._scripts.on_catalog("search", wanted, cursor, *filters)
            places += sorted((place for place in found if place < cursor), reverse=True)[:wanted]
            cursor = following
        return [(int(each[:_TIME_DIGITS]) / MICRO, each[_TIME_DIGITS:].decode()) for each in places]

    async def pool_continuity(self, fingerprint: str, seconds: float) -> float:
        """The longest that any process has known the servers by this fingerprint."""
        age: int = await self._scripts.on_catalog("continuity", fingerprint, microseconds(seconds))
        return age / MICRO

    async def _mark(self, stream_ids: Sequence[str], lifetime: int) -> list[bytes]:
        marks: list[bytes] = []
        with suppress(StoreUnavailable):  # Without its mark, this process still reviews a stream.
            for batch in in_batches(stream_ids):
                head, self._bytes = await self._scripts.on_catalog(
                    "mark", lifetime + self._spare_time, *batch
                )
                marks += [head + stream_id.encode() for stream_id in batch]
        return marks

    def _note(self, stream_ids: Iterable[str], marks: Sequence[bytes], size: int) -> None:
        """Remember changes for the next review, and have that early if there is reason to."""
        self._changed.update(stream_ids)
        self._marks += marks
        self._uncounted += size
        urgent = (
            len(self._marks) >= BATCH_SIZE
            or self._uncounted > self.max_bytes * _STEP
            or (marks and self._bytes >= self.max_bytes)
        )
        if urgent and (self._upkeep is None or self._upkeep.done()):
            self._upkeep = asyncio.create_task(self._keep_up(), context=Context())

    async def _keep_up(self) -> None:
        with suppress(StoreUnavailable, InvalidStore):  # Those who use the store hear of it.
            await self._review_own()
            await self._make_room()

    async def _make_room(self) -> None:
        """If the store has reached its limit, drop the streams that were over first."""
        while self._bytes >= self.max_bytes:
            goal = int(self.max_bytes * (1 - _STEP))
            self._bytes, surplus = await self._scripts.on_catalog("surplus", goal)
            self.full = self._bytes >= self.max_bytes and not surplus
            if self.full or self._bytes < self.max_bytes:
                return
            streams = [(stream_id.decode(), (created,)) for stream_id, created in surplus]
            replies = await self._scripts.on_streams(
                "delete", (self._scripts.keys.endings,), streams
            )
            await self._review([stream_id for stream_id, _ in streams])
            if any(isinstance(reply, StoreUnavailable) for reply in replies):
                return
        self.full = False

    async def _review_own(self) -> None:
        async with self._reviewing:
            changed, marks, keys = self._changed, self._marks, self._new_keys
            self._changed, self._marks, self._new_keys, self._uncounted = set(), [], {}, 0
            try:
                changed = await self._review(changed, marks)
            finally:
                self._changed |= changed
            if keys:
                groups = (number for group in keys.values() for number in group)
                self._bytes = await self._scripts.on_catalog("count_keys", *groups)

    async def _review_doubts(self, age: int) -> None:
        """Review the streams that are due, and those with a mark of at least this age."""
        cursor, start = b"m", 0
        while True:
            start, marks, due = await self._scripts.on_catalog("doubts", cursor, age, start)
            spent = [mark for mark in marks if int(mark[1:_HEAD]) < start - _MARK_LIFETIME]
            stream_ids = {*(mark[_HEAD:] for mark in marks), *due}
            failed = await self._review([each.decode() for each in stream_ids], spent)
            if len(marks) < BATCH_SIZE and (len(due) < BATCH_SIZE or failed):
                return
            cursor = marks[-1] if marks else cursor

    async def _review(self, stream_ids: Collection[str], marks: Sequence[bytes] = ()) -> set[str]:
        """File these streams anew and remove their `marks`. Return those that were not reached."""
        heads: dict[str, bytes] = defaultdict(bytes)
        for mark in marks:
            heads[mark[_HEAD:].decode()] += mark[:_HEAD]
        failed = set()
        for batch in in_batches(list(stream_ids)):
            summaries = await self._scripts.on_streams(
                "summarize", (_STREAM_OVERHEAD, _ENTRY_OVERHEAD), [(each, ()) for each in batch]
            )
            filed: list[str | bytes] = []
            for stream_id, summary in zip(batch, summaries, strict=True):
                if isinstance(summary, StoreUnavailable):
                    failed.add(stream_id)
                else:
                    is_foreign = isinstance(summary, InvalidStore)
                    filed += stream_id, _FOREIGN if is_foreign else summary, heads[stream_id]
            if filed:
                self._bytes = await self._scripts.on_catalog("file", self._spare_time, *filed)
            else:  # Nothing answers, and each further batch would wait as long.
                return set(stream_ids)
        return failed
