"""The store that lives in one process."""

import asyncio
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from threading import Lock

from midstream.errors import StoreFull
from midstream.hub._limits import Limits
from midstream.hub._store import Ending, Note, Page, Record, Segment, Store, Write

# About what Python's own objects add, so that the limit also holds for many tiny events.
_SEGMENT_OVERHEAD = 160
_STREAM_OVERHEAD = 800


def factory(limits: Limits) -> Callable[[], Store]:
    logs = _Logs(limits)
    return lambda: MemoryStore(logs)


@dataclass(slots=True)
class _Log:
    token: str
    meta: str
    writer: "MemoryStore"
    created_at: float = field(default_factory=time.time)
    next: int = 0
    ending: Ending | None = None
    ended_at: float | None = None
    segments: list[Segment] = field(default_factory=list)
    dropped: int = 0  # leading entries of `segments` that are gone
    size: int = 0
    notes: dict[str, tuple[str, float]] = field(default_factory=dict)

    def record(self) -> Record:
        first = self.segments[self.dropped].seq if self.segments else 0
        # A writer in this process needs no clock: it lives as long as its event loop.
        lapsed = self.ending is None and not self.writer.alive
        return Record(
            self.token,
            self.meta,
            self.created_at,
            first,
            self.next,
            self.ending,
            self.ended_at,
            lapsed,
        )

    def page(self, seq: int, max_bytes: int) -> Page:
        start = stop = bisect_right(self.segments, seq, self.dropped, key=attrgetter("end"))
        while max_bytes > 0 and stop < len(self.segments):
            max_bytes -= len(self.segments[stop].data)
            stop += 1
        return Page(self.record(), self.segments[start:stop])

    def drop_oldest(self) -> int:
        size = len(self.segments[self.dropped].data)
        self.segments[self.dropped] = self.segments[-1]  # frees it without moving the whole list
        self.dropped += 1
        if self.dropped * 2 > len(self.segments):
            del self.segments[: self.dropped]
            self.dropped = 0
        self.size -= size
        return size + _SEGMENT_OVERHEAD


class _Logs:
    """What the event loops that use one hub share. Hold `lock` to touch it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lock = Lock()
        self.connections: set[MemoryStore] = set()
        self.streams: dict[str, _Log] = {}
        self.expiries: OrderedDict[str, float] = OrderedDict()  # of ended streams, soonest first
        self.size = 0

    def apply(self, write: Write) -> bool:
        log = self.streams.get(write.stream_id)
        if log is None or log.ending is not None or log.token != write.token:
            return False
        if write.forced:
            log.next = max(log.next, write.seq)
        elif log.next != write.seq:
            return False
        if write.segment is not None:
            self._append(log, write.segment)
        if write.ending is not None:
            log.ending, log.ended_at = write.ending, time.time()
            self.expiries[write.stream_id] = time.monotonic() + self.limits.retention
        return True

    def _append(self, log: _Log, segment: Segment) -> None:
        full = self.size >= self.limits.max_memory_bytes and not self.make_room()
        log.segments.append(segment)
        log.next = segment.end
        log.size += len(segment.data)
        self.size += len(segment.data) + _SEGMENT_OVERHEAD
        # In a full store a running stream goes on, at the cost of its own oldest events.
        owed = len(segment.data) + _SEGMENT_OVERHEAD if full else 0
        while (owed > 0 or log.size > self.limits.max_stream_bytes) and (
            log.dropped < len(log.segments) - 1
        ):
            freed = log.drop_oldest()
            owed -= freed
            self.size -= freed

    def make_room(self) -> bool:
        while self.size >= self.limits.max_memory_bytes and self.expiries:
            self.remove(next(iter(self.expiries)))
        return self.size < self.limits.max_memory_bytes

    def expire(self) -> None:
        now = time.monotonic()
        while self.expiries:
            stream_id, expiry = next(iter(self.expiries.items()))
            if expiry > now:
                break
            self.remove(stream_id)

    def remove(self, stream_id: str) -> None:
        self.expiries.pop(stream_id, None)
        if (log := self.streams.pop(stream_id, None)) is not None:
            kept = len(log.segments) - log.dropped
            self.size -= log.size + kept * _SEGMENT_OVERHEAD + _STREAM_OVERHEAD


class MemoryStore:
    """One event loop's view of the logs."""

    batch_window = 0.005

    def __init__(self, logs: _Logs) -> None:
        self._logs = logs
        self._loop = asyncio.get_running_loop()
        self._watched: set[str] = set()

    @property
    def alive(self) -> bool:
        return self in self._logs.connections and not self._loop.is_closed()

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        with self._logs.lock:
            self._logs.connections.add(self)

    async def close(self) -> None:
        with self._logs.lock:
            self._logs.connections.discard(self)

    async def create(self, stream_id: str, token: str, meta: str, reopen: bool) -> Record:
        logs = self._logs
        with logs.lock:
            logs.expire()
            log = logs.streams.get(stream_id)
            if log is None:
                if not logs.make_room():
                    raise StoreFull(
                        f"running streams fill the memory store's {logs.limits.max_memory_bytes} "
                        "bytes (max_memory_bytes)"
                    )
                log = logs.streams[stream_id] = _Log(token, meta, self)
                logs.size += _STREAM_OVERHEAD
            elif reopen and log.ending is not None:
                log.token, log.writer, log.ending, log.ended_at = token, self, None, None
                del logs.expiries[stream_id]
            return log.record()

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        logs = self._logs
        refused: dict[str, Record | None] = {}
        with logs.lock:
            for write in writes:
                if not logs.apply(write):
                    log = logs.streams.get(write.stream_id)
                    refused[write.stream_id] = log.record() if log else None
                elif len(logs.connections) > 1:
                    self._tell_others(write.stream_id, everyone=write.forced)
        return refused

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        with self._logs.lock:
            self._logs.expire()
            return [
                log.page(seq, max_bytes) if (log := self._logs.streams.get(stream_id)) else None
                for stream_id, seq in wanted
            ]

    async def delete(self, stream_id: str) -> None:
        with self._logs.lock:
            self._logs.remove(stream_id)
            self._tell_others(stream_id, everyone=True)

    def watch(self, stream_id: str) -> None:
        self._watched.add(stream_id)
        self._loop.call_soon(self._on_change, stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._watched.discard(stream_id)

    async def put_notes(self, author: str, texts: Mapping[str, str]) -> None:
        with self._logs.lock:
            for stream_id, text in texts.items():
                if log := self._logs.streams.get(stream_id):
                    log.notes[author] = text, time.monotonic()

    async def notes(self, stream_ids: Sequence[str]) -> list[list[Note]]:
        with self._logs.lock:
            now = time.monotonic()
            return [
                [Note(text, now - at) for text, at in log.notes.values()] if log else []
                for log in map(self._logs.streams.get, stream_ids)
            ]

    async def newest(self, limit: int) -> list[str]:
        with self._logs.lock:
            self._logs.expire()
            return list(islice(reversed(self._logs.streams), limit))

    async def sweep(self) -> None:
        with self._logs.lock:
            self._logs.expire()

    def _tell_others(self, stream_id: str, *, everyone: bool) -> None:
        for other in self._logs.connections:
            if other is not self and (everyone or stream_id in other._watched):
                with suppress(RuntimeError):  # its loop has closed
                    other._loop.call_soon_threadsafe(other._on_change, stream_id)
