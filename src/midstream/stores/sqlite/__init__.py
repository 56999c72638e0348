"""The store in a SQLite file, which the processes of one machine can share.

An event loop has two connections to the file, each on a thread of its own, so that the loop never
waits for the disk and no read waits for a write. One thread commits all the changes that are
waiting in one transaction. The other reads, and between reads polls for others' commits.
"""

import asyncio
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec import json

from midstream.errors import InvalidStore
from midstream.stores.contract import Binding, Creation, Page, Record, Search, Store, Tally, Write
from midstream.stores.limits import Limits
from midstream.stores.sqlite import _file
from midstream.stores.sqlite._segments import SegmentCache
from midstream.stores.sqlite._space import Space
from midstream.stores.sqlite._transaction import Change, GroupCommit, Snapshot, Transaction
from midstream.stores.sqlite._worker import ConnectionThread

__all__ = ["factory"]

T = TypeVar("T")
Item = TypeVar("Item")

# A commit rewrites a page for every few streams, whether each has one new event or several. So
# with very many, fewer commits save much.
_WINDOW = 0.01
_CROWDED_WINDOW = 0.015
_CROWD = 64

_SWEEP_SECONDS = 3.0
_SWEEP_PAUSE = 0.003  # between two steps, for other processes to take the lock

# Seconds between two looks for other connections' commits.
_POLL_LIVELY = 0.005  # a watched stream was written in the last `_LIVELY_FOR` seconds
_POLL_WATCHING = 0.025
_POLL_IDLE = 0.25  # only a cancellation or a deletion can matter
_LIVELY_FOR = 1.0


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    host, _, name = url.partition("://")[2].partition("/")
    if host or not name or "\0" in name:
        raise InvalidStore(
            "a SQLite store's URL is sqlite:///relative.db or sqlite:////absolute.db"
        )
    if "?" in name:
        raise InvalidStore("a SQLite store's URL takes no options after '?'")
    if name == ":memory:":
        raise InvalidStore("a SQLite store is a file; use memory:// for a store in memory")
    path = os.path.abspath(os.path.expanduser(name))
    return lambda: SqliteStore(os.path.realpath(path), limits)


class SqliteStore:
    batch_window = _WINDOW

    def __init__(self, path: str, limits: Limits) -> None:
        author = secrets.randbits(63)  # tells this store's commits from others'
        self._space = Space(path, limits.max_store_bytes)
        self._commits = GroupCommit(path, limits, self._space, author)
        self._segments = SegmentCache()
        self._poller = _ChangePoller(author)
        self._writing = ConnectionThread(path, self._commits.connect, self._space.checkpoint_if_due)
        self._reading = ConnectionThread(path, lambda: _file.open_for_reading(path), self._poll)

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        await self._writing.start("midstream-sqlite-writer")
        await self._reading.start("midstream-sqlite-reader")

    async def close(self) -> None:
        try:
            await self._reading.stop()
        finally:
            await self._writing.stop()  # the file's last connection folds the log into it

    async def create(self, creation: Creation) -> Record:
        [record] = await self._change(Transaction.create, [creation])
        return record

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        self.batch_window = _WINDOW if len(writes) < _CROWD else _CROWDED_WINDOW
        return dict(filter(None, await self._change(Transaction.write, writes)))

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        return await self._query(lambda snapshot: snapshot.read(self._segments, wanted, max_bytes))

    async def delete(self, stream_id: str) -> None:
        await self._change(Transaction.delete, [stream_id])

    async def find(self, search: Search) -> list[tuple[float, str]]:
        return await self._query(lambda snapshot: snapshot.find(search))

    async def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        return await self._change(Transaction.bind, bindings)

    async def bound(self, names: Sequence[str]) -> list[str | None]:
        return list(map((await self._query(lambda snapshot: snapshot.bound(names))).get, names))

    async def intact_for(self) -> float:
        return await self._query(Snapshot.intact_for)

    def watch(self, stream_id: str) -> None:
        self._poller.watched.add(stream_id)
        if len(self._poller.watched) == 1:
            self._reading.wake()
        asyncio.get_running_loop().call_soon(self._on_change, stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._poller.watched.discard(stream_id)

    async def put_tallies(self, process: str, texts: Mapping[str, str]) -> None:
        await self._change(Transaction.put_tallies, [(process, *item) for item in texts.items()])

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        return await self._query(lambda snapshot: snapshot.tallies(stream_ids))

    async def sweep(self) -> None:
        deadline = time.monotonic() + _SWEEP_SECONDS
        while time.monotonic() < deadline:
            if not await self._writing.run(self._space.shrink_file):
                # Asking takes no lock, so an idle store is never written.
                if not await self._query(Snapshot.needs_sweeping):
                    break
                if await self._change(Transaction.sweep, [None]) == [False]:
                    break
            await asyncio.sleep(_SWEEP_PAUSE)
        await self._writing.run(self._space.shrink_log)

    async def _query(self, query: Callable[[Snapshot], T]) -> T:
        return await self._reading.call(_run_queries, query)

    async def _change(self, change: Change[Item, T], items: Sequence[Item]) -> list[T]:
        return await self._writing.call(self._commits.serve, (change, items))

    def _poll(self, db: sqlite3.Connection) -> float:
        if changed := self._poller.poll_if_due(db):
            self._reading.on_loop(self._report, changed)
        return self._poller.seconds_to_wait()

    def _report(self, stream_ids: set[str]) -> None:
        for stream_id in stream_ids:
            self._on_change(stream_id)


def _run_queries(db: sqlite3.Connection, queries: list[Callable[[Snapshot], T]]) -> list[T]:
    with _file.transaction(db):
        snapshot = Snapshot(db)
        return [query(snapshot) for query in queries]


class _ChangePoller:
    """Finds the streams that other connections have changed, and looks less often when idle."""

    def __init__(self, author: int) -> None:
        self.watched: set[str] = set()  # the loop changes it; the thread only looks ids up
        self._author = author
        self._seen = 0
        self._polled_at = 0.0
        self._lively_until = 0.0

    def seconds_to_wait(self) -> float:
        now = time.monotonic()
        interval = _POLL_LIVELY if now < self._lively_until else _POLL_WATCHING
        return max(0.0, self._polled_at + (interval if self.watched else _POLL_IDLE) - now)

    def poll_if_due(self, db: sqlite3.Connection) -> set[str]:
        if self.seconds_to_wait():
            return set()
        self._polled_at = time.monotonic()
        sql = """
            SELECT coalesce(max(number), :seen),
                group_concat(written) FILTER (WHERE author != :me AND :watching),
                group_concat(stopped) FILTER (WHERE author != :me)
            FROM changes WHERE number > :seen
        """
        parameters = {"me": self._author, "seen": self._seen, "watching": bool(self.watched)}
        [(self._seen, written, stopped)] = db.execute(sql, parameters)
        changed = self.watched.intersection(_ids(written))
        if changed:
            self._lively_until = self._polled_at + _LIVELY_FOR
        return changed.union(_ids(stopped))


def _ids(lists: str | None) -> list[str]:
    return [stream_id for ids in json.decode(f"[{lists or ''}]") for stream_id in ids]
