"""Starting a server: its store, its socket and its workers."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.server._logs import configure_logging
from midstream.server._service import make_hub
from midstream.server._supervisor import Supervisor
from midstream.server._worker import Worker, WorkerStage
from midstream.server.settings import CannotServe, ServerSettings

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LONGEST_TCP_TIMEOUT_MS = 2**31 - 1


def serve(settings: ServerSettings, on_ready: Callable[[str], object]) -> None:
    """Serve until SIGTERM or SIGINT, and call `on_ready` with the URL. Raises `CannotServe`."""
    configure_logging(settings)
    _raise_file_limit()
    with _listen(settings) as listener:
        try:
            asyncio.run(_try_store(settings))
        except (InvalidStore, StoreUnavailable) as error:
            raise CannotServe(f"cannot use the store: {error}") from None
        ready = partial(on_ready, _url(listener))
        if settings.workers == 1:
            Worker(settings, lambda stage: stage is WorkerStage.READY and ready()).run(listener)
        else:
            Supervisor(settings, listener).run(ready)


async def _try_store(settings: ServerSettings) -> None:
    async with make_hub(settings):
        pass


def _listen(settings: ServerSettings) -> socket.socket:
    host = settings.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, settings.port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else "no such host"
        raise CannotServe(f"cannot listen on {host!r}, port {settings.port}: {reason}") from None
    if sys.platform == "linux":
        # Closing waits for unsent bytes, so a reader that accepts none would keep its socket.
        timeout = min(int(settings.limits.stall_timeout * 1000) + 1000, _LONGEST_TCP_TIMEOUT_MS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
    return listener


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = _WILDCARDS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _raise_file_limit() -> None:
    """A relayed stream takes two sockets, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        _, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest, highest))
