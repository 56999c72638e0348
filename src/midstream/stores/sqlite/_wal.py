"""Checkpoints: folding the write-ahead log into the file.

SQLite's own are turned off. Before 3.51.3, one that runs while another connection commits can lose
data (https://sqlite.org/wal.html#the_wal_reset_bug), and its stricter modes run all the same when
they cannot get the write lock. So a second connection holds that lock during each of ours. This
also lets a checkpoint catch up with the log when several processes write without pause.
"""

import sqlite3
from contextlib import closing

from midstream.stores.limits import KIB
from midstream.stores.sqlite._file import (
    APPLICATION_ID,
    WAL_BYTES,
    open_for_writing,
    scalar,
    size_of,
)
from midstream.stores.sqlite._snapshot import SECOND, clock

_QUIET_AFTER = SECOND
_QUIET_BYTES = 32 * KIB


def is_long(path: str) -> bool:
    """A log that starts over is cut to `WAL_BYTES`, so a larger file is filled to its end."""
    return size_of(f"{path}-wal") > WAL_BYTES


def checkpoint(db: sqlite3.Connection, path: str) -> None:
    """After this, the next commit starts the log over, unless a reader is still in it."""
    with closing(open_for_writing(path)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        scalar(db, "PRAGMA wal_checkpoint(PASSIVE)")


def shrink(db: sqlite3.Connection, path: str) -> None:
    """Cut back the log of a quiet store. One in use stays: overwriting is faster than growing."""
    last_change = scalar(db, "SELECT at FROM changes ORDER BY number DESC LIMIT 1") or 0
    if 0 <= clock() - last_change < _QUIET_AFTER or size_of(f"{path}-wal") <= _QUIET_BYTES:
        return
    checkpoint(db, path)
    scalar(db, "PRAGMA journal_size_limit = 0")
    try:
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")  # the smallest possible commit
    finally:
        scalar(db, f"PRAGMA journal_size_limit = {WAL_BYTES}")
