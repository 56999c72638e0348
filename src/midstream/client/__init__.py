"""Drop-in httpx2 clients that resume cut streams."""

from midstream.extras import needs_extra

with needs_extra("client"):
    from midstream.client._clients import AsyncClient, Client
    from midstream.client._errors import NotAnEventStream, ResumeFailed
    from midstream.client._events import AsyncEventStream, EventStream
    from midstream.client._http import location
    from midstream.client._policy import Reconnect

__all__ = [
    "AsyncClient",
    "AsyncEventStream",
    "Client",
    "EventStream",
    "NotAnEventStream",
    "Reconnect",
    "ResumeFailed",
    "location",
]
