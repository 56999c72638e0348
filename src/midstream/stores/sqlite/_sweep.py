"""Giving space back, in steps short enough that appends hardly wait for them."""

import sqlite3

from msgspec import json

from midstream.stores.limits import MIB
from midstream.stores.sqlite._file import PAGE_BYTES, has_room, scalar
from midstream.stores.sqlite._segments import pack_journal
from midstream.stores.sqlite._snapshot import SECOND, Snapshot, clock
from midstream.stores.sqlite._transaction import Transaction

_STEP_STREAMS = 200
_STEP_PACKS = 500
_STEP_BYTES = 2 * MIB
_STEP_TIME = SECOND // 200
# New events reuse free pages, so some may stay. But SQLite searches all of them for each page that
# it gives back, so they must not become very many.
_FREE_SHARE = 1 / 8
_FREE_PAGES = 32 * MIB // PAGE_BYTES
_CHANGES_KEPT = 3 * SECOND

_EXPIRED = """
    SELECT id FROM streams INDEXED BY ended_streams
    WHERE ended_at IS NOT NULL AND expires_at <= :now
    UNION ALL
    SELECT id FROM streams INDEXED BY running_streams WHERE ended_at IS NULL AND expires_at <= :now
"""
# The last change stays, so that its number is not used again.
_OLD_CHANGES = """
    changes WHERE abs(at - :now) > :kept AND number < (SELECT max(number) FROM changes)
"""


def is_due(snapshot: Snapshot) -> bool:
    """Whether `expire` has work. Asking takes no lock, so an idle store is never written."""
    sql = f"""
        SELECT EXISTS ({_EXPIRED}) OR EXISTS (SELECT 1 FROM garbage)
            OR EXISTS (SELECT 1 FROM {_OLD_CHANGES})
    """
    return bool(scalar(snapshot.db, sql, now=snapshot.now, kept=_CHANGES_KEPT))


def expire(transaction: Transaction) -> bool:
    """Remove some of what is no longer needed, and say whether more may be left."""
    db, now = transaction.db, transaction.now
    db.execute(f"DELETE FROM {_OLD_CHANGES}", {"now": now, "kept": _CHANGES_KEPT})
    sql = f"SELECT json_group_array(id) FROM ({_EXPIRED} LIMIT {_STEP_STREAMS})"
    if expired := json.decode(scalar(db, sql, now=now)):
        transaction.remove(expired)
    if not scalar(db, "SELECT 1 FROM garbage LIMIT 1"):
        return False
    pack_journal(db)
    _collect_garbage(db)
    return True


def shrink_file(db: sqlite3.Connection, path: str) -> bool:
    """Give some free pages back if there are many, and say whether it did."""
    allowed = min(scalar(db, "PRAGMA page_count") * _FREE_SHARE, _FREE_PAGES)
    if scalar(db, "PRAGMA freelist_count") <= (allowed if has_room(path, margin=2) else 0):
        return False
    # `execute` would stop after the first page.
    db.executescript(f"PRAGMA incremental_vacuum({_STEP_BYTES // PAGE_BYTES})")
    return bool(scalar(db, "PRAGMA auto_vacuum"))


def _collect_garbage(db: sqlite3.Connection) -> None:
    began = clock()
    while (key := scalar(db, "SELECT min(stream) FROM garbage")) is not None:
        oldest = "FROM packs WHERE stream = :key ORDER BY next LIMIT"
        db.execute(
            f"""
            DELETE FROM packs WHERE rowid IN (
                SELECT id FROM (SELECT rowid AS id, size {oldest} {_STEP_PACKS})
                WHERE size < (SELECT size {oldest} 1) + {_STEP_BYTES}
            )
            """,
            {"key": key},
        )
        db.execute(
            f"DELETE FROM garbage WHERE stream = :key AND NOT EXISTS (SELECT 1 {oldest} 1)",
            {"key": key},
        )
        if not 0 <= clock() - began < _STEP_TIME:
            break
