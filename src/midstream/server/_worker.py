"""One process that serves, and how it shuts down."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum, auto
from time import monotonic

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub.interface import session_of, wait_until
from midstream.server._guard import is_loopback
from midstream.server._inbound import HttpServer
from midstream.server._logs import log_access
from midstream.server._service import Service
from midstream.server.settings import ServerSettings

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

logger = logging.getLogger("midstream.server")

_TICK = 0.1
_COUNT_TASKS_EVERY = 1.0
# With Python's own number, a crowd of new readers would have all the others walked again and again.
_OBJECTS_PER_COLLECTION = 10_000
# What readers get to take their last events, before and after the hub is closed.
_LAST_WORDS = 0.5
# The most that a shutdown adds to the grace period, when the store does not answer.
SHUTDOWN_MARGIN = 30


class WorkerStage(StrEnum):
    STARTING = auto()
    READY = auto()
    DRAINING = auto()  # it takes no more connections
    DRAINED = auto()  # it writes no more streams
    DEAD = auto()


class Worker:
    """Serves until SIGTERM or SIGINT, and calls `report` with each stage that it reaches.

    One of several has `is_released`, which says that its supervisor is done with it or gone.
    Until then it keeps its readers, who may follow a stream that another worker writes.
    """

    def __init__(
        self,
        settings: ServerSettings,
        report: Callable[[WorkerStage], object],
        is_released: Callable[[], bool] | None = None,
    ) -> None:
        self._settings = settings
        self._report = report
        self._is_released = is_released
        self._signals: list[int] = []

    def run(self, listener: socket.socket) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        settings = self._settings
        service = Service(settings, public=not is_loopback(listener.getsockname()[0]))
        server = HttpServer(service.app, settings.limits.stall_timeout, log_access)
        # A worker that starts while the store is down opens it later, and is unhealthy till then.
        with suppress(StoreUnavailable, InvalidStore):
            await session_of(service.hub)
        try:
            await server.start(listener)
            gc.freeze()  # spares every later collection the modules' objects
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            self._report(WorkerStage.READY)
            await self._until_told_to_stop(service)
            await self._drain(service, server)
        finally:
            await service.hub.close()  # again, since a late request may have reopened it

    async def _until_told_to_stop(self, service: Service) -> None:
        counted_at = 0.0
        while not (self._signals or (self._is_released and self._is_released())):
            if monotonic() >= counted_at + _COUNT_TASKS_EVERY:
                counted_at = monotonic()
                service.metrics.count_tasks()
            await asyncio.sleep(_TICK)

    async def _drain(self, service: Service, server: HttpServer) -> None:
        grace, connections = self._settings.grace, server.connections
        server.close()
        self._report(WorkerStage.DRAINING)
        if service.busy:
            logger.info("Waiting up to %g s for running answers; Ctrl+C again fails them", grace)
        await wait_until(lambda: not service.busy or self._signals.count(signal.SIGINT) > 1, grace)
        await service.stop_answering()
        self._report(WorkerStage.DRAINED)
        if (is_released := self._is_released) is not None:
            await wait_until(lambda: not connections or is_released(), grace + SHUTDOWN_MARGIN)
        await wait_until(lambda: not connections, _LAST_WORDS)
        await service.hub.close()
        await wait_until(lambda: not connections, _LAST_WORDS)
        server.abort()
        await wait_until(lambda: not server.tasks, _LAST_WORDS)
