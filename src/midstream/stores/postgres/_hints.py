"""News of other processes' commits.

Each commit lists its streams in the table `changes`, which every process polls. NOTIFY only says
when a poll is worth it. A process that hears notifications polls when one comes, and otherwise
seldom. If a poll finds a commit that none announced, it polls often until it hears one again.
Behind a pooler it does not listen at all: LISTEN would stay on a connection that others then get.

The notification follows the commit, on this connection. Inside the commit it would hold a lock
of the whole server while the disk syncs, and so make all processes commit one at a time.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

import asyncpg
import msgspec

from midstream.errors import StoreUnavailable
from midstream.stores.postgres._database import Database
from midstream.stores.postgres._line import Line

# Seconds between polls.
_NOTIFIED = 0.25
_BUSY = 0.005  # without notifications, when a watched stream changed in the last second
_WATCHING = 0.025
_IDLE = 0.1
_AT_LEAST = 0.002

_NOTHING_SEEN = "1:1:"  # a snapshot from before every commit
_FOR_WATCHERS, _FOR_ALL = "watchers", "all"  # a notification's payload

_decode_ids = msgspec.msgpack.Decoder(list[bytes]).decode


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def notice(ids: Iterable[bytes]) -> bytes | None:
    """What a commit puts into `changes` for these streams."""
    listed = list(ids)
    return msgspec.msgpack.encode(listed) if listed else None


class ChangePoller:
    def __init__(self, database: Database) -> None:
        self.author = secrets.randbits(63)  # marks this connection's own changes
        self._channel = database.channel
        self._line = Line(database, self._listen)
        self._watched: set[bytes] = set()
        self._unreported: set[bytes] = set()  # watched streams that await their first call
        self._seen: str | None = None
        self._owed: str | None = None  # the payload of a notification that is yet to be sent
        self._pid = 0  # of the backend, whose own notifications come back
        self._hears = False
        self._asked = False  # the next poll has another reason than the passing of time
        self._active_at = float("-inf")
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        await self._poll()
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        try:
            if self._task is not None:
                self._task.cancel()
                await asyncio.wait([self._task])
                with suppress(StoreUnavailable, TimeoutError):
                    async with asyncio.timeout(_NOTIFIED):
                        await self._notify()
        finally:
            await self._line.close()

    def watch(self, stream_id: str) -> None:
        self._watched.add(encoded(stream_id))
        self._unreported.add(encoded(stream_id))
        self._ask()

    def unwatch(self, stream_id: str) -> None:
        self._watched.discard(encoded(stream_id))

    def announce(self, *, to_all: bool) -> None:
        """Have the other processes poll, after a commit."""
        self._owed = _FOR_ALL if to_all else self._owed or _FOR_WATCHERS
        self._wake.set()

    def _ask(self) -> None:
        self._asked = True
        self._wake.set()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        polled_at = monotonic()
        while True:
            timer = loop.call_later(polled_at + self._interval() - monotonic(), self._wake.set)
            await self._wake.wait()
            timer.cancel()
            self._wake.clear()
            try:
                await self._notify()
                if self._asked or monotonic() + _AT_LEAST >= polled_at + self._interval():
                    await asyncio.sleep(polled_at + _AT_LEAST - monotonic())
                    polled_at = monotonic()
                    await self._poll()
            except StoreUnavailable:  # The store's calls fail too, and their callers report it.
                self._start_over()
                await asyncio.sleep(_IDLE)

    def _interval(self) -> float:
        if self._hears:
            return _NOTIFIED
        if not self._watched:
            return _IDLE
        return _BUSY if monotonic() - self._active_at < 1 else _WATCHING

    async def _notify(self) -> None:
        payload, self._owed = self._owed, None
        if payload is not None:
            await self._line.call("notify", self._channel, payload)

    async def _poll(self) -> None:
        asked, self._asked = self._asked, False
        unreported, self._unreported = self._unreported, set()
        (self._seen, *_), *changes = await self._line.call(
            "read_changes", self._seen, self.author, bool(self._watched)
        )
        if changes and not (asked or self._asked):
            self._hears = False
        changed = unreported & self._watched
        for _, for_watchers, for_all in changes:
            if for_watchers:
                changed |= self._watched.intersection(_decode_ids(for_watchers))
            if for_all:
                changed.update(_decode_ids(for_all))
        for stream_id in changed:
            self._active_at = monotonic()
            self._on_change(decoded(stream_id))

    def _start_over(self) -> None:
        """The server may be another now, with other transaction ids and without `changes`."""
        self._seen = _NOTHING_SEEN
        self._unreported |= self._watched
        self._ask()

    async def _listen(self, connection: asyncpg.Connection) -> None:
        if self._task is not None:
            self._start_over()
        # A pooler makes up the process id that it gives its clients.
        self._pid = await connection.fetchval("SELECT pg_backend_pid()")
        self._hears = self._pid == connection.get_server_pid()
        if self._hears:
            await connection.add_listener(self._channel, self._on_notification)

    def _on_notification(self, _: object, pid: int, channel: str, payload: object) -> None:
        if pid != self._pid:
            self._hears = True
            if self._watched or payload == _FOR_ALL:
                self._ask()
