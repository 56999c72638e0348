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
from typing import Any, Final, TypeAlias

import msgspec

from midstream.errors import MidstreamError, UnknownStream
from midstream.formats import Format, format_of
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment
from midstream.stores.limits import CHUNK_BYTES

Meta: TypeAlias = Mapping[str, Any]

_RECENT_BYTES: Final[int] = 2 * CHUNK_BYTES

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


class Place:
    """One reader's place at a head, until it `leave`s.

    While the reader waits, a commit offers its frames to `write` first, if that is set.
    """

    __slots__ = ("_head", "_loop", "seq", "waiter", "write")

    def __init__(self, head: "Head", seq: int) -> None:
        self.seq = seq
        self.write: Callable[[bytes], bool] | None = None
        self.waiter: asyncio.Future[bytes] | None = None
        self._head = head
        self._loop = asyncio.get_running_loop()
        head.places[self] = None

    def wait(self) -> asyncio.Future[bytes] | None:
        """A future for the next frames, which move the place on, or for `b""` to look again.

        There is none if the head has more already, or has its outcome.
        """
        if self.seq < self._head.next or self._head.outcome is not None:
            return None
        self.waiter = self._loop.create_future()
        return self.waiter

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None:
            _wake(waiter, b"")

    def leave(self) -> None:
        self.wake()
        del self._head.places[self]


class Head:
    """How far a stream has come, and its newest committed segments. It only moves forward."""

    __slots__ = (
        "_recent",
        "_recent_bytes",
        "created_at",
        "end_seq",
        "meta",
        "next",
        "on_close",
        "on_progress",
        "outcome",
        "places",
        "stream_id",
        "written_at",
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
        self.places: dict[Place, None] = {}
        self.written_at = 0.0  # when a commit last used a place's `write`
        self.on_progress: list[asyncio.Future[None]] = []  # the writer's, woken after the readers
        self.on_close: list[Callable[[], object]] = []
        self._recent: list[Segment] = []
        self._recent_bytes = 0

    def publish(self, segment: Segment) -> None:
        """Hand a committed segment to the readers."""
        seq, end, data = segment.seq, segment.end, segment.data
        if end <= self.next:
            return
        is_needed = has_written = False
        for place in self.places:
            waiter = place.waiter
            if waiter is None or place.seq != seq or waiter.done():
                place.wake()
                is_needed = True
                continue
            place.seq = end
            if (write := place.write) is not None and write(data):
                has_written = True
            else:
                place.waiter = None
                waiter.set_result(data)
        if has_written:
            self.written_at = monotonic()
        if self._recent_bytes and (not is_needed or seq != self.next):
            self._forget_recent()
        if is_needed:
            recent = self._recent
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
        for place in self.places:
            place.wake()
        self._wake_writer()

    def _wake_writer(self) -> None:
        for waiter in self.on_progress:
            _wake(waiter, None)
        self.on_progress.clear()


def _wake(waiter: asyncio.Future[Any], result: object) -> None:
    if not waiter.done():
        waiter.set_result(result)
