"""For routes of Starlette and FastAPI, one of which must be installed."""

from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from midstream.asgi.delivery import deliver_body
from midstream.asgi.messages import Receive, Scope, Send
from midstream.asgi.topics import follow_route, queue_route, source_route
from midstream.formats import announced_format
from midstream.hub import Reply, Topic
from midstream.hub.interface import off_the_loop

__all__ = ["ReplyResponse", "follow_topic", "queue_topic", "start_topic"]

Allowed: TypeAlias = Callable[[], Awaitable[object]]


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
    also be the response that an agent framework makes; one that is no stream is returned as it is.
    `location` is the URL of the route that calls `follow_topic`, if that is not this one's.
    `allowed` is that of `ReplyResponse`.
    """
    if isinstance(source, StreamingResponse):
        announced = announced_format(source.headers)
        options = {"encoded": True, "kind": announced and announced.kind, **options}
        source = source.body_iterator
    elif isinstance(source, Response):
        return source
    reply = await source_route(topic, request.scope, source, location, **options)
    return ReplyResponse(reply, allowed=allowed)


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
