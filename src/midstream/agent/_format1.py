"""Reading the A2A logs that version 0.1 stored.

It listed a task's turns in a stream of their own, the index, under one of six hashed names. Each
event has two id lines: the stream's first, and the one for clients last.
"""

import hashlib

import msgspec

from midstream.hub.interface import Session, Stream
from midstream.sse import decode, parse_event_id
from midstream.sse.fields import parse_frame

_INDEX_PREFIX = "a2a_"
_INCIDENTAL_HEADERS = (
    *(b"connection", b"keep-alive", b"user-agent", b"cache-control", b"pragma", b"sec-fetch-"),
    *(b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"x-b3-", b"x-amzn-trace-id"),
    *(b"x-request-id", b"x-correlation-id", b"x-forwarded-for", b"x-real-ip", b"via"),
)


def wrote(stream: Stream) -> bool:
    return "kind" not in stream.meta


def is_index(stream: Stream) -> bool:
    return stream.id.startswith(_INDEX_PREFIX)


def without_first_ids(frames: bytes) -> bytes:
    return b"\n\n".join([frame.partition(b"\n")[2] for frame in frames.split(b"\n\n")])


async def numbering(stream: Stream) -> tuple[str, int]:
    last = stream.record.next - 1
    async for segment in stream.segments(max(last, stream.record.first), last + 1):
        name, seq = parse_event_id((parse_frame(segment.data[:-2]).id or b"").decode())
        return name, seq - last
    return stream.id, 0


async def turns_in(index: Stream) -> list[Stream]:
    """The streams of the turns, oldest first, back to the first one that has expired."""
    entries = [each.data async for each in index.segments(index.record.first, index.record.next)]
    turns: list[Stream] = []
    for entry in decode(entries):
        stream = await index.session.find(msgspec.json.decode(entry.data)["stream_id"])
        turns = [] if stream is None else [*turns, stream]
    return turns


def sender_of(task: tuple[str, str, str], query: bytes, headers: list[tuple[bytes, bytes]]) -> str:
    told = sorted(pair for pair in headers if not pair[0].startswith(_INCIDENTAL_HEADERS))
    return _digest(task, query, told)


async def indexes(
    session: Session, task: tuple[str, str, str], place: object, context_id: str, sender: str
) -> list[Stream]:
    """Those that may be the task's. `task` is the agent's name, its mount and the task's id."""
    halves = [(place, context, half) for context in {"", context_id} for half in (0, 1)]
    ids = [_INDEX_PREFIX + _digest(task, *name) for name in [(), *halves, (place, sender)]]
    pages = await session.tracker.read([(stream_id, 0) for stream_id in ids], 0)
    return [Stream(session, id, page.record) for id, page in zip(ids, pages, strict=True) if page]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:40]
