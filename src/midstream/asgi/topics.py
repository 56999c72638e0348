"""A topic's two routes, for the adapter of any framework.

Each takes the request as an ASGI scope, of which it reads only `method`, `query_string` and
`headers`, and gives the whole answer.
"""

from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import quote

from midstream.asgi import messages
from midstream.asgi.messages import Scope, as_text, find_target, header, headers_of
from midstream.errors import InvalidStore, StoreUnavailable, StreamExists
from midstream.hub import Reply, Topic
from midstream.hub.interface import close_source, describe, error_reply, plain_reply
from midstream.sse import wire


def _key_of(scope: Scope) -> str | None:
    return header(scope, b"idempotency-key") or None


def _is_resume(scope: Scope) -> bool:
    """Whether the request names a stream, as it does when a client repeats its POST to resume."""
    return find_target(scope) is not None


async def _serve_new(
    topic: Topic, scope: Scope, start: Callable[[], Awaitable[str]], location: str | None
) -> Reply:
    """Await `start`, which starts or reserves the topic's stream, and serve that.

    `location` is the URL of the route for `GET` and `DELETE`, if it is not the request's own.
    """
    if _is_resume(scope):
        return await follow_route(topic, scope, location)
    try:
        stream_id = await start()
    except StreamExists:
        reply = error_reply(409, "stream_exists", "Another answer is still running.")
        reply.headers["X-Should-Retry"] = "false"  # or the SDKs would ask again
        return reply
    except (StoreUnavailable, InvalidStore) as error:
        return error_reply(*describe(error))
    reply = await topic.reply(stream_id=stream_id, headers=_reader_headers(scope))
    return _relocated(reply, scope, location)


async def source_route(
    topic: Topic, scope: Scope, source: AsyncIterable[Any], location: str | None, **options: Any
) -> Reply:
    """Start the topic's next stream and serve it. `options` are those of `Topic.start`."""
    if _is_resume(scope):
        await close_source(source)
    start = partial(topic.start, source, **{"idempotency_key": _key_of(scope), **options})
    return await _serve_new(topic, scope, start, location)


async def queue_route(topic: Topic, scope: Scope, location: str | None, **options: Any) -> Reply:
    """Reserve the topic's next stream and serve it. `options` are those of `Topic.reserve`."""
    reserve = partial(topic.reserve, **{"idempotency_key": _key_of(scope), **options})
    return await _serve_new(topic, scope, reserve, location)


async def follow_route(topic: Topic, scope: Scope, location: str | None = None) -> Reply:
    """Cancel on `DELETE`, and else serve the stream that the request names or the current one."""
    target = find_target(scope)
    stream_id = target.stream_id if target and target.stream_id != wire.BY_KEY else None
    if scope["method"] == "DELETE" or messages.stops_by_key(scope):
        try:
            await topic.cancel(stream_id, idempotency_key=_key_of(scope))
        except (StoreUnavailable, InvalidStore) as error:
            return error_reply(*describe(error))
        return plain_reply(204)
    sent_at = messages.sent_at(scope)
    reply = await topic.reply(
        target.last_event_id if target else header(scope, b"last-event-id"),
        stream_id=stream_id,
        idempotency_key=_key_of(scope),
        age=None if sent_at is None else monotonic() - sent_at,
        headers=_reader_headers(scope),
    )
    return _relocated(reply, scope, location)


def _reader_headers(scope: Scope) -> dict[str, str]:
    """An `EventSource` can only GET, and looks nothing up, so any other request shows none."""
    headers = as_text(headers_of(scope))
    if scope["method"] != "GET" or _key_of(scope):
        headers.pop("sec-fetch-mode", None)
        headers.pop("user-agent", None)
    return headers


def _relocated(reply: Reply, scope: Scope, location: str | None) -> Reply:
    """Put the route's own path and query before the stream's id in a reply's location."""
    if reference := reply.headers.get(wire.LOCATION_HEADER):
        path, _, own_query = (location or "").partition("?")
        query = scope.get("query_string", b"") if location is None else own_query.encode()
        stream_id = reference.rpartition("=")[2]
        path = quote(path, safe="%/:@!$&'()*+,;=")
        reply.headers[wire.LOCATION_HEADER] = path + messages.location(query, stream_id)
    return reply
