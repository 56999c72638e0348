"""What one event loop knows of a stream, shared by its writer and readers there."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from midstream.errors import MidstreamError, UnknownStream
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment
from midstream.stores.limits import CHUNK_BYTES

# A reader that is further behind than this goes to the store, and costs the others nothing.
_RECENT_BYTES = 2 * CHUNK_BYTES


def unknown(stream_id: str) -> UnknownStream:
    return UnknownStream(f"stream {label(stream_id)} is unknown, expired or deleted")


class Position(Protocol):
    seq: int


class Feed:
    """The head of a stream's log, and its newest committed segments. It only moves forward."""

    __slots__ = (
        "_recent",
        "_recent_bytes",
        "created_at",
        "cursors",
        "end_seq",
        "head",
        "on_close",
        "on_progress",
        "outcome",
        "stream_id",
        "token",
        "waiters",
    )

    def __init__(self, stream_id: str, record: Record) -> None:
        self.stream_id = stream_id
        self.token = record.token
        self.created_at = record.created_at
        self.head = record.next
        # The stream's ending, or the reason why it can no longer be followed from here.
        self.outcome: Ending | MidstreamError | None = record.ending
        # Where the store has the ending, if it has: only then may an error event take that seq.
        self.end_seq = record.next if record.ending else None
        self.cursors = 0
        # A reader's future gets its next frames, which move it on, or `b""` to look again.
        self.waiters: dict[Position, asyncio.Future[bytes]] = {}
        self.on_progress: list[asyncio.Future[None]] = []  # the writer's, woken after the readers
        self.on_close: list[Callable[[], object]] = []
        self._recent: list[Segment] = []
        self._recent_bytes = 0

    def publish(self, segment: Segment) -> None:
        """Hand a committed segment to the readers."""
        seq, end = segment.seq, segment.end
        if end <= self.head:
            return
        unserved = self.cursors
        for reader, waiter in self.waiters.items():
            if waiter.done():
                continue
            if reader.seq == seq:
                reader.seq = end
                waiter.set_result(segment.data)
                unserved -= 1
            else:
                waiter.set_result(b"")
        self.waiters.clear()
        recent = self._recent
        if recent and (not unserved or seq != self.head):
            self._forget_recent()
        if unserved:
            while self._recent_bytes > _RECENT_BYTES:
                self._recent_bytes -= len(recent.pop(0).data)
            recent.append(segment)
            self._recent_bytes += len(segment.data)
        self.head = end
        if self.on_progress:
            self._wake_writers()

    def recent(self, seq: int) -> list[Segment]:
        """The segments from `seq` to the head, or none if they do not reach back so far."""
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
        if page is None or page.record.token != self.token:
            self.close(unknown(self.stream_id))
            return
        record = page.record
        for segment in page.segments:
            self.publish(segment)
        if record.next > self.head:
            self.head = record.next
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
            if not waiter.done():
                waiter.set_result(b"")
        self.waiters.clear()
        self._wake_writers()

    def _wake_writers(self) -> None:
        for waiter in self.on_progress:
            if not waiter.done():
                waiter.set_result(None)
        self.on_progress.clear()
