"""A thread that owns one connection and serves an event loop's calls.

A call names a function that serves a list of requests, and gives one request. The thread takes all
the calls that are waiting and runs each function once, which is how they share a transaction. If
that fails, it serves them one by one, so that each fails only for a reason of its own. Calls that
meet another connection's lock are tried again, together with those that have come since.
"""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from msgspec import DecodeError

from midstream.errors import StoreUnavailable
from midstream.stores.sqlite._file import explain, is_busy

T = TypeVar("T")
Request = TypeVar("Request")
_Serve = Callable[[sqlite3.Connection, list[Request]], list[T]]

# Seconds to wait for another connection's lock, and for anything at all, such as a disk that has
# stopped answering. Opening may read the whole file, or wait for the process that upgrades it.
_LOCK_WAIT, _CALL_WAIT = 2.0, 5.0
_OPEN_LOCK_WAIT, _OPEN_WAIT = 10.0, 30.0
_RETRY_PAUSE = 0.001
_CHORE_RETRY_PAUSE = 0.25
_NEVER = 1e9


@dataclass(slots=True)
class _Job:
    serve: _Serve[Any, Any]
    request: Any  # `None` once nobody waits for it
    locked_until: float  # when it stops waiting for a lock
    future: asyncio.Future[Any]


class ConnectionThread:
    """`chore` runs between calls. It may return the seconds after which it must run again."""

    def __init__(
        self,
        path: str,
        connect: Callable[[], sqlite3.Connection],
        chore: Callable[[sqlite3.Connection], float | None],
    ) -> None:
        self._path = path
        self._connection = _ForkSafeConnection(connect)
        self._chore = chore
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._stopping = False
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        # A daemon: what it has not committed was promised to nobody.
        self._thread = threading.Thread(target=self._main, daemon=True)

    async def start(self, name: str) -> None:
        self._thread.name = name
        self._thread.start()
        self._forget_loop = _call_on_close(self._loop, self._join)
        await self._submit(_run_each, lambda db: None, _OPEN_LOCK_WAIT, _OPEN_WAIT)

    async def stop(self) -> None:
        self._stopping = True
        if self._thread.is_alive():
            self.wake()
            await asyncio.wait([self._stopped], timeout=_CALL_WAIT)
        if self._stopped.done():
            self._forget_loop()

    async def call(self, serve: _Serve[Request, T], request: Request) -> T:
        return await self._submit(serve, request, _LOCK_WAIT, _CALL_WAIT)

    async def run(self, function: Callable[[sqlite3.Connection], T]) -> T:
        """Give a function the connection, outside of any transaction."""
        return await self.call(_run_each, function)

    def wake(self) -> None:
        self._queue.put(None)

    def on_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)

    async def _submit(
        self, serve: _Serve[Request, T], request: Request, lock_wait: float, timeout: float
    ) -> T:
        if self._stopping:
            raise StoreUnavailable(f"the SQLite store {self._path} is closed")
        future: asyncio.Future[T] = self._loop.create_future()
        job = _Job(serve, request, time.monotonic() + lock_wait, future)
        timer = self._loop.call_later(timeout, self._time_out, future, timeout)
        self._queue.put(job)
        try:
            return await future
        finally:
            timer.cancel()
            job.request = None  # the queue of a thread that is stuck must not hold on to events

    def _time_out(self, future: asyncio.Future[Any], timeout: float) -> None:
        message = f"the SQLite store {self._path} did not answer in {timeout:g} s"
        _settle([(future, StoreUnavailable(message))])

    def _join(self) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(_CALL_WAIT)

    def _main(self) -> None:
        blocked: list[_Job] = []
        pause = None
        try:
            while blocked or not self._queue.empty() or not self._stopping:
                groups = defaultdict(list)
                for job in blocked + self._take(_RETRY_PAUSE if blocked else pause):
                    groups[job.serve].append(job)
                if self._loop.is_closed():
                    break
                blocked = [job for jobs in groups.values() for job in self._serve(jobs)]
                pause = self._do_chore()
        finally:
            self._connection.close()
            self.on_loop(_settle, [(self._stopped, None)])

    def _take(self, timeout: float | None) -> list[_Job]:
        try:
            taken = [self._queue.get(timeout=timeout)]
        except Empty:
            return []
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        return [job for job in taken if job is not None]

    def _serve(self, jobs: list[_Job]) -> list[_Job]:
        """Serve jobs of one function, and return those that are still waiting for a lock."""
        requests = {job.future: request for job in jobs if (request := job.request) is not None}
        if not requests:
            return []
        try:
            with self._connection as db:
                results = jobs[0].serve(db, list(requests.values()))
        except Exception as error:
            if len(jobs) > 1 and not is_busy(error):
                return [blocked for job in jobs for blocked in self._serve([job])]
            now = time.monotonic() if is_busy(error) else float("inf")
            if failed := [job.future for job in jobs if job.locked_until <= now]:
                self.on_loop(_settle, [(future, explain(error, self._path)) for future in failed])
            return [job for job in jobs if job.locked_until > now]
        self.on_loop(_settle, list(zip(requests, results, strict=True)))
        return []

    def _do_chore(self) -> float | None:
        if self._stopping or not self._connection.was_opened:
            return None
        try:
            with self._connection as db:
                return self._chore(db)
        except (sqlite3.Error, OSError, DecodeError):  # the next call will report what is wrong
            return _CHORE_RETRY_PAUSE


def _run_each(
    db: sqlite3.Connection, functions: list[Callable[[sqlite3.Connection], T]]
) -> list[T]:
    return [function(db) for function in functions]


def _settle(outcomes: list[tuple[asyncio.Future[Any], object]]) -> None:
    for future, outcome in outcomes:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _call_on_close(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], None]
) -> Callable[[], None]:
    """Call back when the loop closes, and return a function that calls back sooner.

    A loop has no hook for that, but it drops its timers. So one that never fires holds the only
    reference to an object with a finalizer.
    """

    def never() -> None: ...

    weakref.finalize(never, callback).atexit = False
    timer = weakref.ref(loop.call_later(_NEVER, never))

    def call_now() -> None:
        if pending := timer():
            pending.cancel()

    return call_now


class _ForkSafeConnection:
    """A connection that is opened on demand, lent by `with`, and never open across a fork.

    A child inherits SQLite's memory of the parent's file locks, but not the locks. Even a new
    connection there would go without them, and lose its commits when the parent closes the file.
    """

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self.was_opened = False
        self.lent = threading.Lock()
        self._connect = connect
        self._db: sqlite3.Connection | None = None
        with _registry:
            _connections.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self.lent.acquire()
        try:
            self._db = self._db or self._connect()
        except BaseException:
            self.lent.release()
            raise
        self.was_opened = True
        return self._db

    def __exit__(self, *exc_info: object) -> None:
        self.lent.release()

    def close(self) -> None:
        with self.lent:
            self.disconnect()

    def disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


_registry = threading.Lock()
_connections: weakref.WeakSet[_ForkSafeConnection] = weakref.WeakSet()
_held: list[_ForkSafeConnection] = []


def _before_fork() -> None:
    _registry.acquire()
    for connection in _connections:
        connection.lent.acquire()
        _held.append(connection)
        connection.disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop().lent.release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
