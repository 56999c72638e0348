"""Drop-in httpx2 clients that resume cut streams."""

from midstream.extras import needs_extra

with needs_extra("client"):
    from midstream.client._clients import AsyncClient, Client
    from midstream.client._errors import AnswerTruncated, NotAnEventStream, ResumeFailed
    from midstream.client._events import AsyncEventStream, EventStream
    from midstream.client._httpx import location
    from midstream.client.policy import Reconnect

__all__ = [
    "AnswerTruncated",
    "AsyncClient",
    "AsyncEventStream",
    "Client",
    "EventStream",
    "NotAnEventStream",
    "Reconnect",
    "ResumeFailed",
    "location",
]
