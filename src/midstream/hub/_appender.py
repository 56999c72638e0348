"""The writing end of one stream: where events get their ids and wait to be committed."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic, time

from midstream.errors import EventTooLarge, StreamEnded
from midstream.hub._endings import STORE_LOST, TAIL_LOST, WRITER_LOST
from midstream.hub._feed import Feed
from midstream.hub._observer import Observer
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment, Write
from midstream.stores.limits import CHUNK_BYTES, Limits

logger = logging.getLogger("midstream.hub")

# A source that blocks the loop between its events would keep them from ever being committed.
_LONGEST_HOLD = 0.05


class Appender:
    """Numbers and gathers a stream's frames, and makes sense of the store's answers.

    It does no I/O: the committer takes its writes and reports back.
    """

    def __init__(
        self,
        feed: Feed,
        limits: Limits,
        observer: Observer,
        enqueue: Callable[["Appender"], None],
        hurry: Callable[[], None],
    ) -> None:
        self.feed = feed
        self.next_seq = feed.head
        self.accepting = True
        # Called once when no more frames are accepted, so that the source can be stopped.
        self.on_stop: Callable[[], object] | None = None
        self.renewed_at = monotonic()
        self._began_at: float | None = self.renewed_at
        self._limits = limits
        self._observer = observer
        self._enqueue = enqueue
        self._hurry = hurry
        self._template = b"id: %b:%%d\n%%b" % feed.stream_id.encode().replace(b"%", b"%%")
        # The log is trimmed by whole segments, so they must be small beside its limit.
        self._segment_bytes = min(CHUNK_BYTES, limits.max_stream_bytes // 8, limits.max_event_bytes)
        self._frames: list[bytes] = []
        self._size = 0
        self._held_since = 0.0
        self._ending: Ending | None = None
        self._unsettled: Write | None = None
        feed.on_close.append(self._stop)

    def add(self, frame: bytes) -> bool:
        """Queue an encoded event that has no id. If this is true, `flush` before adding more."""
        if not self.accepting:
            raise self.refusal()
        frame = self._template % (self.next_seq, frame)
        held = self._size
        size = held + len(frame)
        full = size > self._segment_bytes
        if full and len(frame) > self._limits.max_event_bytes:
            raise EventTooLarge(
                f"an event is larger than the limit of {self._limits.max_event_bytes} bytes"
            )
        self.next_seq += 1
        self._size = size
        self._frames.append(frame)
        if held:
            return full or monotonic() - self._held_since > _LONGEST_HOLD
        self._held_since = monotonic()
        self._enqueue(self)
        return full

    def end(self, ending: Ending) -> None:
        """End the stream after the frames queued so far, unless it is ending already."""
        if self.accepting:
            self._ending = ending
            self._enqueue(self)
            self._stop()

    async def flush(self) -> None:
        """Wait until what was queued is committed, an ending included, or never will be."""
        feed, target, ending = self.feed, self.next_seq, self._ending
        while feed.outcome is None and (ending is not None or feed.head < target):
            waiter = asyncio.get_running_loop().create_future()
            feed.on_progress.append(waiter)
            self._hurry()
            await waiter

    def refusal(self) -> StreamEnded:
        """The error for a producer that writes on."""
        outcome = self.feed.outcome or self._ending
        if isinstance(outcome, Ending):
            reason = outcome.message or "It was completed."
        else:
            reason = "It is no longer in the store."
        return StreamEnded(f"stream {label(self.feed.stream_id)} has ended. {reason}")

    def take(self) -> Write:
        """The next write: the same again until it is settled, and empty just to renew the lease."""
        if self._unsettled is None:
            seq = self.next_seq - len(self._frames)
            segment = None
            if self._frames:
                at = time() - (monotonic() - self._held_since)
                segment = Segment(seq, self.next_seq, b"".join(self._frames), at)
                self._frames.clear()
                self._size = 0
                if self._began_at is not None:
                    self._observer.first_event(self._held_since - self._began_at)
                    self._began_at = None
            self._unsettled = Write(
                self.feed.stream_id, self.feed.token, seq, segment, self._ending
            )
        return self._unsettled

    def applied(self, write: Write, started_at: float) -> None:
        """The store committed `write`."""
        self._unsettled = None
        self.renewed_at = started_at
        if write.segment is not None:
            self.feed.publish(write.segment)
        if write.ending is not None:
            self.feed.close(write.ending, write.segment.end if write.segment else write.seq)
        elif self._frames or self._ending is not None:
            self._enqueue(self)

    def refused(self, write: Write, record: Record | None, started_at: float) -> None:
        """The store did not apply `write` this time; `record` is what it holds."""
        if record is None or record.token != write.token:
            self.feed.absorb(None)
            return
        # An earlier try got through and its answer was lost.
        repeated = [write.segment] if write.segment and record.next == write.segment.end else []
        self.feed.absorb(Page(record, repeated))
        if record.ending is not None:
            return
        if repeated and not record.lapsed:
            self.applied(write, started_at)
            return
        ending = TAIL_LOST if record.next < write.seq else WRITER_LOST
        logger.error("Stream %s failed. %s", label(write.stream_id), ending.message)
        # Readers may have seen every seq that was committed, so the ending goes after them all.
        seq = max(record.next, write.seq)
        self._unsettled = Write(write.stream_id, write.token, seq, None, ending, forced=True)
        self._ending = ending
        self._enqueue(self)
        self._stop()

    def unanswered(self) -> None:
        """The store gave no answer. Try again for as long as the lease may hold."""
        if monotonic() - self.renewed_at < self._limits.lease:
            self._enqueue(self)
        else:
            self.feed.close(STORE_LOST)

    def _stop(self) -> None:
        self.accepting = False
        on_stop, self.on_stop = self.on_stop, None
        if on_stop is not None:
            on_stop()
