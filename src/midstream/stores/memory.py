"""The store that lives in one process."""

import asyncio
import heapq
import math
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
from midstream.stores.contract import (
    NO_WRITER,
    Binding,
    Creation,
    Ending,
    Page,
    Record,
    Search,
    Segment,
    State,
    Store,
    Tally,
    Write,
)
from midstream.stores.limits import Limits

# About what Python's own objects add, so that the limit also holds for many tiny events.
_SEGMENT_OVERHEAD = 160
_STREAM_OVERHEAD = 800
_KEY_BYTES = 400


def factory(limits: Limits) -> Callable[[], Store]:
    contents = _Contents(limits)
    return lambda: MemoryStore(contents)


@dataclass(slots=True)
class _Log:
    token: str
    meta: str
    topic: str
    created_at: float
    writer: "MemoryStore"
    reserved_until: float
    next: int = 0
    ending: Ending | None = None
    ended_at: float | None = None
    segments: list[Segment] = field(default_factory=list)
    dropped: int = 0  # leading entries of `segments` that are gone
    size: int = 0
    tallies: dict[str, tuple[str, float]] = field(default_factory=dict)

    @property
    def state(self) -> State:
        if self.ending is not None:
            return self.ending.state
        return State.QUEUED if self.token == NO_WRITER else State.RUNNING

    @property
    def lapsed(self) -> bool:
        if self.ending is not None:
            return False
        if self.token == NO_WRITER:
            return time.monotonic() >= self.reserved_until
        # A writer in this process needs no clock: it lives as long as its event loop.
        return not self.writer.alive

    def record(self) -> Record:
        return Record(
            self.token,
            self.meta,
            self.created_at,
            self.segments[self.dropped].seq if self.segments else 0,
            self.next,
            self.ending,
            self.ended_at,
            self.lapsed,
            self.topic,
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


class _Contents:
    """What the event loops that use one hub share. Hold `lock` to touch it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lock = Lock()
        self.connections: set[MemoryStore] = set()
        self.streams: dict[str, _Log] = {}  # oldest first
        self.keys: dict[str, tuple[str, float]] = {}  # each one's value and expiry
        self._expiries: OrderedDict[str, float] = OrderedDict()  # of ended streams, soonest first
        self._reservations: list[tuple[float, str]] = []  # a heap of when each may expire
        self._key_expiries: list[tuple[float, str]] = []  # the same; a renewed key is in it twice
        self._size = 0
        self._last_created = 0.0

    def add(self, creation: Creation, writer: "MemoryStore") -> _Log:
        self._need_room()
        # Always later than the last, whatever the clock does, so that `streams` stays in order.
        self._last_created = max(time.time(), math.nextafter(self._last_created, math.inf))
        until = time.monotonic() + creation.wait
        log = _Log(creation.token, creation.meta, creation.topic, self._last_created, writer, until)
        self.streams[creation.stream_id] = log
        self._size += _STREAM_OVERHEAD
        if creation.token == NO_WRITER:
            heapq.heappush(self._reservations, (until + self.limits.retention, creation.stream_id))
        return log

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
        if write.meta is not None:
            log.meta = write.meta
        if write.ending is not None:
            log.ending, log.ended_at = write.ending, time.time()
            self._expiries[write.stream_id] = time.monotonic() + self.limits.retention
        return True

    def bind(self, binding: Binding) -> str | None:
        name = binding.name
        value = self.value_of(name)
        if value not in (binding.expected, binding.value):
            return value
        if binding.value is None:
            self.keys.pop(name, None)
            return None
        if value is None:
            self._need_room()
        expiry = time.monotonic() + binding.seconds
        self.keys[name] = binding.value, expiry
        heapq.heappush(self._key_expiries, (expiry, name))
        self._size += _KEY_BYTES
        return binding.value

    def value_of(self, name: str) -> str | None:
        value, expiry = self.keys.get(name, (None, 0))
        return value if expiry > time.monotonic() else None

    def expire(self) -> None:
        now = time.monotonic()
        while self._expiries:
            stream_id, expiry = next(iter(self._expiries.items()))
            if expiry > now:
                break
            self.remove(stream_id)
        while self._reservations and self._reservations[0][0] <= now:
            _, stream_id = heapq.heappop(self._reservations)
            log = self.streams.get(stream_id)
            if log and log.lapsed and log.reserved_until + self.limits.retention <= now:
                self.remove(stream_id)
        while self._key_expiries and self._key_expiries[0][0] <= now:
            _, name = heapq.heappop(self._key_expiries)
            self._size -= _KEY_BYTES
            if self.value_of(name) is None:
                self.keys.pop(name, None)

    def remove(self, stream_id: str) -> None:
        self._expiries.pop(stream_id, None)
        if (log := self.streams.pop(stream_id, None)) is not None:
            kept = len(log.segments) - log.dropped
            self._size -= log.size + kept * _SEGMENT_OVERHEAD + _STREAM_OVERHEAD

    def _append(self, log: _Log, segment: Segment) -> None:
        size, limits = len(segment.data), self.limits
        full = self._size >= limits.max_memory_bytes and not self._make_room()
        log.segments.append(segment)
        log.next = segment.end
        log.size += size
        self._size += size + _SEGMENT_OVERHEAD
        # In a full store a running stream goes on, at the cost of its own oldest events.
        owed = size + _SEGMENT_OVERHEAD if full else 0
        while (owed > 0 or log.size > limits.max_stream_bytes) and (
            log.dropped < len(log.segments) - 1
        ):
            freed = log.drop_oldest()
            owed -= freed
            self._size -= freed

    def _make_room(self) -> bool:
        room = self.limits.max_memory_bytes
        while self._size >= room and self._expiries:
            self.remove(next(iter(self._expiries)))
        return self._size < room

    def _need_room(self) -> None:
        if not self._make_room():
            raise StoreFull(
                f"running streams fill the memory store's {self.limits.max_memory_bytes} "
                "bytes (max_memory_bytes)"
            )


class MemoryStore:
    """One event loop's view of the contents."""

    batch_window = 0.005

    def __init__(self, contents: _Contents) -> None:
        self._contents = contents
        self._loop = asyncio.get_running_loop()
        self._watched: set[str] = set()

    @property
    def alive(self) -> bool:
        return self in self._contents.connections and not self._loop.is_closed()

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        with self._contents.lock:
            self._contents.connections.add(self)

    async def close(self) -> None:
        with self._contents.lock:
            self._contents.connections.discard(self)

    async def sweep(self) -> None:
        with self._contents.lock:
            self._contents.expire()

    async def create(self, creation: Creation) -> Record:
        contents = self._contents
        with contents.lock:
            contents.expire()
            log = contents.streams.get(creation.stream_id)
            if log is None:
                log = contents.add(creation, self)
            elif log.state is State.QUEUED and not log.lapsed:
                log.token, log.writer = creation.token, self
                self._tell_others(creation.stream_id, everyone=False)
            return log.record()

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        contents = self._contents
        refused: dict[str, Record | None] = {}
        with contents.lock:
            for write in writes:
                if not contents.apply(write):
                    log = contents.streams.get(write.stream_id)
                    refused[write.stream_id] = log.record() if log else None
                elif len(contents.connections) > 1:
                    self._tell_others(write.stream_id, everyone=write.forced)
        return refused

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        with self._contents.lock:
            self._contents.expire()
            return [
                log.page(seq, max_bytes) if (log := self._contents.streams.get(stream_id)) else None
                for stream_id, seq in wanted
            ]

    async def delete(self, stream_id: str) -> None:
        with self._contents.lock:
            self._contents.remove(stream_id)
            self._tell_others(stream_id, everyone=True)

    async def find(self, search: Search) -> list[tuple[float, str]]:
        before = search.before[0] if search.before else math.inf
        with self._contents.lock:
            self._contents.expire()
            matching = (
                (log.created_at, stream_id)
                for stream_id, log in reversed(self._contents.streams.items())
                if log.created_at < before
                and stream_id.startswith(search.id_prefix)
                and search.topic in (None, log.topic)
                and (search.state is None or log.state is search.state)
            )
            return list(islice(matching, search.limit))

    async def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        with self._contents.lock:
            return list(map(self._contents.bind, bindings))

    async def bound(self, names: Sequence[str]) -> list[str | None]:
        with self._contents.lock:
            return list(map(self._contents.value_of, names))

    async def intact_for(self) -> float:
        return 0  # A request may have gone to another worker, which has a memory of its own.

    def watch(self, stream_id: str) -> None:
        self._watched.add(stream_id)
        self._loop.call_soon(self._on_change, stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._watched.discard(stream_id)

    async def put_tallies(self, process: str, texts: Mapping[str, str]) -> None:
        with self._contents.lock:
            for stream_id, text in texts.items():
                if log := self._contents.streams.get(stream_id):
                    log.tallies[process] = text, time.monotonic()

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        with self._contents.lock:
            now = time.monotonic()
            return [
                [Tally(text, now - at) for text, at in log.tallies.values()] if log else []
                for log in map(self._contents.streams.get, stream_ids)
            ]

    def _tell_others(self, stream_id: str, *, everyone: bool) -> None:
        for other in self._contents.connections:
            if other is not self and (everyone or stream_id in other._watched):
                with suppress(RuntimeError):  # its loop has closed
                    other._loop.call_soon_threadsafe(other._on_change, stream_id)
