"""A task's index: the list of its streamed turns, each of which is a stream of its own.

The index is a hub stream too, with an entry for each turn. A turn's writer holds it open, which
keeps it from expiring and keeps a second turn from taking the same seqs.
"""

import asyncio
from dataclasses import dataclass
from time import monotonic, time_ns

import msgspec

from midstream.asgi._agent._calls import Call
from midstream.asgi._agent._envelope import Envelope
from midstream.errors import StoreUnavailable, StreamExists, UnknownStream
from midstream.hub._appender import Appender
from midstream.hub._cursor import end_of
from midstream.hub._endings import COMPLETED
from midstream.hub._session import Session
from midstream.sse import decode, encode
from midstream.stores.contract import Record
from midstream.stores.limits import CHUNK_BYTES

POLL = 0.02


class Turn(msgspec.Struct, frozen=True):
    """An entry of the index. Event `n` of the turn's stream has the task's seq `base + n`.

    Stores keep this, and the calls in their streams' `meta`, so a new field needs a default.
    """

    stream_id: str
    base: int
    envelope: Envelope
    message_id: str


async def record_if_any(session: Session, stream_id: str) -> Record | None:
    try:
        return await session.record(stream_id)
    except UnknownStream:
        return None


@dataclass(frozen=True)
class Index:
    """The index of one task. It may not exist yet, or any more."""

    session: Session
    stream_id: str
    meta: str  # what it is given if it does not exist

    async def read(self) -> tuple[list[Turn], bool]:
        """The turns, and whether one is being streamed or is about to be."""
        turns: list[Turn] = []
        seq = 0
        while True:
            (page,) = await self.session.log.read([(self.stream_id, seq)], CHUNK_BYTES)
            if page is None:
                return [], False
            for event in decode(segment.data for segment in page.segments):
                turns.append(msgspec.json.decode(event.data, type=Turn))
            if not page.segments or (seq := page.segments[-1].end) >= page.record.next:
                return turns, page.record.ending is None

    async def create(self) -> "Claim | None":
        """Become the writer of the first turn, unless the index exists."""
        return await self._begin(reopen=False)

    async def claim(self, patience: float) -> "Claim | None":
        """Become the writer of the next turn, unless another is still at it after `patience`."""
        deadline = monotonic() + patience
        while (claim := await self._begin(reopen=True)) is None and monotonic() < deadline:
            await asyncio.sleep(POLL)
        return claim

    async def _begin(self, *, reopen: bool) -> "Claim | None":
        try:
            appender, record = await self.session.begin(self.stream_id, self.meta, reopen=reopen)
        except StreamExists:
            return None
        return Claim(self, appender, is_empty=record.next == 0)


@dataclass(frozen=True)
class Claim:
    """The right to add one turn to an index."""

    index: Index
    appender: Appender
    is_empty: bool

    async def add_turn(self, stream_id: str, call: Call, *, opens_task: bool) -> int:
        """Write the turn's entry, and return its base."""
        base = 0 if opens_task and self.is_empty else await self._next_seq()
        appender = self.appender
        if appender.accepting:
            appender.add(encode(Turn(stream_id, base, call.envelope, call.message_id)))
            # If a first entry were lost, the next turn would start from the clock, so it need not
            # be waited for: it is committed with the turn's first event or before.
            if not self.is_empty:
                await appender.flush()
        if not appender.accepting:
            raise StoreUnavailable("the task's index could not be written")
        return base

    def release(self) -> None:
        self.appender.end(COMPLETED)

    async def _next_seq(self) -> int:
        turns, _ = await self.index.read()
        record = await record_if_any(self.index.session, turns[-1].stream_id) if turns else None
        if record is not None and record.ending is not None:
            return turns[-1].base + end_of(record)
        # The earlier seqs are unknown, but no task has had an event in every microsecond since.
        return time_ns() // 1000
