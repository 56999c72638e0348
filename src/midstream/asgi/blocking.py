"""What the adapters of Django and Flask share: a topic's routes for apps whose code blocks."""

from collections.abc import Callable, Coroutine, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from midstream.asgi.messages import Scope
from midstream.asgi.topics import follow_route, queue_route, source_route
from midstream.hub import Reply, Topic
from midstream.hub.interface import (
    Around,
    Caller,
    Elsewhere,
    Source,
    as_source,
    in_new_thread,
    off_the_loop,
)

# Its last argument runs a plain function in the thread of the request.
Route: TypeAlias = Callable[[Topic, Scope, Elsewhere], Coroutine[Any, Any, Reply]]
Allowed: TypeAlias = Callable[[], object]


def scope_of(method: str, query: bytes, headers: Iterable[tuple[str, str]]) -> Scope:
    """A request as the routes read it, from headers as WSGI gives them."""
    pairs = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    return {"method": method, "query_string": query, "headers": pairs}


def starting(source: Source, around: Around, location: str | None, **options: Any) -> Route:
    """The route that starts a stream. Its source and its `on_end` run inside `around`."""
    items = as_source(source, options.get("encoded", False), around)
    on_start = options.pop("on_start", None)
    on_end = off_the_loop(options.pop("on_end", None), partial(in_new_thread, around=around))
    return lambda topic, scope, here: source_route(
        topic,
        scope,
        items,
        location,
        on_start=off_the_loop(on_start, here),
        on_end=on_end,
        **options,
    )


def queueing(enqueue: Callable[[str], object], location: str | None, **options: Any) -> Route:
    return lambda topic, scope, here: queue_route(
        topic, scope, location, enqueue=off_the_loop(enqueue, here), **options
    )


def following(topic: Topic, scope: Scope, _: Elsewhere) -> Coroutine[Any, Any, Reply]:
    return follow_route(topic, scope)


def run_route(route: Route, topic: Topic, scope: Scope) -> Reply:
    """Answer on the background loop, to which the reply's body then belongs."""
    caller = Caller()
    return caller.run(route(topic, scope, caller.call))


def wsgi_body(reply: Reply, allowed: Allowed | None) -> Generator[bytes, None, None]:
    """The body of `run_route`'s reply. It raises for a dropped reader, so the server cuts it."""
    caller = Caller()
    reply.outlet.allowed = off_the_loop(allowed, caller.call)
    yield b""  # the server holds the headers back until the first item, which may be far off
    with closing(caller.iterate(reply.body)) as chunks:
        yield from chunks
