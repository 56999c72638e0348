"""What the page asks of the server. A stream is named by `?id=`, since an id may hold anything."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from midstream.asgi.delivery import deliver
from midstream.asgi.messages import App
from midstream.formats import Audience
from midstream.hub import Hub, Reply
from midstream.hub.interface import REFUSABLE, Stream, describe, session_of
from midstream.server._health import PROBE_PREFIX
from midstream.server._http import error_response
from midstream.server._replay import SAMPLE
from midstream.server.console._history import raw_events
from midstream.server.console._page import HEADERS
from midstream.server.console._updates import updates_reply
from midstream.sse import Event, decode

_MOST_STREAMS = 100
_MOST_EVENTS = 100
# Slow enough to leave time for cutting the connection.
_SAMPLE_INTERVAL = 0.08

_Handler = Callable[[Hub, Request], Awaitable[App]]


def api_routes(hub: Hub) -> list[Route]:
    """The routes under `/api`, for the caller to put behind the token."""
    handlers: list[tuple[str, str, _Handler]] = [
        ("GET", "streams", _list),
        ("GET", "status", _status),
        ("GET", "updates", _updates),
        ("GET", "events", _events),
        ("GET", "recording", _recording),
        ("POST", "cancel", _cancel),
        ("POST", "sample", _start_sample),
    ]
    return [
        Route(f"/api/{name}", partial(_answer, handler, hub), methods=[method])
        for method, name, handler in handlers
    ]


async def _answer(handler: _Handler, hub: Hub, request: Request) -> App:
    try:
        return await handler(hub, request)
    except REFUSABLE as error:
        return error_response(*describe(error))


async def _list(hub: Hub, request: Request) -> App:
    newest = await hub.streams(_MOST_STREAMS + 1)
    streams = [
        replace(status, resumes=())  # the list does not show them, and they may be many
        for status in newest[:_MOST_STREAMS]
        if not status.stream_id.startswith(PROBE_PREFIX)
    ]
    return _json({"now": time(), "streams": streams, "more": len(newest) > _MOST_STREAMS})


async def _status(hub: Hub, request: Request) -> App:
    return _json({"now": time(), "stream": await hub.status(_stream_id(request))})


async def _updates(hub: Hub, request: Request) -> App:
    stream = await _stream(hub, request)
    # Starlette takes a header for Latin-1, while an id is UTF-8.
    last_id = request.headers.get("last-event-id", "").encode("latin-1").decode(errors="replace")
    seq = stream.position(last_id) if last_id else stream.record.first
    return _streamed(updates_reply(stream, stream.record.next if seq is None else seq))


async def _events(hub: Hub, request: Request) -> App:
    try:
        start = int(request.query_params.get("start", 0))
        stop = int(request.query_params.get("stop", start + _MOST_EVENTS))
    except ValueError:
        return error_response(400, "invalid_range", "start and stop must be whole numbers.")
    stream = await _stream(hub, request)
    return _json({"events": await raw_events(stream, start, min(stop, start + _MOST_EVENTS))})


async def _recording(hub: Hub, request: Request) -> App:
    stream = await _stream(hub, request)
    return _streamed(stream.reply(stream.record.first, Audience()))


async def _cancel(hub: Hub, request: Request) -> App:
    await hub.cancel(_stream_id(request))
    return await _status(hub, request)


async def _start_sample(hub: Hub, request: Request) -> App:
    return _json({"stream_id": await hub.start(_sample())})


async def _sample() -> AsyncIterator[Event]:
    for event in decode([SAMPLE.read_bytes()]):
        yield event
        await asyncio.sleep(_SAMPLE_INTERVAL)


def _stream_id(request: Request) -> str:
    return request.query_params.get("id", "")


async def _stream(hub: Hub, request: Request) -> Stream:
    return await (await session_of(hub)).stream(_stream_id(request))


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), 200, HEADERS, "application/json")


def _streamed(reply: Reply) -> App:
    reply.headers.update(HEADERS)
    return partial(deliver, reply)
