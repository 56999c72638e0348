"""The newest end of a stream as one event loop knows it, shared by its writer and readers there.

A reader that has had everything waits here. When a segment is committed, `publish` writes it to
each such reader's connection if that can take it at once, and else hands it to the reader's task.
The last few segments are kept for readers that were busy. One that is further behind goes to the
store, and costs the others nothing.

A stream's meta is a JSON object. The hub knows the members below, and the layers above add theirs.

| Member | Meaning |
|---|---|
| `direct` | It was begun through a `Hub`'s own calls, not by a middleware |
| `reserved` | It waited for its writer |
| `hidden` | It stood for a request that got no stream, and is not listed |
| `kind`, `model`, `path` | Its format, and what the console shows |
| `flaw` | Why it holds no good answer, although it completed |
| `ids` | `[name, base]`: its events have the ids `<name>:<base + seq>` |
| `keys` | The keys that name it, which its writer keeps alive |
| `abandon_after` | For the writer that takes a reservation |
"""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Protocol, TypeAlias

import msgspec

from midstream.errors import MidstreamError, UnknownStream
from midstream.formats import Format, format_of
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment
from midstream.stores.limits import CHUNK_BYTES

Meta: TypeAlias = Mapping[str, Any]

_RECENT_BYTES = 2 * CHUNK_BYTES

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def decode_meta(text: str) -> dict[str, Any]:
    # In format 1, a middleware always stored an object, and the hub's own calls nothing.
    return _decode_object(text) if text else {"direct": True}


def encode_meta(meta: Meta) -> str:
    return msgspec.json.encode({name: value for name, value in meta.items() if value}).decode()


def format_in(meta: Meta) -> Format:
    try:
        return format_of(meta.get("kind", ""))
    except ValueError:  # a later release shares the store
        return format_of("")


def numbering(stream_id: str, meta: Meta) -> tuple[str, int]:
    """The name in a stream's event ids, and the number of its first event."""
    name, base = meta.get("ids") or (stream_id, 0)
    return name, base


def unknown(stream_id: str) -> UnknownStream:
    return UnknownStream(f"stream {label(stream_id)} is unknown, expired or deleted")


class Waiting(Protocol):
    seq: int
    write: Callable[[bytes], bool] | None


class Head:
    """How far a stream has come, and its newest committed segments. It only moves forward."""

    __slots__ = (
        "_recent",
        "_recent_bytes",
        "created_at",
        "cursors",
        "end_seq",
        "meta",
        "next",
        "on_close",
        "on_progress",
        "outcome",
        "published_at",
        "stream_id",
        "waiters",
    )

    def __init__(self, stream_id: str, record: Record) -> None:
        self.stream_id = stream_id
        self.created_at = record.created_at
        self.meta = record.meta
        self.next = record.next
        # The stream's ending, or the reason why it can no longer be followed from here.
        self.outcome: Ending | MidstreamError | None = record.ending
        # Where the store has the ending, if it has: only then may an error event take that seq.
        self.end_seq = record.next if record.ending else None
        self.published_at = 0.0
        self.cursors = 0
        # A reader's future gets its next frames, which move it on, or `b""` to look again.
        self.waiters: dict[Waiting, asyncio.Future[bytes]] = {}
        self.on_progress: list[asyncio.Future[None]] = []  # the writer's, woken after the readers
        self.on_close: list[Callable[[], object]] = []
        self._recent: list[Segment] = []
        self._recent_bytes = 0

    def publish(self, segment: Segment) -> None:
        """Hand a committed segment to the readers."""
        seq, end, data = segment.seq, segment.end, segment.data
        if end <= self.next:
            return
        self.published_at = monotonic()
        unserved, waiters, woken = self.cursors, self.waiters, []
        for reader, waiter in waiters.items():
            if reader.seq != seq or waiter.done():
                _wake(waiter, b"")
                woken.append(reader)
                continue
            reader.seq = end
            unserved -= 1
            if (write := reader.write) is None or not write(data):
                waiter.set_result(data)
                woken.append(reader)
        for reader in woken:
            del waiters[reader]
        recent = self._recent
        if recent and (not unserved or seq != self.next):
            self._forget_recent()
        if unserved:
            while self._recent_bytes > _RECENT_BYTES:
                self._recent_bytes -= len(recent.pop(0).data)
            recent.append(segment)
            self._recent_bytes += len(data)
        self.next = end
        if self.on_progress:
            self._wake_writer()

    def recent(self, seq: int) -> list[Segment]:
        """The segments from `seq` on, or none if those kept do not reach back so far."""
        recent = self._recent
        if not recent or seq < recent[0].seq:
            return []
        start = len(recent) - 1
        while recent[start].seq > seq:
            start -= 1
        return recent[start:]

    def absorb(self, page: Page | None) -> None:
        """Catch up with what the store said."""
        if self.outcome is not None:
            return
        if page is None or page.record.created_at != self.created_at:
            self.close(unknown(self.stream_id))
            return
        record = page.record
        if record.next >= self.next:
            self.meta = record.meta
        for segment in page.segments:
            self.publish(segment)
        if record.next > self.next:
            self.next = record.next
            self._forget_recent()
            self._wake_all()
        if record.ending is not None:
            self.close(record.ending, record.next)

    def close(self, outcome: Ending | MidstreamError, end_seq: int | None = None) -> None:
        """Stop following the stream. The first outcome stands."""
        if self.outcome is not None:
            return
        self.outcome, self.end_seq = outcome, end_seq
        self._wake_all()
        while self.on_close:
            self.on_close.pop()()

    def _forget_recent(self) -> None:
        self._recent.clear()
        self._recent_bytes = 0

    def _wake_all(self) -> None:
        for waiter in self.waiters.values():
            _wake(waiter, b"")
        self.waiters.clear()
        self._wake_writer()

    def _wake_writer(self) -> None:
        for waiter in self.on_progress:
            _wake(waiter, None)
        self.on_progress.clear()


def _wake(waiter: asyncio.Future[Any], result: object) -> None:
    if not waiter.done():
        waiter.set_result(result)
