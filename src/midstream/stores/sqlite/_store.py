"""The store's calls, each handed to the thread that serves it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence

from midstream.stores.contract import Creation, Page, Record, Search, Tally, Write
from midstream.stores.limits import Limits
from midstream.stores.sqlite import _sweep, _wal
from midstream.stores.sqlite._connections import Reader, Writer
from midstream.stores.sqlite._segments import Segments

_SWEEP_SECONDS = 3.0
_SWEEP_PAUSE = 0.003  # between two steps, for other processes to take the lock


class SqliteStore:
    batch_window = 0.01

    def __init__(self, path: str, limits: Limits) -> None:
        author = secrets.randbits(63)  # tells this store's commits from others'
        self._writer = Writer(path, limits, author)
        self._reader = Reader(path, author, self._report)
        self._segments = Segments()  # used on the reader's thread

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        await self._writer.start()
        await self._reader.start()

    async def close(self) -> None:
        try:
            await self._reader.stop()
        finally:
            await self._writer.stop()  # the file's last connection folds the log into it

    async def create(self, creation: Creation) -> Record:
        stream_id, token, meta, reopen = creation.stream_id, creation.token, creation.meta, False
        return await self._writer.call(lambda tx: tx.create(stream_id, token, meta, reopen))

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        return await self._writer.call(lambda tx: tx.write(writes))

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        return await self._reader.call(
            lambda snapshot: snapshot.read(self._segments, wanted, max_bytes)
        )

    async def delete(self, stream_id: str) -> None:
        await self._writer.call(lambda tx: tx.delete(stream_id))

    def watch(self, stream_id: str) -> None:
        if not self._reader.watched:
            self._reader.wake()
        self._reader.watched.add(stream_id)
        asyncio.get_running_loop().call_soon(self._on_change, stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._reader.watched.discard(stream_id)

    async def put_tallies(self, author: str, texts: Mapping[str, str]) -> None:
        await self._writer.call(lambda tx: tx.put_notes(author, texts))

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        return await self._reader.call(lambda snapshot: snapshot.notes(stream_ids))

    async def find(self, search: Search) -> list[tuple[float, str]]:
        ids = await self._reader.call(lambda snapshot: snapshot.newest(search.limit))
        return [(0.0, stream_id) for stream_id in ids]

    async def sweep(self) -> None:
        path = self._writer.path
        deadline = time.monotonic() + _SWEEP_SECONDS
        due = await self._reader.call(_sweep.is_due)
        while time.monotonic() < deadline:
            if not await self._writer.call_bare(lambda db: _sweep.shrink_file(db, path)):
                if not due:
                    break
                due = await self._writer.call(_sweep.expire)
            await asyncio.sleep(_SWEEP_PAUSE)
        await self._writer.call_bare(lambda db: _wal.shrink(db, path))

    def _report(self, stream_ids: set[str]) -> None:
        for stream_id in stream_ids:
            self._on_change(stream_id)
