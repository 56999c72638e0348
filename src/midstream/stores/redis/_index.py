"""The list of the newest streams. No guarantee rests on it."""

from contextlib import suppress

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.stores.redis._scripts import READ, Scripts

_SIZE = 10_000
_SWEPT_AT_ONCE = 500


class Index:
    """Keeps the index and the format key for as long as there are streams.

    Times are microseconds.
    """

    def __init__(self, scripts: Scripts, lease: int, retention: int) -> None:
        self._scripts = scripts
        self._retention = retention
        # Half a lease to spare, which covers what is written until the next sweep.
        self._lifetime = lease * 3 // 2 + retention
        self._outlasted = 0  # how many of the oldest entries the sweep has found in use
        self.renewal_due = False

    async def check_format(self) -> None:
        await self._scripts.index("newest", 0, 0)

    async def add(self, created: int, stream_id: str) -> None:
        with suppress(StoreUnavailable):
            await self._scripts.index("add", self._lifetime, _SIZE, created, stream_id)

    async def remove(self, *times_and_ids: int | bytes | str) -> None:
        with suppress(StoreUnavailable):
            await self._scripts.index("remove", *times_and_ids)

    async def newest(self, limit: int) -> list[str]:
        limit = min(limit, _SIZE)
        found: dict[str, None] = {}
        listed = 0
        while len(found) < limit and (
            entries := await self._scripts.index("newest", listed, limit)
        ):
            listed += len(entries) // 2
            found |= dict.fromkeys((await self._sort_out(entries))[0])
        return list(found)[:limit]

    async def sweep(self) -> None:
        # A newer format is reported to those who use the store.
        with suppress(InvalidStore):
            if self.renewal_due:
                await self._scripts.index("add", self._lifetime, _SIZE)
                self.renewal_due = False
            entries = await self._scripts.index(
                "oldest", self._outlasted, _SWEPT_AT_ONCE, self._retention
            )
            alive, gone = await self._sort_out(entries)
            more = len(entries) // 2 == _SWEPT_AT_ONCE
            self._outlasted = self._outlasted + len(alive) if more else 0
            if gone:
                await self.remove(*gone)

    async def _sort_out(self, entries: list[bytes]) -> tuple[list[str], list[bytes | str]]:
        """The ids of the streams that can be read, and the times and ids of the absent ones."""
        ids = [stream_id.decode() for stream_id in entries[::2]]
        replies = await self._scripts.attempt(READ, (0,), [(stream_id, (0,)) for stream_id in ids])
        alive: list[str] = []
        gone: list[bytes | str] = []
        for stream_id, created, reply in zip(ids, entries[1::2], replies, strict=True):
            if reply is None:
                gone += created, stream_id
            elif not isinstance(reply, Exception):
                alive.append(stream_id)
        return alive, gone
