"""The file: its format, opening it without harm to one that is not ours, and its errors."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from midstream.errors import InvalidStore, StoreFull, StoreUnavailable
from midstream.stores.limits import MIB
from midstream.stores.sqlite import _clock

APPLICATION_ID = int.from_bytes(b"mids")
FORMAT = 2
PAGE_BYTES = 4096

_OLDEST_SQLITE = (3, 33)  # for UPDATE FROM
# Checking every page of a larger file would delay each start by seconds.
_CHECKED_BYTES = 128 * MIB
# SQLite's own waits grow to 100 ms, in which a busy neighbour takes the lock again and again.
# So it waits only briefly, and the callers try again.
_BUSY_SECONDS = 0.003
_STATEMENT_ROWS = 64  # each number of rows is a statement of its own, which is prepared once

# A new file gets the first format, and is then upgraded like any other. Times are microseconds.
_FORMAT_1 = """
CREATE TABLE streams (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    token TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    first INTEGER NOT NULL DEFAULT 0,
    next INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL DEFAULT 0,  -- bytes ever appended
    ended_at INTEGER,
    ending TEXT,  -- JSON: [state, type, message]
    meta TEXT NOT NULL
);
CREATE INDEX ended_streams ON streams (expires_at) WHERE ended_at IS NOT NULL;
CREATE INDEX running_streams ON streams (key) WHERE ended_at IS NULL;
CREATE TABLE journal (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    size INTEGER NOT NULL,  -- about that of the journal, up to and with this row
    batch BLOB NOT NULL  -- MessagePack: [[stream, segment], ...]
);
CREATE TABLE packs (
    stream INTEGER NOT NULL,
    next INTEGER NOT NULL,  -- these two were the stream's after the pack's last segment
    size INTEGER NOT NULL,
    segments BLOB NOT NULL  -- MessagePack: [{seq, end, data, at}, ...]
);
CREATE INDEX packs_by_stream ON packs (stream, next);
CREATE TABLE notes (
    stream INTEGER NOT NULL,
    author TEXT NOT NULL,
    at INTEGER NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (stream, author)
) WITHOUT ROWID;
CREATE TABLE garbage (  -- removed streams whose packs remain
    stream INTEGER PRIMARY KEY
);
CREATE TABLE changes (  -- the last few seconds' commits, for other connections to poll
    number INTEGER PRIMARY KEY,
    author INTEGER NOT NULL,
    at INTEGER NOT NULL,
    written TEXT NOT NULL,  -- JSON: stream ids
    stopped TEXT NOT NULL
);
"""
# A process that has the file open in format 1 goes on using it, and only stops sweeping. So all
# that it reads keeps its shape, and what it writes is complete: hence `details` beside `ending`,
# and a computed `state`.
_FORMAT_2 = """
ALTER TABLE streams ADD COLUMN topic TEXT NOT NULL DEFAULT '';
ALTER TABLE streams ADD COLUMN details TEXT;
ALTER TABLE streams ADD COLUMN state TEXT AS (
    coalesce(json_extract(ending, '$[0]'), iif(token = '', 'queued', 'running'))
);
DROP INDEX running_streams;
CREATE INDEX streams_by_state ON streams (state, created_at, id);
CREATE INDEX streams_by_topic ON streams (topic, state, created_at, id) WHERE topic != '';
ALTER TABLE notes RENAME TO tallies;
CREATE TABLE keys (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX keys_by_expiry ON keys (expires_at);
CREATE TABLE clock (  -- one row
    now INTEGER NOT NULL,
    wall INTEGER NOT NULL,
    uptime INTEGER NOT NULL,
    boot TEXT NOT NULL,
    last_created INTEGER NOT NULL,
    started_at INTEGER NOT NULL
);
"""
_FORMATS = _FORMAT_1, _FORMAT_2
# Without its tallies, the readers in such a process would not keep a stream from being abandoned.
_FOR_FORMAT_1_PROCESSES = """
CREATE VIEW notes AS SELECT * FROM tallies;
CREATE TRIGGER add_note INSTEAD OF INSERT ON notes
    BEGIN REPLACE INTO tallies VALUES (new.stream, new.author, new.at, new.text); END;
CREATE TRIGGER remove_note INSTEAD OF DELETE ON notes
    BEGIN DELETE FROM tallies WHERE stream = old.stream; END;
"""

# Closing any descriptor of a file drops all of the process's locks on it. So nothing but SQLite
# opens a file that exists, and SQLite opens none until its creator has closed it.
_creating = threading.Lock()
_checked: set[tuple[str, int]] = set()  # the path and inode of the files that were found sound


def prepare(path: str) -> None:
    """Check the store and upgrade it, or make it if the file is absent or empty."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InvalidStore(f"the store needs SQLite 3.33 or later, not {sqlite3.sqlite_version}")
    try:
        with _creating, suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if not os.path.isfile(path):
            raise InvalidStore(f"{path} is not a file")
        found = _inspect(path)
        if not found:
            _initialize(path)
        if found < FORMAT:
            _upgrade(path)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidStore(f"the directory of {path} does not exist") from None


def open_for_writing(path: str, log_bytes: int = -1) -> sqlite3.Connection:
    """`log_bytes` is what the write-ahead log is cut to when it starts over."""
    return _connect(
        path,
        "journal_mode = WAL",
        "synchronous = FULL",
        "wal_autocheckpoint = 0",
        f"journal_size_limit = {log_bytes}",
        "secure_delete = FAST",  # some builds would write every freed page again, as zeros
    )


def open_for_reading(path: str) -> sqlite3.Connection:
    return _connect(path, "query_only = ON")


@contextmanager
def transaction(db: sqlite3.Connection, mode: str = "DEFERRED") -> Iterator[None]:
    """Rolls back whatever the block has not committed."""
    db.execute(f"BEGIN {mode}")
    try:
        yield
    finally:
        db.rollback()


def execute_for(
    db: sqlite3.Connection, sql: str, rows: Sequence[tuple[object, ...]], *leading: object
) -> int:
    """Run a statement with `rows` in place of `{rows}`, and return how many rows it changed."""
    changed = 0
    for start in range(0, len(rows), _STATEMENT_ROWS):
        some = rows[start : start + _STATEMENT_ROWS]
        statement = _with_rows(sql, len(some[0]), len(some))
        changed += db.execute(statement, [*leading, *chain.from_iterable(some)]).rowcount
    return changed


@cache
def _with_rows(sql: str, columns: int, count: int) -> str:
    row = f"({', '.join('?' * columns)})"
    return sql.format(rows=f"VALUES {', '.join([row] * count)}")


def scalar(db: sqlite3.Connection, sql: str, *parameters: object, **named: object) -> Any:
    """The first column of the first row, or `None` without one."""
    rows = db.execute(sql, named or parameters).fetchall()
    return rows[0][0] if rows else None


def as_json(value: object) -> str:
    return json.encode(value).decode()


def size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def disk_full(path: str) -> StoreFull:
    return StoreFull(f"the disk of the SQLite store {path} is full")


def is_busy(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def is_failed_write(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def explain(error: Exception, path: str) -> Exception:
    """The error that a caller gets for a failure of SQLite or of the file system."""
    if _is_damage(error):
        return StoreUnavailable(f"the SQLite store {path} is corrupt")
    if not isinstance(error, sqlite3.Error | OSError):
        return error
    if _code(error) == sqlite3.SQLITE_FULL:
        return disk_full(path)
    if is_busy(error):
        return StoreUnavailable(f"the SQLite store {path} is locked by another connection")
    reason = error.strerror if isinstance(error, OSError) else error
    return StoreUnavailable(f"the SQLite store {path} cannot be used: {reason}")


def _is_damage(error: Exception) -> bool:
    """The text of these errors may quote the damaged data, so it is never passed on."""
    if isinstance(error, sqlite3.OperationalError) and not _code(error):  # text that is not UTF-8
        return True
    return (
        isinstance(error, DecodeError | UnicodeDecodeError)
        or _code(error) == sqlite3.SQLITE_CORRUPT
    )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: str, *pragmas: str, mode: str = "rw") -> sqlite3.Connection:
    uri = f"{Path(path).as_uri()}?mode={mode}"
    db = sqlite3.connect(
        uri,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=512,
        uri=True,
    )
    try:
        # Without `fullfsync`, a sync on macOS leaves the data in the drive's cache.
        for pragma in ("fullfsync = ON", "temp_store = MEMORY", *pragmas):
            scalar(db, f"PRAGMA {pragma}")
    except BaseException:
        db.close()
        raise
    return db


def _inspect(path: str) -> int:
    """Return the file's format, or 0 if it is empty, or raise `InvalidStore`. Changes nothing."""
    size = size_of(path)
    # A connection that may write would fold a journal that it finds into the file. One that may
    # not would leave new journal files behind. Our own first page is written with a journal.
    journaled = size_of(f"{path}-wal") > 0 or (size > PAGE_BYTES and size_of(f"{path}-journal") > 0)
    try:
        with closing(_connect(path, mode="ro" if journaled else "rw")) as db:
            db.execute("BEGIN")
            if not (found := _format_of(db, path)):
                if 0 < size < 512:  # SQLite takes a file of one byte for an empty one
                    raise InvalidStore(f"{path} is not a SQLite database")
                return 0
            if (
                size <= _CHECKED_BYTES
                and (identity := (path, os.stat(path).st_ino)) not in _checked
            ):
                if scalar(db, "PRAGMA quick_check(1)") != "ok":
                    raise InvalidStore(f"the SQLite store {path} is corrupt")
                _checked.add(identity)
            if _expected_objects(found) - _objects(db):
                raise InvalidStore(f"the SQLite store {path} is corrupt: tables are missing")
            return found
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if _code(error) == sqlite3.SQLITE_NOTADB:
            raise InvalidStore(f"{path} is not a SQLite database") from None
        if _is_damage(error) or _code(error) == sqlite3.SQLITE_ERROR:
            raise InvalidStore(f"the SQLite store {path} is corrupt") from None
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_READONLY_ROLLBACK:
            raise InvalidStore(f"{path} is another program's database") from None
        raise


def _format_of(db: sqlite3.Connection, path: str) -> int:
    owner, version = scalar(db, "PRAGMA application_id"), scalar(db, "PRAGMA user_version")
    if not (owner or version or _objects(db)):
        return 0
    if owner != APPLICATION_ID:
        raise InvalidStore(f"{path} is another program's database, not a midstream store")
    if version > FORMAT:
        raise InvalidStore(
            f"the SQLite store {path} has format {version}, which is newer than this release's "
            f"format {FORMAT}; upgrade midstream"
        )
    if version < 1:
        raise InvalidStore(f"the SQLite store {path} is corrupt: it has no format version")
    return int(version)


def _objects(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master")}


@cache
def _expected_objects(version: int) -> set[str]:
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript("".join(_FORMATS[:version]))
        return _objects(db)


def _initialize(path: str) -> None:
    """Make the settings that must come before the first table."""
    with suppress(PermissionError):  # an empty file that its owner has shared with this user
        os.chmod(path, 0o600)  # SQLite gives its other files the same mode
    pragmas = f"page_size = {PAGE_BYTES}", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"
    with closing(_connect(path, *pragmas)) as db:
        if not scalar(db, "PRAGMA auto_vacuum"):  # an empty database that another program made
            db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")


def _upgrade(path: str) -> None:
    """One transaction: other processes may be doing the same, and any of them may die."""
    with closing(open_for_writing(path)) as db, transaction(db, "IMMEDIATE"):
        if (found := _format_of(db, path)) == FORMAT:
            return
        script = "".join(_FORMATS[found:]) + (_FOR_FORMAT_1_PROCESSES if found == 1 else "")
        for statement in script.split(";\n"):  # `executescript` would commit first
            db.execute(statement)
        _clock.start(db)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")
        db.commit()
