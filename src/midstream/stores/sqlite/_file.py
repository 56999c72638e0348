"""The file: its format, and opening it without harm to one that is not ours."""

import os
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from midstream.errors import InvalidStore, StoreFull, StoreUnavailable
from midstream.stores.limits import MIB

APPLICATION_ID = int.from_bytes(b"mids")
FORMAT = 1

PAGE_BYTES = 4096
WAL_BYTES = 4 * MIB  # a longer write-ahead log is due for a checkpoint

_OLDEST_SQLITE = (3, 33)  # for UPDATE FROM
# Checking every page of a larger file would delay each start by seconds.
_CHECKED_BYTES = 128 * MIB
# Deleting takes room too. A store that had filled its disk could never give any of it back.
_RESERVE_BYTES = 32 * MIB
_RESERVE_SHARE = 1 / 8  # of a small disk
# SQLite's own waits grow to 100 ms, in which a busy neighbour takes the lock again and again.
# So it waits only briefly, and the callers try again.
_BUSY_SECONDS = 0.003

# Times are microseconds since the epoch, except a segment's, which is the hub's own.
_SCHEMA = """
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
CREATE TABLE garbage (stream INTEGER PRIMARY KEY);  -- removed streams whose packs remain
CREATE TABLE changes (  -- the last few seconds' commits, for other connections to poll
    number INTEGER PRIMARY KEY,
    author INTEGER NOT NULL,
    at INTEGER NOT NULL,
    written TEXT NOT NULL,  -- JSON: stream ids
    stopped TEXT NOT NULL
)
"""

# Closing any descriptor of a file drops all of the process's locks on it. So nothing but SQLite
# opens a file that exists, and SQLite opens none until its creator has closed it.
_creating = threading.Lock()


def prepare(path: str) -> str:
    """Check the store, or make it if the file is absent or empty, and return its real path."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InvalidStore(f"the store needs SQLite 3.33 or later, not {sqlite3.sqlite_version}")
    try:
        path = os.path.realpath(path)
        with _creating, suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if not os.path.isfile(path):
            raise InvalidStore(f"{path} is not a file")
        if _inspect(path):
            _initialize(path)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidStore(f"the directory of {path} does not exist") from None
    return path


def open_for_writing(path: str) -> sqlite3.Connection:
    return _connect(
        path,
        "journal_mode = WAL",
        "synchronous = FULL",
        "wal_autocheckpoint = 0",
        f"journal_size_limit = {WAL_BYTES}",
        "secure_delete = FAST",  # some builds would write every freed page again, as zeros
        "temp_store = MEMORY",
    )


def open_for_reading(path: str) -> sqlite3.Connection:
    return _connect(path, "query_only = ON", "temp_store = MEMORY")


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


def has_room(path: str, size: int = 0, *, margin: int = 1) -> bool:
    """Whether the disk can take `size` more bytes and keep its reserve, `margin` times over."""
    total, _, free = shutil.disk_usage(os.path.dirname(path))
    # Some file systems report no size at all.
    return not total or free - size >= margin * min(_RESERVE_BYTES, total * _RESERVE_SHARE)


def full(path: str) -> StoreFull:
    return StoreFull(f"the disk of the SQLite store {path} is full")


def is_busy(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def explain(error: Exception, path: str) -> Exception:
    """The error that a caller gets for a failure of SQLite or of the file system."""
    if _is_damage(error):
        return StoreUnavailable(f"the SQLite store {path} is corrupt")
    if not isinstance(error, sqlite3.Error | OSError):
        return error
    if _code(error) == sqlite3.SQLITE_FULL:
        return full(path)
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
        uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        for pragma in pragmas:
            scalar(db, f"PRAGMA {pragma}")
    except BaseException:
        db.close()
        raise
    return db


def _inspect(path: str) -> bool:
    """Say whether the file is still empty, or raise `InvalidStore`. Changes nothing."""
    size = size_of(path)
    # A connection that may write would fold a journal that it finds into the file. One that may
    # not would leave new journal files behind. Our own first page is written with a journal.
    journaled = size_of(f"{path}-wal") > 0 or (size > PAGE_BYTES and size_of(f"{path}-journal") > 0)
    try:
        with closing(_connect(path, mode="ro" if journaled else "rw")) as db:
            db.execute("BEGIN")
            if _is_empty(db, path):
                if 0 < size < 512:  # SQLite takes a file of one byte for an empty one
                    raise InvalidStore(f"{path} is not a SQLite database")
                return True
            if size <= _CHECKED_BYTES and scalar(db, "PRAGMA quick_check(1)") != "ok":
                raise InvalidStore(f"the SQLite store {path} is corrupt")
            if _expected_objects() - _objects(db):
                raise InvalidStore(f"the SQLite store {path} is corrupt: tables are missing")
            return False
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if _code(error) == sqlite3.SQLITE_NOTADB:
            raise InvalidStore(f"{path} is not a SQLite database") from None
        if _is_damage(error) or _code(error) == sqlite3.SQLITE_ERROR:
            raise InvalidStore(f"the SQLite store {path} is corrupt") from None
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_READONLY_ROLLBACK:
            raise InvalidStore(f"{path} is another program's database") from None
        raise


def _is_empty(db: sqlite3.Connection, path: str) -> bool:
    owner, version = scalar(db, "PRAGMA application_id"), scalar(db, "PRAGMA user_version")
    if not (owner or version or _objects(db)):
        return True
    if owner != APPLICATION_ID:
        raise InvalidStore(f"{path} is another program's database, not a midstream store")
    if version > FORMAT:
        raise InvalidStore(
            f"the SQLite store {path} has format {version}, which is newer than this release's "
            f"format {FORMAT}; upgrade midstream"
        )
    if version < 1:
        raise InvalidStore(f"the SQLite store {path} is corrupt: it has no format version")
    return False


def _objects(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master")}


def _expected_objects() -> set[str]:
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(_SCHEMA)
        return _objects(db)


def _initialize(path: str) -> None:
    """Make the tables. Other processes may be doing the same, and any of them may die."""
    with suppress(PermissionError):  # an empty file that its owner has shared with this user
        os.chmod(path, 0o600)  # SQLite gives its other files the same mode
    pragmas = f"page_size = {PAGE_BYTES}", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"
    with closing(_connect(path, *pragmas)) as db:
        if not scalar(db, "PRAGMA auto_vacuum"):  # an empty database that another program made
            db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        db.execute("BEGIN IMMEDIATE")
        if _is_empty(db, path):
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT}")
        db.execute("COMMIT")
