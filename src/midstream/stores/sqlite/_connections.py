"""A store's two connections. Each has its own thread, so no read waits for a write."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import DecodeError, json

from midstream.stores.limits import Limits
from midstream.stores.sqlite import _file, _wal
from midstream.stores.sqlite._file import as_json, explain, is_busy
from midstream.stores.sqlite._snapshot import Snapshot, clock
from midstream.stores.sqlite._transaction import Transaction
from midstream.stores.sqlite._worker import Job, Worker

# Seconds between two looks for other connections' commits.
_POLL_LIVELY = 0.005  # a watched stream was written in the last `_LIVELY_FOR` seconds
_POLL_WATCHING = 0.025
_POLL_IDLE = 0.25  # only a cancellation or a deletion can matter
_LIVELY_FOR = 1.0


class Writer(Worker[Transaction]):
    """Commits all the jobs that are waiting together."""

    def __init__(self, path: str, limits: Limits, author: int) -> None:
        super().__init__(path, "midstream-sqlite-writer")
        self._limits = limits
        self._author = author
        self._prepared = False

    def connect(self) -> sqlite3.Connection:
        if not self._prepared:
            self.path = _file.prepare(self.path)
            self._prepared = True
        return _file.open_for_writing(self.path)

    def tick(self) -> float:
        with suppress(sqlite3.Error, OSError):  # it is tried again after the next commit
            if self._prepared and _wal.is_long(self.path):
                with self.handle as db:
                    _wal.checkpoint(db, self.path)
        return super().tick()

    def serve(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        try:
            while not self._commit(db, jobs):
                pass
        except Exception as error:
            if is_busy(error):
                raise
            if len(jobs) == 1:
                jobs[0].error, jobs[0].served = explain(error, self.path), True
                return
            for job in jobs:  # alone, each fails only for a reason of its own
                self.serve(db, [job])

    def _commit(self, db: sqlite3.Connection, jobs: list[Job]) -> bool:
        db.execute("BEGIN IMMEDIATE")
        try:
            transaction = Transaction(db, self.path, self._limits)
            for job in jobs:
                job.result = job.run(transaction)
            if transaction.written or transaction.stopped:
                changed = as_json(transaction.written), as_json(transaction.stopped)
                db.execute(
                    "INSERT INTO changes (author, at, written, stopped) VALUES (?, ?, ?, ?)",
                    (self._author, transaction.now, *changed),
                )
            if clock() >= transaction.valid_until:  # the process was paused since it checked
                return False
            db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        for job in jobs:
            job.served = True
        return True


class Reader(Worker[Snapshot]):
    """Gives each job a `Snapshot`, and between jobs looks for other connections' commits."""

    def __init__(self, path: str, author: int, on_change: Callable[[set[str]], None]) -> None:
        super().__init__(path, "midstream-sqlite-reader")
        self._author = author
        self._on_change = on_change
        self.watched: set[str] = set()  # the loop changes it; the thread only looks ids up
        self._seen = 0
        self._polled_at = 0.0
        self._lively_until = 0.0

    def connect(self) -> sqlite3.Connection:
        return _file.open_for_reading(self.path)

    def serve(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        db.execute("BEGIN")
        try:
            snapshot = Snapshot(db)
            for job in jobs:
                self.run_alone(job, snapshot)
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")

    def tick(self) -> float:
        now = time.monotonic()
        if now >= self._polled_at + self._interval(now):
            self._polled_at = now
            # The hub's own calls will report what is wrong.
            with suppress(sqlite3.Error, DecodeError), self.handle as db:
                self._poll(db)
        return max(0.0, self._polled_at + self._interval(now) - time.monotonic())

    def _interval(self, now: float) -> float:
        if not self.watched:
            return _POLL_IDLE
        return _POLL_LIVELY if now < self._lively_until else _POLL_WATCHING

    def _poll(self, db: sqlite3.Connection) -> None:
        sql = """
            SELECT max(number),
                group_concat(written) FILTER (WHERE author != :me AND :watching),
                group_concat(stopped) FILTER (WHERE author != :me)
            FROM changes WHERE number > :seen
        """
        parameters = {"me": self._author, "seen": self._seen, "watching": bool(self.watched)}
        [(last, written, stopped)] = db.execute(sql, parameters)
        if last is None:
            return
        self._seen = last
        changed = self.watched.intersection(_ids(written))
        if changed:
            self._lively_until = self._polled_at + _LIVELY_FOR
        changed.update(_ids(stopped))
        if changed:
            self.on_loop(self._on_change, changed)


def _ids(lists: str | None) -> list[str]:
    return [stream_id for ids in json.decode(f"[{lists or ''}]") for stream_id in ids]
