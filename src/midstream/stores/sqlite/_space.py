"""Keeping the store within its size and its disk, and giving space back.

At `max_store_bytes`, the commit that needs room makes it: first out of what has expired, then out
of the streams that ended first, and last out of the oldest events of the largest running streams.

A full disk, or a limit on the size of files, costs no stream before its time; what does not fit is
refused. Deleting takes room too, in the write-ahead log, and that log can only be emptied into a
file that is able to grow. So the refusals begin while there is still room for both.

All of this is done in steps, so that other commits hardly wait. A small store takes small steps.
"""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import cached_property

from midstream.errors import StoreFull, StoreUnavailable
from midstream.stores.limits import KIB, MIB
from midstream.stores.sqlite import _file, _segments
from midstream.stores.sqlite._clock import SECOND, StoreTime
from midstream.stores.sqlite._file import PAGE_BYTES, scalar, size_of

if sys.platform != "win32":
    import resource

_STEP_ROWS = 500
_STREAM_BYTES = 512  # about what a stream takes besides its events
_RESERVE_BYTES = 32 * MIB  # or an eighth of a small disk
# New events reuse free pages, so some may stay. But SQLite searches all of them for each page that
# it gives back, so they must not become very many.
_FREE_SHARE = 1 / 8
_FREE_PAGES = 32 * MIB // PAGE_BYTES
_CHANGES_KEPT = 3 * SECOND
_QUIET_AFTER = SECOND
_QUIET_LOG_BYTES = 32 * KIB

_NOT_ENDED = "streams INDEXED BY streams_by_state WHERE state IN ('queued', 'running')"
_EXPIRED_STREAMS = f"""
    SELECT key FROM streams INDEXED BY ended_streams
    WHERE ended_at IS NOT NULL AND expires_at <= :now
    UNION ALL
    SELECT key FROM {_NOT_ENDED} AND expires_at <= :now
"""
_EXPIRED_KEYS = "SELECT name FROM keys WHERE expires_at <= :now"
# The last change stays, so that its number is not used again.
_OLD_CHANGES = """
    changes WHERE abs(at - :now) > :kept AND number < (SELECT max(number) FROM changes)
"""


def needs_sweeping(db: sqlite3.Connection, now: int) -> bool:
    sql = f"""
        SELECT EXISTS ({_EXPIRED_STREAMS}) OR EXISTS ({_EXPIRED_KEYS})
            OR EXISTS (SELECT 1 FROM garbage) OR EXISTS (SELECT 1 FROM {_OLD_CHANGES})
    """
    return bool(scalar(db, sql, now=now, kept=_CHANGES_KEPT))


def remove(db: sqlite3.Connection, selection: str, **parameters: object) -> bool:
    """Make streams absent, if the query selects any keys. Their packs are collected later."""
    keys = scalar(db, f"SELECT json_group_array(key) FROM ({selection})", **parameters)
    if keys == "[]":
        return False
    listed = "SELECT value FROM json_each(?)"
    db.execute(f"INSERT INTO garbage {listed}", (keys,))
    db.execute(f"DELETE FROM tallies WHERE stream IN ({listed})", (keys,))
    db.execute(f"DELETE FROM streams WHERE key IN ({listed})", (keys,))
    return True


class Space:
    """The room of one file. Used on the thread that commits."""

    def __init__(self, path: str, max_store_bytes: int) -> None:
        self._path = path
        self._directory = os.path.dirname(path)
        self._log_path = f"{path}-wal"
        self._limit = max_store_bytes

    @cached_property
    def step(self) -> int:
        """The bytes that are packed, deleted or moved at once. A MiB takes a few milliseconds."""
        smallest = min(self._limit, self._disk()[0], _file_size_limit())
        return max(4 * PAGE_BYTES, min(MIB, int(smallest) // 32))

    @property
    def log_bytes(self) -> int:
        """A longer write-ahead log is due for a checkpoint."""
        return 4 * self.step

    def claim(self, db: sqlite3.Connection, now: int, size: int, *, for_events: bool) -> None:
        """Make room for `size` bytes, or raise."""
        used = _used(db)
        # A store that is far over its limit, which was lowered, loses one step in each commit.
        step_down = used - self.step
        # The last part is kept for running streams, so that none is trimmed for a newcomer.
        goal = max(self._limit - 4 * self.step, step_down) - size
        while used > goal and (self._drop_expired(db, now) or self._drop_ended(db)):
            used = _used(db)
        if used > goal and not for_events:
            raise StoreFull(
                f"running streams and keys fill the SQLite store's {self._limit} bytes "
                "(max_store_bytes)"
            )
        while used > max(self._limit, step_down) - size and self._trim_largest(db):
            used = _used(db)
        while (refusal := self._refusal(used, size)) is not None:
            if not self._drop_expired(db, now):
                raise refusal
            used = _used(db)

    def sweep(self, db: sqlite3.Connection, now: int) -> bool:
        """Remove some of what is no longer needed, and say whether more may be left."""
        db.execute(f"DELETE FROM {_OLD_CHANGES}", {"now": now, "kept": _CHANGES_KEPT})
        if scalar(db, "SELECT 1 FROM garbage LIMIT 1"):
            _segments.pack_journal(db)  # which may hold events of the removed streams
        return self._drop_expired(db, now)

    def shrink_file(self, db: sqlite3.Connection) -> bool:
        """Give some free pages back if there are many, and say whether it did."""
        allowed = min(scalar(db, "PRAGMA page_count") * _FREE_SHARE, _FREE_PAGES)
        total, free = self._disk()
        if scalar(db, "PRAGMA freelist_count") <= (allowed if free > 2 * _reserve(total) else 0):
            return False
        # `execute` would stop after the first page.
        db.executescript(f"PRAGMA incremental_vacuum({self.step // PAGE_BYTES})")
        return bool(scalar(db, "PRAGMA auto_vacuum"))

    def shrink_log(self, db: sqlite3.Connection) -> None:
        """Cut back the log of a quiet store. One in use stays: overwriting is the faster."""
        last_change = scalar(db, "SELECT at FROM changes ORDER BY number DESC LIMIT 1") or 0
        busy = 0 <= StoreTime(db).now - last_change < _QUIET_AFTER
        if busy or size_of(self._log_path) <= _QUIET_LOG_BYTES:
            return
        self.checkpoint(db)
        scalar(db, "PRAGMA journal_size_limit = 0")
        try:
            db.execute(f"PRAGMA application_id = {_file.APPLICATION_ID}")  # the smallest commit
        finally:
            scalar(db, f"PRAGMA journal_size_limit = {self.log_bytes}")

    def checkpoint_if_due(self, db: sqlite3.Connection) -> None:
        # A log that starts over is cut to `log_bytes`, so a larger file is filled to its end.
        if size_of(self._log_path) > self.log_bytes:
            self.checkpoint(db)

    def checkpoint(self, db: sqlite3.Connection) -> None:
        """Fold the log into the file. The next commit starts it over, unless a reader is in it.

        SQLite's own checkpoints are turned off. Before 3.51.3, one that runs while another
        connection commits can lose data (https://sqlite.org/wal.html#the_wal_reset_bug), and its
        stricter modes run all the same when they cannot get the write lock. So a second connection
        holds that lock. This also lets it catch up when several processes write without pause.
        """
        with closing(_file.open_for_writing(self._path)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            scalar(db, "PRAGMA wal_checkpoint(PASSIVE)")

    def _disk(self) -> tuple[float, float]:
        """Its size and what is free. Some file systems report no size at all."""
        total, _, free = shutil.disk_usage(self._directory)
        return (total, free) if total else (float("inf"), float("inf"))

    def _refusal(self, used: int, size: int) -> StoreUnavailable | None:
        largest = _file_size_limit()
        if used + size + _reserve(largest) > largest:
            return StoreUnavailable(
                f"the SQLite store {self._path} has reached the limit on the size of files"
            )
        total, free = self._disk()
        # The new bytes go into the log and then into the file.
        lacking = used + 2 * size + self.log_bytes + _reserve(total) - free
        if lacking > 0 and lacking > size_of(self._path) + size_of(self._log_path):
            return _file.disk_full(self._path)
        return None

    def _drop_expired(self, db: sqlite3.Connection, now: int) -> bool:
        keys = f"DELETE FROM keys WHERE name IN ({_EXPIRED_KEYS} LIMIT {_STEP_ROWS})"
        dropped_keys = db.execute(keys, {"now": now}).rowcount > 0
        return (
            self._collect_garbage(db)
            or remove(db, f"{_EXPIRED_STREAMS} LIMIT {_STEP_ROWS}", now=now)
            or dropped_keys
        )

    def _drop_ended(self, db: sqlite3.Connection) -> bool:
        ended = f"""
            SELECT key, size + {_STREAM_BYTES} AS bytes FROM streams INDEXED BY ended_streams
            WHERE ended_at IS NOT NULL ORDER BY expires_at
        """
        return remove(db, self._one_step_of(ended))

    def _collect_garbage(self, db: sqlite3.Connection) -> bool:
        oldest = f"SELECT stream FROM garbage LIMIT {_STEP_ROWS}"
        packs = f"""
            SELECT rowid AS key, length(segments) AS bytes FROM packs WHERE stream IN ({oldest})
        """
        before = db.total_changes
        db.execute(f"DELETE FROM packs WHERE rowid IN ({self._one_step_of(packs)})")
        db.execute(
            f"""
            DELETE FROM garbage WHERE stream IN ({oldest})
                AND NOT EXISTS (SELECT 1 FROM packs WHERE stream = garbage.stream)
            """
        )
        return db.total_changes > before

    def _one_step_of(self, rows: str) -> str:
        """A query for the `key` of the first rows whose `bytes` make up a step."""
        return f"""
            SELECT key FROM (
                SELECT key, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS earlier
                FROM ({rows} LIMIT {_STEP_ROWS})
            ) WHERE earlier < {self.step}
        """

    def _trim_largest(self, db: sqlite3.Connection) -> bool:
        sql = f"""
            SELECT key, next, size,
                (SELECT size FROM packs WHERE stream = key ORDER BY next LIMIT 1) AS oldest
            FROM {_NOT_ENDED} AND oldest < size ORDER BY size - oldest DESC LIMIT 1
        """
        for key, end, size, oldest in db.execute(sql).fetchall():
            _segments.trim(db, key, oldest + min(self.step, (size - oldest) // 2), end)
            return True
        return False


def _used(db: sqlite3.Connection) -> int:
    return int(scalar(db, "PRAGMA page_count") - scalar(db, "PRAGMA freelist_count")) * PAGE_BYTES


def _reserve(capacity: float) -> float:
    return min(_RESERVE_BYTES, capacity / 8)


def _file_size_limit() -> float:
    if sys.platform != "win32":
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY:
            return limit
    return float("inf")
