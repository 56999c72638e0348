"""One process that serves, and how it shuts down."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub.interface import session_of, wait_until
from midstream.server._guard import is_loopback
from midstream.server._service import Service
from midstream.server.settings import ServerSettings

logger = logging.getLogger("midstream.server")

# Longer than proxies and SDKs keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE = 75
_TICKS_PER_SECOND = 10  # uvicorn's
# What readers get to take their last events, before and after the hub is closed.
_LAST_WORDS = 0.5
# The most that a shutdown adds to the grace period, when the store does not answer.
SHUTDOWN_MARGIN = 30


class Overseer:
    """Whom a worker reports to. This one has no other workers to mind."""

    def __init__(self, ready: Callable[[], object]) -> None:
        self.ready = ready

    def drained(self) -> None:
        """The worker writes no more streams."""

    def is_gone(self) -> bool:
        return False

    def may_leave(self) -> bool:
        """Whether no other worker still writes a stream that is read here."""
        return True


def run_worker(settings: ServerSettings, listener: socket.socket, overseer: Overseer) -> None:
    """Serve until SIGTERM or SIGINT."""
    _Worker(settings, overseer).run([listener])


class _Worker(uvicorn.Server):
    _service: Service

    def __init__(self, settings: ServerSettings, overseer: Overseer) -> None:
        config = uvicorn.Config(
            lambda: self._service.app,
            factory=True,
            interface="asgi3",
            lifespan="off",
            ws="none",
            workers=1,
            log_config=None,
            access_log=settings.access_log,
            proxy_headers=False,
            server_header=False,  # the upstream's pass through
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._settings = settings
        self._overseer = overseer
        self._interrupts = 0

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        self._service = Service(self._settings, public=not is_loopback(sockets[0].getsockname()[0]))
        # A worker that starts while the store is down opens it later, and is unhealthy till then.
        with suppress(StoreUnavailable, InvalidStore):
            await session_of(self._service.hub)
        try:
            await super().serve(sockets)
        finally:
            await self._service.hub.close()  # again, since a late request may have reopened it

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # spares every later collection the modules' objects
        self._overseer.ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._service.metrics.count_tasks()
        return await super().on_tick(counter) or self._overseer.is_gone()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's would raise the signal again at the end, and the status would not be 0.
        self.should_exit = True
        self._interrupts += sig == signal.SIGINT

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn stops listening, and then waits for the open responses, which `_drain` ends.
        await asyncio.gather(super().shutdown(sockets), self._drain())

    async def _drain(self) -> None:
        service, grace = self._service, self._settings.grace
        connections = self.server_state.connections
        if service.busy:
            logger.info("Waiting up to %g s for running answers; Ctrl+C again fails them", grace)
        await wait_until(lambda: not service.busy or self._interrupts > 1, grace)
        await service.stop_answering()
        self._overseer.drained()
        longest = grace + SHUTDOWN_MARGIN
        await wait_until(lambda: not connections or self._overseer.may_leave(), longest)
        await wait_until(lambda: not connections, _LAST_WORDS)
        await service.hub.close()
        await wait_until(lambda: not connections, _LAST_WORDS)
        for connection in list(connections):
            assert connection.transport is not None
            connection.transport.abort()
