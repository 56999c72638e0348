"""What the page asks of the server. A stream is named by `?id=`, since an id may hold anything."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import time
from typing import Annotated, TypeAlias

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from midstream.asgi.delivery import deliver
from midstream.asgi.messages import App
from midstream.hub import Hub, Reply, State
from midstream.hub.interface import REFUSABLE, Stream, describe, session_of
from midstream.server._http import error_response
from midstream.server._replay import SAMPLE
from midstream.server.console._events import raw_events, recording
from midstream.server.console._listing import Listing, Query
from midstream.server.console._page import HEADERS
from midstream.server.console._updates import to_json, updates_reply
from midstream.sse import Event, decode

_MOST_EVENTS = 100
# Slow enough to leave time for cutting the connection.
_SAMPLE_INTERVAL = 0.08

_Handler: TypeAlias = Callable[[Request], Awaitable[App]]
_Time: TypeAlias = Annotated[float, msgspec.Meta(ge=0, lt=1e10)]

_decode_place = msgspec.json.Decoder(tuple[_Time, str] | None).decode


def api_routes(hub: Hub) -> list[Route]:
    """The routes under `/api`, for the caller to put behind the token."""
    api = _Api(hub)
    reads = api.streams, api.flawed, api.status, api.updates, api.events, api.recording
    return [
        Route(f"/api/{handler.__name__}", partial(_answer, handler), methods=[method])
        for method, handlers in [("GET", reads), ("POST", (api.cancel, api.sample))]
        for handler in handlers
    ]


async def _answer(handler: _Handler, request: Request) -> App:
    try:
        return await handler(request)
    except REFUSABLE as error:
        return error_response(*describe(error))
    except msgspec.DecodeError as error:
        return error_response(400, "invalid_query", f"The query is malformed: {error}")


class _Api:
    """Each public method answers the route of its name."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._listing = Listing(hub)

    async def streams(self, request: Request) -> App:
        return _json(**await self._listing.page(_query(request)))

    async def flawed(self, request: Request) -> App:
        return _json(**await self._listing.flawed(_query(request)))

    async def status(self, request: Request) -> App:
        status = await self._hub.status(_stream_id(request))
        resumes = {"resumes": status.resumes, "resume_count": status.resume_count}
        return _json(stream=await self._listing.row(status) | resumes)

    async def updates(self, request: Request) -> App:
        stream = await self._stream(request)
        # Starlette takes a header for Latin-1, while an id is UTF-8.
        header = request.headers.get("last-event-id", "")
        last_id = header.encode("latin-1").decode(errors="replace")
        live = "once" not in request.query_params
        return _streamed(updates_reply(self._hub, stream, last_id, live=live))

    async def events(self, request: Request) -> App:
        try:
            start = int(request.query_params.get("start", 0))
            stop = int(request.query_params.get("stop", start + _MOST_EVENTS))
        except ValueError:
            return error_response(400, "invalid_range", "start and stop must be whole numbers.")
        stream = await self._stream(request)
        return _json(events=await raw_events(stream, start, min(stop, start + _MOST_EVENTS)))

    async def recording(self, request: Request) -> App:
        return _streamed(recording(await self._stream(request)))

    async def cancel(self, request: Request) -> App:
        await self._hub.cancel(_stream_id(request))
        return await self.status(request)

    async def sample(self, request: Request) -> App:
        return _json(stream_id=await self._hub.start(_sample()))

    async def _stream(self, request: Request) -> Stream:
        return await (await session_of(self._hub)).stream(_stream_id(request))


async def _sample() -> AsyncIterator[Event]:
    for event in decode([SAMPLE.read_bytes()]):
        yield event
        await asyncio.sleep(_SAMPLE_INTERVAL)


def _stream_id(request: Request) -> str:
    return request.query_params.get("id", "")


def _query(request: Request) -> Query:
    given = request.query_params
    state = msgspec.convert(given["state"], State) if given.get("state") else None
    return Query(state, given.get("search", ""), _decode_place(given.get("before", "null")))


def _json(**members: object) -> Response:
    """With the server's time, by which the page tells ages."""
    return Response(to_json({"now": time(), **members}), 200, HEADERS, "application/json")


def _streamed(reply: Reply) -> App:
    reply.headers.update(HEADERS)
    return partial(deliver, reply)
