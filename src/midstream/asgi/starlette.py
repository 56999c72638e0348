"""For routes of Starlette and FastAPI, one of which must be installed."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from midstream.asgi.delivery import deliver_body
from midstream.asgi.messages import Receive, Scope, Send, is_event_stream
from midstream.asgi.topics import follow_route, queue_route, source_route
from midstream.formats import announced_format
from midstream.hub import Reply, Status, Topic
from midstream.hub.interface import close_source, off_the_loop, resolved

__all__ = ["ReplyResponse", "follow_topic", "queue_topic", "start_topic"]

Allowed: TypeAlias = Callable[[], Awaitable[object]]

_OF_THE_BODY = frozenset({b"connection", b"content-length", b"transfer-encoding"})


class ReplyResponse(Response):
    """What a route returns to send a `Reply`: `ReplyResponse(await hub.reply(...))`.

    It holds less memory for each reader than a `StreamingResponse`, and lets go of an idle one as
    soon as it leaves. Headers, cookies and `background` can be set as on any response.

    `allowed` makes an open stream follow a logout. It is awaited before each batch of events and
    each heartbeat. Once it is false the reader is dropped, and the stream goes on for the others.
    """

    def __init__(self, reply: Reply, *, allowed: Allowed | None = None) -> None:
        reply.outlet.allowed = allowed
        self.status_code = reply.status
        self.background = None
        self.init_headers(reply.headers)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        await deliver_body(self._reply, scope, receive, send)
        if self.background is not None:
            await self.background()


async def start_topic(
    request: Request,
    topic: Topic,
    source: AsyncIterable[Any] | Response,
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Response:
    """Start the topic's next stream and answer with it, or with 409 while another runs.

    `options` are those of `Topic.start`, whose key is the request's `Idempotency-Key`. `source` may
    also be a streaming response, whose headers are kept and whose `background` follows `on_end`.
    Any response but a 200 with events is returned as it is.
    `location` is the URL of the route that calls `follow_topic`, if that is not this one's.
    `allowed` is that of `ReplyResponse`.
    """
    if not isinstance(source, Response):
        reply = await source_route(topic, request.scope, source, location, **options)
        return ReplyResponse(reply, allowed=allowed)
    if not _is_stream(source):
        return source
    options = _options_for(source, options)
    reply = await source_route(topic, request.scope, _body_of(source), location, **options)
    response = ReplyResponse(reply, allowed=allowed)
    taken = _OF_THE_BODY.union(name for name, _ in response.raw_headers)
    response.raw_headers += [pair for pair in source.raw_headers if pair[0] not in taken]
    return response


async def queue_topic(
    request: Request,
    topic: Topic,
    enqueue: Callable[[str], object],
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Response:
    """As `start_topic`, for a stream that a job will write. `options` are those of `Topic.reserve`.

    `enqueue` gets the stream's id, once however often the request is repeated. A plain function
    runs in a thread. If it raises, so does this, and the stream has failed.
    """
    queue_job = off_the_loop(enqueue, run_in_threadpool)
    reply = await queue_route(topic, request.scope, location, enqueue=queue_job, **options)
    return ReplyResponse(reply, allowed=allowed)


async def follow_topic(
    request: Request, topic: Topic, *, allowed: Allowed | None = None
) -> Response:
    """Answer a `GET` with the stream that it names or the current one, and a `DELETE` by a stop.

    `allowed` is that of `ReplyResponse`.
    """
    return ReplyResponse(await follow_route(topic, request.scope), allowed=allowed)


def _is_stream(response: Response) -> bool:
    """Whether its body is events that are still to come. One with no media type is taken to be."""
    headers = [(b"content-type", b"text/event-stream"), *response.raw_headers]
    is_whole = not hasattr(response, "body_iterator")
    return not is_whole and is_event_stream({"status": response.status_code}, headers)


def _body_of(response: Any) -> AsyncIterable[Any]:
    if isinstance(response, StreamingResponse):
        return response.body_iterator
    from sse_starlette.event import ensure_bytes

    async def encoded() -> AsyncIterator[bytes]:
        try:
            async for item in response.body_iterator:
                yield ensure_bytes(item, response.sep)
        finally:
            await close_source(response.body_iterator)

    return encoded()


def _options_for(response: Response, options: dict[str, Any]) -> dict[str, Any]:
    """A response's `background` belongs after its body, which now outlives the request."""
    announced = announced_format(response.headers)
    options = {"encoded": True, "kind": announced and announced.kind, **options}
    background, on_end = response.background, options.get("on_end")
    if background is None:
        return options

    async def conclude(status: Status) -> None:
        try:
            if on_end is not None:
                await resolved(on_end(status))
        finally:
            await background()

    return {**options, "on_end": conclude}
