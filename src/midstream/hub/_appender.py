"""The writing end of one stream: where events get their ids and wait to be committed."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from midstream.errors import EventTooLarge, MidstreamError, StreamEnded
from midstream.formats import Judge
from midstream.hub._endings import COMPLETED, STORE_LOST, TAIL_LOST, WRITER_LOST, ending_for
from midstream.hub._head import Head, decode_meta, encode_meta
from midstream.hub._observer import Observer
from midstream.sse import Event
from midstream.sse.compiling import Wait
from midstream.sse.encoding import write_event
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment, Write
from midstream.stores.limits import CHUNK_BYTES, Limits

logger = logging.getLogger("midstream.hub")

# A source that blocks the loop between its events would keep them from ever being committed.
_LONGEST_HOLD: Final = 0.05
_LONGEST_MODEL_NAME: Final = 200
# Compiled code looks an imported name up at each use, but not a constant.
_now: Final = monotonic
_event_type: Final = Event
_new_segment: Final = Segment
_new_write: Final = Write


def frame_of(data: object, event: object = None) -> bytes:
    """A payload or an `Event` as the lines that `Appender.add` takes."""
    if type(data) is _event_type:
        event, data = event or data.event, data.data
    return write_event(data, event, None, None, b"")


class Appender:
    """Numbers and gathers a stream's frames, and makes sense of the store's answers.

    It does no I/O. The committer calls `take` for a write, and reports back with `applied`,
    `refused` or `unanswered`. Until then `take` gives the same write again, so that after a lost
    answer the store's refusal shows whether the first try got through.
    """

    def __init__(
        self,
        head: Head,
        record: Record,
        limits: Limits,
        observer: Observer,
        enqueue: Callable[["Appender"], None],
        hurry: Callable[[], None],
    ) -> None:
        self.head = head
        self.stream_id = head.stream_id
        self.topic = record.topic
        self.meta = decode_meta(record.meta)
        self.next_seq = head.next
        self.accepting = True
        self.wrote_ending = False
        # What it learns of the stream's kind and model is stored with the next write.
        self.judge: Judge | None = None
        # Adds the frames that the judge has seen, but that still wait with the producer.
        self.add_waiting: Callable[[], object] | None = None
        # Called once when no more frames are accepted, so that the source can be stopped.
        self.on_stop: Callable[[], object] | None = None
        self.began_at = self.renewed_at = _now()
        self.token = record.token
        self._limits = limits
        self._observer = observer
        self._enqueue = enqueue
        self._hurry = hurry
        self._id_start = _id_start(head.stream_id)
        self._base = 0
        # The log is trimmed by whole segments, so they must be small beside its limit.
        self._segment_bytes = min(CHUNK_BYTES, limits.max_stream_bytes // 8, limits.max_event_bytes)
        self._frames: list[bytes] = []
        self._size = 0
        self._held_since = 0.0
        self._meta_changed = False
        self._ending: Ending | None = None
        self._unsettled: Write | None = None
        head.on_close.append(self._stop)

    @property
    def ending(self) -> Ending | MidstreamError | None:
        """Why no more frames are accepted."""
        return self.head.outcome or self._ending

    @property
    def is_flushed(self) -> bool:
        return self._ending is None and self.head.next >= self.next_seq

    def add(self, frame: bytes) -> bool:
        """Queue an event's lines, without an id or a last newline. If true, `flush` before more."""
        if not self.accepting:
            raise self.refusal()
        frame = b"%b%b%d\n\n" % (frame, self._id_start, self._base + self.next_seq)
        held = self._size
        size = held + len(frame)
        full = size > self._segment_bytes
        if full and len(frame) > self._limits.max_event_bytes:
            self.judge = None  # it has seen what the log will lack
            raise EventTooLarge(
                f"an event is larger than the limit of {self._limits.max_event_bytes} bytes"
            )
        self.next_seq += 1
        self._size = size
        self._frames.append(frame)
        if held:
            return full or _now() - self._held_since > _LONGEST_HOLD
        self._held_since = _now()
        self._enqueue(self)
        return full

    def admit(self, frame: bytes) -> bool:
        """As `add`, for a frame that the judge has not seen yet and may hold back."""
        judge = self.judge
        return (judge is None or judge.admit(frame)) and self.add(frame)

    def describe(self, *, at_once: bool = False, **members: Any) -> None:
        """Change members of the meta, with the next write or else `at_once`."""
        self.meta.update(members)
        self._meta_changed = True
        if at_once:
            self._enqueue(self)

    def number_from(self, name: str, base: int) -> None:
        """Give the events the ids `<name>:<base + seq>`. Only before the first."""
        self._id_start, self._base = _id_start(name), base
        self.describe(ids=[name, base])

    def end(self, ending: Ending) -> None:
        """End the stream after the frames queued so far, unless it is ending already."""
        if self.accepting:
            if ending == COMPLETED and self.judge and (flaw := self.judge.flaw()):
                self.describe(flaw=flaw.encode(errors="replace").decode())
            self._ending = ending
            self._enqueue(self)
            self._stop()

    def break_off(self, ending: Ending) -> None:
        """As `end`, unless the events show that the answer was over, or hold their own error."""
        if self.add_waiting is not None:
            self.add_waiting()
        fault = self.judge.fault() if self.judge and self.judge.is_answer else None
        if fault and fault.logged:
            ending = ending_for(fault)
        elif self.judge and self.judge.over and not fault:
            ending = COMPLETED
        self.end(ending)

    async def flush(self) -> None:
        """Wait until what was queued is committed, an ending included, or never will be."""
        head, target, ending = self.head, self.next_seq, self._ending
        while head.outcome is None and (ending is not None or head.next < target):
            waiter = asyncio.get_running_loop().create_future()
            head.on_progress.append(waiter)
            self._hurry()
            await Wait(waiter)

    def refusal(self) -> StreamEnded:
        """The error for a producer that writes on."""
        if isinstance(self.ending, Ending):
            reason = self.ending.message or "It was completed."
        else:
            reason = "It is no longer in the store."
        return StreamEnded(f"stream {label(self.stream_id)} has ended. {reason}")

    def take(self, epoch: float) -> Write:
        """The next write. An empty one renews the lease. `epoch` is when the clock showed 0."""
        if self._unsettled is None:
            seq, segment = self.next_seq - len(self._frames), None
            if self._frames:
                data = b"".join(self._frames)
                segment = _new_segment(seq, self.next_seq, data, epoch + self._held_since)
                self._frames, self._size = [], 0
                if not seq:
                    self._observer.first_event(self._held_since - self.began_at)
            self._unsettled = _new_write(
                self.stream_id, self.token, seq, segment, self._ending, False, self._new_meta()
            )
        return self._unsettled

    def applied(self, write: Write, started_at: float) -> None:
        """The store committed `write`."""
        self._unsettled = None
        self.renewed_at = started_at
        if write.meta is not None:
            self.head.meta = write.meta
        if (segment := write.segment) is not None:
            self.head.publish(segment)
        if write.ending is not None:
            self.wrote_ending = True
            self.head.close(write.ending, segment.end if segment else write.seq)
        elif self._frames or self._ending is not None:
            self._enqueue(self)

    def refused(self, write: Write, record: Record | None, started_at: float) -> None:
        """The store did not apply `write` this time; `record` is what it holds."""
        if record is None or record.token != write.token:
            self.head.absorb(None)
            return
        # An earlier try got through and its answer was lost.
        repeated = [write.segment] if write.segment and record.next == write.segment.end else []
        self.head.absorb(Page(record, repeated))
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
        if _now() - self.renewed_at < self._limits.lease:
            self._enqueue(self)
        else:
            self.head.close(STORE_LOST)

    def _new_meta(self) -> str | None:
        judge, meta = self.judge, self.meta
        if judge is not None and "model" not in meta and (kind := judge.format.kind):
            if kind != meta.get("kind"):
                self.describe(kind=kind)
            if judge.model:
                model = judge.model[:_LONGEST_MODEL_NAME]
                self.describe(model=model.encode(errors="replace").decode())
        if not self._meta_changed:
            return None
        self._meta_changed = False
        return encode_meta(meta)

    def _stop(self) -> None:
        self.accepting = False
        self.add_waiting = None  # or only the garbage collector could free its recorder
        on_stop, self.on_stop = self.on_stop, None
        if on_stop is not None:
            on_stop()


def _id_start(name: str) -> bytes:
    return b"\nid: %b:" % name.encode()
