"""A task's log: a chain of turns, each of which is an ordinary stream.

A turn's events carry the task's id and go on counting from the turn before, which its meta names.
One key names the latest turn. A new turn joins by swapping that key to itself, so of two that
overlap only one is in the log. From a follow-up's arrival until then, a second key tells replays
that a turn is coming.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from time import time, time_ns

import msgspec
from msgspec.structs import replace

from midstream.agent import _format1
from midstream.agent._calls import Call
from midstream.hub.interface import Session, Stream, end_of, key_name, numbering


@dataclass(frozen=True)
class Turn:
    """The stream that answers a call. Its event `n` has the id `<name>:<base + n>`."""

    stream: Stream
    call: Call
    name: str
    base: int

    @classmethod
    async def of(cls, stream: Stream) -> "Turn":
        record = stream.record
        if _format1.wrote(stream):
            stream.meta["ids"] = await _format1.numbering(stream)
        if record.ending and record.ending.lapsed and await is_intact(stream):
            stream.record = replace(record, ending=replace(record.ending, lapsed=False))
        call = msgspec.convert(stream.meta["call"], Call)
        return cls(stream, call, *numbering(stream.id, stream.meta))

    @property
    def is_running(self) -> bool:
        return self.stream.record.ending is None

    @property
    def next_base(self) -> int:
        """The task's seq after this turn's, which has ended."""
        ending = self.stream.record.ending
        return (
            seq_from_clock() if ending and ending.lapsed else self.base + end_of(self.stream.record)
        )


async def is_intact(stream: Stream) -> bool:
    """Whether no event can be lost, so that a dead writer's error may take the task's next seq."""
    return await stream.session.store.intact_for() > time() - stream.record.created_at


def seq_from_clock() -> int:
    """For when the earlier seqs are unknown: no task has had an event in every microsecond."""
    return time_ns() // 1000


@dataclass(frozen=True)
class TaskLog:
    """The turns under one key. Those that format 1 logged are in an `index` instead."""

    session: Session
    key: str
    index: str | None = None

    @property
    def coming_key(self) -> str:
        return key_name("coming", self.key)

    async def state(self) -> tuple[str | None, bool]:
        """What the key is bound to, and whether another turn is coming."""
        latest, coming = await self.session.keys.bound(self.key, self.coming_key)
        return latest, coming is not None

    async def newest_first(self, latest: str | None) -> AsyncIterator[Turn]:
        """The turns that are still kept, from the one that `state` gave."""
        stream_id = latest or self.index
        while stream := await find_entered(self.session, stream_id):
            if _format1.is_index(stream):
                for logged in reversed(await _format1.turns_in(stream)):
                    yield await Turn.of(logged)
                return
            yield await Turn.of(stream)
            stream_id = stream.meta.get("previous")

    async def turns(self, latest: str | None) -> list[Turn]:
        return [turn async for turn in self.newest_first(latest)][::-1]


async def find_entered(session: Session, stream_id: str | None) -> Stream | None:
    """A turn's stream. Its keys are bound a moment before its meta is committed."""
    stream = await session.find(stream_id)
    if stream is None or _format1.is_index(stream):
        return stream
    if "ids" not in stream.meta and stream.record.ending is None:
        stream = await stream.after_news(session.limits.lease)
    return stream if "ids" in stream.meta else None
