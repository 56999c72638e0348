"""A thread that owns one connection and serves an event loop's calls."""

import asyncio
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from midstream.errors import StoreUnavailable
from midstream.stores.sqlite._file import explain, is_busy
from midstream.stores.sqlite._handle import Handle

T = TypeVar("T")
Scope = TypeVar("Scope")  # what a job is given to work with

# Seconds to wait for another connection's lock, and for anything at all, such as a disk that has
# stopped answering. Opening may read the whole file, or wait for the process that creates it.
_LOCK_WAIT, _CALL_WAIT = 2.0, 5.0
_OPEN_LOCK_WAIT, _OPEN_WAIT = 5.0, 30.0
_RETRY_PAUSE = 0.001


@dataclass(slots=True)
class Job:
    run: Callable[[Any], Any]
    bare: bool  # it takes the connection itself, outside of any transaction
    locked_until: float  # when it stops waiting for a lock
    future: asyncio.Future[None]
    served: bool = False
    result: Any = None
    error: Exception | None = None


class Worker(ABC, Generic[Scope]):
    """A subclass's `connect`, `serve` and `tick` run on the thread."""

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.handle = Handle(self.connect)
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._stopping = False
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        # A daemon: what it has not committed was promised to nobody.
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)

    @abstractmethod
    def connect(self) -> sqlite3.Connection: ...

    @abstractmethod
    def serve(self, db: sqlite3.Connection, jobs: list[Job]) -> None:
        """Give each job its result or its error. An exception is the error of all the rest."""

    def tick(self) -> float:
        """Do what is due between jobs, and return the seconds until more will be."""
        return 1.0  # to notice a loop that has closed

    async def start(self) -> None:
        self._thread.start()
        await self._submit(_nothing, True, _OPEN_LOCK_WAIT, _OPEN_WAIT)

    async def stop(self) -> None:
        self._stopping = True
        if self._thread.is_alive():
            self.wake()
            await asyncio.wait([self._stopped], timeout=_CALL_WAIT)

    async def call(self, run: Callable[[Scope], T]) -> T:
        return await self._submit(run, False, _LOCK_WAIT, _CALL_WAIT)

    async def call_bare(self, run: Callable[[sqlite3.Connection], T]) -> T:
        return await self._submit(run, True, _LOCK_WAIT, _CALL_WAIT)

    def wake(self) -> None:
        self._queue.put(None)

    def on_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)

    def run_alone(self, job: Job, argument: object) -> None:
        try:
            job.result = job.run(argument)
        except Exception as error:
            if is_busy(error):
                raise
            job.error = explain(error, self.path)
        job.served = True

    async def _submit(
        self, run: Callable[[Any], T], bare: bool, lock_wait: float, timeout: float
    ) -> T:
        if self._stopping:
            raise StoreUnavailable(f"the SQLite store {self.path} is closed")
        job = Job(run, bare, time.monotonic() + lock_wait, self._loop.create_future())
        self._queue.put(job)
        timer = self._loop.call_later(timeout, _resolve, job.future)
        try:
            await job.future
        finally:
            timer.cancel()
            served = job.served  # first, or it might be true of the stand-in
            job.run = _nothing  # the queue of a thread that is stuck must not hold on to events
        if not served:
            raise StoreUnavailable(f"the SQLite store {self.path} did not answer in {timeout:g} s")
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    def _main(self) -> None:
        jobs: list[Job] = []
        try:
            while jobs or not self._queue.empty() or not self._stopping:
                pause = self.tick()
                jobs += self._take(_RETRY_PAUSE if jobs else pause)
                if self._loop.is_closed():
                    break
                if jobs := [job for job in jobs if not job.future.done()]:
                    jobs = self._attempt(jobs)
        finally:
            self.handle.close()
            self.on_loop(_resolve, self._stopped)

    def _take(self, timeout: float) -> list[Job]:
        try:
            taken = [self._queue.get(timeout=timeout)]
        except Empty:
            return []
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        return [job for job in taken if job is not None]

    def _attempt(self, jobs: list[Job]) -> list[Job]:
        """Serve the jobs, and return those that are still waiting for a lock."""
        try:
            with self.handle as db:
                if scoped := [job for job in jobs if not job.bare]:
                    self.serve(db, scoped)
                    self.on_loop(_resolve, *[job.future for job in scoped])
                    jobs = [job for job in jobs if job.bare]
                for job in jobs:
                    self.run_alone(job, db)
        except Exception as error:
            now = time.monotonic()
            for job in jobs:
                if not job.served and not (is_busy(error) and now < job.locked_until):
                    job.error, job.served = explain(error, self.path), True
        if served := [job.future for job in jobs if job.served]:
            self.on_loop(_resolve, *served)
        return [job for job in jobs if not job.served]


def _resolve(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _nothing(_: object) -> Any:
    return None
