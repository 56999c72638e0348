"""Several workers on one listening socket.

Each worker reports its stages through a pipe. The supervisor only ever closes its end, or dies,
and either releases the worker.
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
from midstream.server._worker import SHUTDOWN_MARGIN, Worker, WorkerStage
from midstream.server.settings import CannotServe, ServerSettings

logger = logging.getLogger("midstream.server")

_POLL = 0.05
_RESTART_INTERVAL = 1.0


def _work(settings: ServerSettings, listener: socket.socket, pipe: Connection) -> None:
    def report(stage: WorkerStage) -> None:
        with suppress(OSError):
            pipe.send(stage)

    configure_logging(settings)
    Worker(settings, report, is_released=pipe.poll).run(listener)


class _Child:
    """The supervisor's view of a worker."""

    def __init__(self, settings: ServerSettings, listener: socket.socket) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(settings, listener, theirs))
        self.process.start()
        theirs.close()
        self.started_at = monotonic()
        self.stage = WorkerStage.STARTING
        self.is_replaced = False

    def update(self) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.stage = self.pipe.recv()
                logger.info("Worker %d is %s", self.process.pid, self.stage)
        if self.stage is not WorkerStage.DEAD and not self.process.is_alive():
            self.stage = WorkerStage.DEAD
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
                    self._replace_leavers()
            finally:
                self._stop()

    def _on_signal(self, *_: object) -> None:
        self._stopping = True

    def _start(self) -> None:
        for _ in range(self._settings.workers):
            self._children.append(_Child(self._settings, self._listener))
        while (stages := self._stages()) != {WorkerStage.READY} and not self._stopping:
            if WorkerStage.DEAD in stages:
                raise CannotServe("a worker died as it started")

    def _replace_leavers(self) -> None:
        """A worker that alone was told to stop is replaced at once, while it drains."""
        self._stages()
        for child in list(self._children):
            if child.stage is WorkerStage.DRAINED:
                child.pipe.close()
            if child.stage in (WorkerStage.STARTING, WorkerStage.READY) or self._stopping:
                continue
            has_crashed = child.stage is WorkerStage.DEAD and not child.is_replaced
            if has_crashed and monotonic() < child.started_at + _RESTART_INTERVAL:
                continue
            if not child.is_replaced:
                child.is_replaced = True
                self._children.append(_Child(self._settings, self._listener))
            if child.stage is WorkerStage.DEAD:
                self._children.remove(child)

    def _stop(self) -> None:
        self._listener.close()
        for child in self._children:
            child.process.terminate()
        deadline = monotonic() + self._settings.grace + SHUTDOWN_MARGIN
        # A worker's readers may follow another's streams, so none is let go before all are done.
        while (
            not self._stages() <= {WorkerStage.DRAINED, WorkerStage.DEAD} and monotonic() < deadline
        ):
            pass
        for child in self._children:
            child.pipe.close()
        for child in self._children:
            child.process.join(max(0, deadline - monotonic()))
            child.process.kill()

    def _stages(self) -> set[WorkerStage]:
        """The workers' stages, after a short wait."""
        wait(
            [
                child.process.sentinel
                for child in self._children
                if child.stage is not WorkerStage.DEAD
            ],
            _POLL,
        )
        for child in self._children:
            child.update()
        return {child.stage for child in self._children}
