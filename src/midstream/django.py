"""A topic's routes for Django, under WSGI or ASGI.

A sync view passes a `SyncHub`'s topic and gets the response. An async view passes a `Hub`'s and
awaits it. Under WSGI the loop of an async view ends with the view, so its streams run on the
background loop as a `SyncHub`'s do. The body is always of the server's own sort, plain under WSGI
and async under ASGI, since Django reads the other sort to its end before it sends any of it.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeAlias, overload

from midstream.asgi import blocking
from midstream.asgi.blocking import Allowed, Route
from midstream.asgi.messages import Scope
from midstream.extras import needs_extra
from midstream.hub import Reply, SyncTopic, Topic
from midstream.hub.interface import Source, background, close_source, off_the_loop, topic_of

with needs_extra("django"):
    from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
    from django.db import connections
    from django.http import HttpRequest, StreamingHttpResponse
    from django.utils import timezone, translation
    from django.utils.asyncio import async_unsafe

__all__ = ["follow_topic", "queue_topic", "start_topic"]

Answer: TypeAlias = StreamingHttpResponse | Awaitable[StreamingHttpResponse]
Enqueue: TypeAlias = Callable[[str], object]


@overload
def start_topic(
    request: HttpRequest, topic: SyncTopic, source: Source, **options: Any
) -> StreamingHttpResponse: ...
@overload
def start_topic(
    request: HttpRequest, topic: Topic, source: Source, **options: Any
) -> Awaitable[StreamingHttpResponse]: ...
def start_topic(
    request: HttpRequest,
    topic: SyncTopic | Topic,
    source: Source,
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Answer:
    """Start the topic's next stream and answer with it, or with 409 while another runs.

    With a `Hub`'s topic, await it. The arguments are as for Starlette, but `source` and the
    callbacks may each be plain or async. The database connections that they open are closed.
    """
    after_the_view = _Surroundings()
    if isinstance(source, AsyncIterable):
        source = _AsyncSource(source, after_the_view)
    if inspect.iscoroutinefunction(on_end := options.get("on_end")):
        options["on_end"] = after_the_view.awaited()(on_end)
    options["on_start"] = _plain(options.get("on_start"))
    route = blocking.starting(source, after_the_view.plain, location, **options)
    return _answer(request, topic, route, allowed)


@overload
def queue_topic(
    request: HttpRequest, topic: SyncTopic, enqueue: Enqueue, **options: Any
) -> StreamingHttpResponse: ...
@overload
def queue_topic(
    request: HttpRequest, topic: Topic, enqueue: Enqueue, **options: Any
) -> Awaitable[StreamingHttpResponse]: ...
def queue_topic(
    request: HttpRequest,
    topic: SyncTopic | Topic,
    enqueue: Enqueue,
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Answer:
    """As `start_topic`, for a stream that a job will write. `enqueue` gets its id, once."""
    return _answer(request, topic, blocking.queueing(_plain(enqueue), location, **options), allowed)


@overload
def follow_topic(
    request: HttpRequest, topic: SyncTopic, *, allowed: Allowed | None = None
) -> StreamingHttpResponse: ...
@overload
def follow_topic(
    request: HttpRequest, topic: Topic, *, allowed: Allowed | None = None
) -> Awaitable[StreamingHttpResponse]: ...
def follow_topic(
    request: HttpRequest, topic: SyncTopic | Topic, *, allowed: Allowed | None = None
) -> Answer:
    """Answer a `GET` with the stream that it names or the current one, and a `DELETE` by a stop."""
    return _answer(request, topic, blocking.following, allowed)


def _answer(
    request: HttpRequest, topic: SyncTopic | Topic, route: Route, allowed: Allowed | None
) -> Answer:
    if isinstance(topic, SyncTopic):
        return _answer_in_background(request, topic_of(topic), route, allowed)
    if _is_asgi(request):
        return _answer_on_this_loop(request, topic, route, allowed)
    return sync_to_async(_answer_in_background)(request, topic, route, allowed)


@async_unsafe("An async view must await a Hub's topic, since a SyncHub's would block its loop.")
def _answer_in_background(
    request: HttpRequest, topic: Topic, route: Route, allowed: Allowed | None
) -> StreamingHttpResponse:
    reply = blocking.run_route(route, topic, _scope_of(request))
    if _is_asgi(request):
        return _response(reply, _asgi_body(reply, background().relay(reply.body), allowed))
    return _response(reply, _wsgi_body(reply, allowed))


async def _answer_on_this_loop(
    request: HttpRequest, topic: Topic, route: Route, allowed: Allowed | None
) -> StreamingHttpResponse:
    answering = asyncio.create_task(route(topic, _scope_of(request), _in_request_thread))
    try:
        reply = await asyncio.shield(answering)
    except asyncio.CancelledError:
        # Django cancels the view of a client that is cut, which will come back for its stream.
        await asyncio.wait([answering])
        raise
    return _response(reply, _asgi_body(reply, reply.body, allowed))


def _response(reply: Reply, body: Any) -> StreamingHttpResponse:
    # GZipMiddleware, which holds bytes back, leaves alone a response that names its encoding.
    headers = {**reply.headers, "Content-Encoding": "identity"}
    return StreamingHttpResponse(body, status=reply.status, headers=headers)


def _wsgi_body(reply: Reply, allowed: Allowed | None) -> Generator[bytes, None, None]:
    _release_connections()
    yield from blocking.wsgi_body(reply, _plain(allowed))


async def _asgi_body(
    reply: Reply, chunks: AsyncGenerator[bytes, None], allowed: Allowed | None
) -> AsyncGenerator[bytes, None]:
    await sync_to_async(_release_connections)()
    reply.outlet.allowed = off_the_loop(_plain(allowed), _in_request_thread)
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk


def _release_connections() -> None:
    """Django does this after the response, so every open stream would hold a connection."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # as it is in a TestCase
            connection.close_if_unusable_or_obsolete()


def _is_asgi(request: HttpRequest) -> bool:
    return hasattr(request, "scope")  # which also sees through a wrapper of the request


def _scope_of(request: HttpRequest) -> Scope:
    if _is_asgi(request):
        return request.scope  # type: ignore[attr-defined, no-any-return]
    query = request.META.get("QUERY_STRING", "").encode("latin-1")
    return blocking.scope_of(request.method or "GET", query, request.headers.items())


def _in_request_thread(function: Callable[[], object]) -> Awaitable[object]:
    return sync_to_async(function)()


def _plain(callback: Any) -> Any:
    """A callback for the request's thread, to which Django then brings an async one's queries."""
    if inspect.iscoroutinefunction(callback):
        return lambda *arguments: async_to_sync(callback)(*arguments)
    return callback


class _Surroundings:
    """What code that outlives a view needs: its language and time zone, and its own connections."""

    def __init__(self) -> None:
        self._language = translation.get_language()
        self._zone = timezone.get_current_timezone()

    @contextmanager
    def plain(self) -> Generator[None, None, None]:
        try:
            with translation.override(self._language), timezone.override(self._zone):
                yield
        finally:
            connections.close_all()

    @asynccontextmanager
    async def awaited(self) -> AsyncGenerator[None, None]:
        """Async queries need a thread, and the request's does not outlive the request."""
        thread = ThreadPoolExecutor(1, "midstream queries")
        try:
            async with ThreadSensitiveContext(executor=thread):
                with translation.override(self._language), timezone.override(self._zone):
                    yield
        finally:
            with suppress(RuntimeError):  # the interpreter is exiting
                thread.submit(connections.close_all)
            thread.shutdown(wait=False)


class _AsyncSource:
    """An async source that is read and closed in a view's surroundings."""

    def __init__(self, source: AsyncIterable[Any], surroundings: _Surroundings) -> None:
        self._source: AsyncIterable[Any] | None = source
        self._surroundings = surroundings

    async def __aiter__(self) -> AsyncGenerator[Any, None]:
        assert self._source is not None
        async with self._surroundings.awaited():
            items = aiter(self._source)
            try:
                async for item in items:
                    yield item
            finally:
                if items is not self._source:
                    await close_source(items)
                await self.aclose()

    async def aclose(self) -> None:
        source, self._source = self._source, None
        await close_source(source)
