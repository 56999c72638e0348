"""A connection that is opened on demand, and never open across a fork.

A child inherits SQLite's memory of the parent's file locks, but not the locks. Even a new
connection there would go without them, and lose its commits when the parent closes the file.
"""

import os
import sqlite3
from collections.abc import Callable
from threading import Lock
from weakref import WeakSet


class Handle:
    """`with handle as db` lends the connection."""

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect = connect
        self._db: sqlite3.Connection | None = None
        self._lent = Lock()
        with _registry:
            _handles.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self._lent.acquire()
        try:
            self._db = self._db or self._connect()
        except BaseException:
            self._lent.release()
            raise
        return self._db

    def __exit__(self, *exc_info: object) -> None:
        self._lent.release()

    def close(self) -> None:
        with self._lent:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_registry = Lock()
_handles: WeakSet[Handle] = WeakSet()
_held: list[Handle] = []


def _before_fork() -> None:
    _registry.acquire()
    for handle in _handles:
        handle._lent.acquire()
        _held.append(handle)
        handle._disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop()._lent.release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
