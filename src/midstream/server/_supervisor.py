"""Several workers on one listening socket.

uvicorn's own supervisor cannot run another server class, and does not tell of a worker's death.
"""

import logging
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from time import monotonic

from prometheus_client.multiprocess import mark_process_dead

from midstream.server._logs import configure_logging
from midstream.server._metrics import SHARED_DIRECTORY
from midstream.server._worker import SHUTDOWN_MARGIN, Overseer, run_worker
from midstream.server.settings import CannotServe, ServerSettings

logger = logging.getLogger("midstream.server")

_POLL = 0.05
_RESTART_INTERVAL = 1.0


class _Link(Overseer):
    """A worker's end of its pipe. The supervisor only ever closes the other, or dies."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(lambda: self._report("ready"))
        self._pipe = pipe

    def drained(self) -> None:
        self._report("drained")

    def is_gone(self) -> bool:
        return self._pipe.poll()

    may_leave = is_gone

    def _report(self, stage: str) -> None:
        with suppress(OSError):
            self._pipe.send(stage)


def _work(settings: ServerSettings, listener: socket.socket, pipe: Connection) -> None:
    configure_logging(settings)
    run_worker(settings, listener, _Link(pipe))


class _Child:
    """The supervisor's view of a worker: its stage is starting, ready, drained or dead."""

    def __init__(self, settings: ServerSettings, listener: socket.socket) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(settings, listener, theirs))
        self.process.start()
        theirs.close()
        self.started_at = monotonic()
        self.stage = "starting"

    def update(self) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.stage = self.pipe.recv()
                logger.info("Worker %d is %s", self.process.pid, self.stage)
        if self.stage != "dead" and not self.process.is_alive():
            self.stage = "dead"
            self.pipe.close()
            mark_process_dead(self.process.pid)  # type: ignore[no-untyped-call]
            if self.process.exitcode:
                logger.error("Worker %d died (%d)", self.process.pid, self.process.exitcode)


class Supervisor:
    """Keeps `settings.workers` processes running until SIGTERM or SIGINT."""

    def __init__(self, settings: ServerSettings, listener: socket.socket) -> None:
        self._settings = settings
        self._listener = listener
        self._children: list[_Child] = []
        self._stopping = False

    def run(self, ready: Callable[[], object]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        with TemporaryDirectory(prefix="midstream-metrics-", ignore_cleanup_errors=True) as shared:
            os.environ[SHARED_DIRECTORY] = shared
            try:
                self._start()
                if not self._stopping:
                    ready()
                while not self._stopping:
                    self._replace_the_dead()
            finally:
                self._stop()

    def _on_signal(self, *_: object) -> None:
        self._stopping = True

    def _start(self) -> None:
        for _ in range(self._settings.workers):
            self._children.append(_Child(self._settings, self._listener))
        while (stages := self._stages()) != {"ready"} and not self._stopping:
            if "dead" in stages:
                raise CannotServe("a worker died as it started")

    def _replace_the_dead(self) -> None:
        self._stages()
        for index, child in enumerate(self._children):
            if child.stage == "drained":  # it alone was told to stop
                child.pipe.close()
            elif child.stage == "dead" and monotonic() > child.started_at + _RESTART_INTERVAL:
                self._children[index] = _Child(self._settings, self._listener)

    def _stop(self) -> None:
        self._listener.close()
        for child in self._children:
            child.process.terminate()
        deadline = monotonic() + self._settings.grace + SHUTDOWN_MARGIN
        # A worker's readers may follow another's streams, so none is let go before all are done.
        while not self._stages() <= {"drained", "dead"} and monotonic() < deadline:
            pass
        for child in self._children:
            child.pipe.close()
        for child in self._children:
            child.process.join(max(0, deadline - monotonic()))
            child.process.kill()

    def _stages(self) -> set[str]:
        """The workers' stages, after a short wait."""
        wait([child.process.sentinel for child in self._children if child.stage != "dead"], _POLL)
        for child in self._children:
            child.update()
        return {child.stage for child in self._children}
