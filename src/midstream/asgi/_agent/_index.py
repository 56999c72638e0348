"""A task's index: the list of its streamed turns, each of which is a stream of its own.

The index is a hub stream too, with an entry for each turn. A turn's writer holds it open, which
keeps it from expiring and keeps a second turn from taking the same seqs.
"""

import asyncio
import hashlib
from dataclasses import dataclass
from time import monotonic, time_ns

import msgspec

from midstream.asgi._agent._asking import Agent, Refusal
from midstream.asgi._agent._calls import Call, Endpoint
from midstream.asgi._agent._envelope import Envelope, dump
from midstream.asgi._types import Scope
from midstream.errors import StoreUnavailable, StreamExists, UnknownStream
from midstream.hub._appender import Appender
from midstream.hub._cursor import end_of
from midstream.hub._endings import COMPLETED
from midstream.hub._limits import CHUNK_BYTES
from midstream.hub._session import Session
from midstream.hub._store import Record
from midstream.sse import decode, encode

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
    endpoint: Endpoint

    @classmethod
    async def of(
        cls, session: Session, agent: Agent, scope: Scope, call: Call, task_id: str, context: object
    ) -> "Index":
        """The index of the task that `call`'s endpoint knows by this id and context id.

        The path of an agent's one binding says nothing of the other's, so the usual index is named
        without it. It belongs to the endpoint that made it. If a task of another path or tenant
        has the same ids, it gets an index that is named with its endpoint.
        """
        endpoint = call.endpoint
        task = [await agent.name(scope), scope.get("root_path", ""), task_id, context or ""]
        usual, apart = _stream_id(task), _stream_id([*task, *endpoint.place])
        kept_apart, page = await session.log.read([(apart, 0), (usual, 0)], 0)
        if kept_apart is not None:
            return cls(session, apart, endpoint)
        if page is None:
            return cls(session, usual, endpoint)
        maker = msgspec.json.decode(page.record.meta, type=Endpoint)
        shared = maker.place == endpoint.place or (
            maker.may_be_other_binding_of(endpoint)
            # In case it is another agent's after all, the caller must be let in there too.
            and not isinstance(await agent.get_task(scope, maker, call.envelope, task_id), Refusal)
        )
        return cls(session, usual if shared else apart, endpoint)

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

    async def claim(self, patience: float = 0) -> "Claim | None":
        """Become the writer of the next turn, unless another is still at it after `patience`."""
        deadline = monotonic() + patience
        meta = msgspec.json.encode(self.endpoint).decode()
        while True:
            try:
                appender, record = await self.session.begin(self.stream_id, meta, reopen=True)
            except StreamExists:
                if monotonic() >= deadline:
                    return None
                await asyncio.sleep(POLL)
            else:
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


def _stream_id(names: list[object]) -> str:
    # Not of the generated form, so no request can name it.
    return "a2a_" + hashlib.sha256(dump(names)).hexdigest()[:40]
