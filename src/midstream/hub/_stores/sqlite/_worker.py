"""A thread that owns one connection and serves an event loop's calls."""

import asyncio
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from midstream.errors import StoreUnavailable
from midstream.hub._stores.sqlite._file import explain, is_busy

T = TypeVar("T")
Scope = TypeVar("Scope")  # what a job is given to work with

_LOCK_WAIT = 2.0  # how long a call waits for another connection's lock
_CALL_WAIT = 5.0  # and for anything at all, such as a disk that has stopped answering
_OPEN_WAIT = 30.0  # opening may read the whole file
_RETRY_PAUSE = 0.001


@dataclass(slots=True)
class Job:
    run: Callable[[Any], Any]
    future: asyncio.Future[None]
    bare: bool
    patience: float = field(default_factory=lambda: time.monotonic() + _LOCK_WAIT)
    served: bool = False
    result: Any = None
    error: Exception | None = None


class Worker(ABC, Generic[Scope]):
    """A subclass's `connect`, `serve` and `tick` run on the thread."""

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.db: sqlite3.Connection
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._stopping = False
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        # A daemon: what it has not committed was promised to nobody.
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)

    @abstractmethod
    def connect(self) -> sqlite3.Connection: ...

    @abstractmethod
    def serve(self, jobs: list[Job]) -> None:
        """Give each job its result or its error. An exception is the error of all the rest."""

    def tick(self) -> float:
        """Do what is due between jobs, and return the seconds until more will be."""
        return 1.0

    async def start(self) -> None:
        self._thread.start()
        await self._submit(lambda _: None, True, _OPEN_WAIT)

    async def stop(self) -> None:
        self._stopping = True
        if self._thread.is_alive():
            self.wake()
            await asyncio.wait([self._stopped], timeout=_CALL_WAIT)

    async def call(self, run: Callable[[Scope], T]) -> T:
        return await self._submit(run, False, _CALL_WAIT)

    async def call_bare(self, run: Callable[[sqlite3.Connection], T]) -> T:
        """Work with the connection outside of any transaction."""
        return await self._submit(run, True, _CALL_WAIT)

    async def _submit(self, run: Callable[[Any], T], bare: bool, timeout: float) -> T:
        if self._stopping:
            raise StoreUnavailable(f"the SQLite store {self.path} is closed")
        job = Job(run, self._loop.create_future(), bare)
        self._queue.put(job)
        timer = self._loop.call_later(timeout, _resolve, job.future)
        try:
            await job.future
        finally:
            timer.cancel()
            job.run = _given_up  # a thread that is stuck must not hold on to the arguments
        if not job.served:
            raise StoreUnavailable(f"the SQLite store {self.path} did not answer in {timeout:g} s")
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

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

    def _main(self) -> None:
        jobs: list[Job] = []
        try:
            while jobs or not (self._loop.is_closed() or (self._stopping and self._queue.empty())):
                pause = self.tick() if hasattr(self, "db") else 1.0
                jobs += self._take(_RETRY_PAUSE if jobs else pause)
                jobs = self._attempt([job for job in jobs if not job.future.done()])
        finally:
            if hasattr(self, "db"):
                self.db.close()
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
        if not jobs:
            return jobs
        try:
            if not hasattr(self, "db"):
                self.db = self.connect()
            for job in jobs:
                if job.bare:
                    self.run_alone(job, self.db)
            if rest := [job for job in jobs if not job.bare]:
                self.serve(rest)
        except Exception as error:
            now = time.monotonic()
            for job in jobs:
                if not job.served and not (is_busy(error) and now < job.patience):
                    job.error, job.served = explain(error, self.path), True
        if served := [job.future for job in jobs if job.served]:
            self.on_loop(_resolve, *served)
        return [job for job in jobs if not job.served]


def _resolve(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _given_up(_: object) -> None:
    """Stands in for the work of a job that nobody waits for."""
