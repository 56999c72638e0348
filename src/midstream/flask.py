"""A topic's routes for Flask, which must be installed."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from flask import Request, Response, current_app

from midstream.asgi import blocking
from midstream.asgi.blocking import Allowed, Route
from midstream.hub import SyncTopic
from midstream.hub.interface import Source, topic_of

__all__ = ["follow_topic", "queue_topic", "start_topic"]


def start_topic(
    request: Request,
    topic: SyncTopic,
    source: Source,
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Response:
    """Start the topic's next stream and answer with it, or with 409 while another runs.

    The arguments are as for Starlette. `source` and `on_end` each run in a thread of their own,
    with a new application context that is torn down after them.
    """
    route = blocking.starting(source, current_app.app_context, location, **options)
    return _answer(request, topic, route, allowed)


def queue_topic(
    request: Request,
    topic: SyncTopic,
    enqueue: Callable[[str], object],
    *,
    location: str | None = None,
    allowed: Allowed | None = None,
    **options: Any,
) -> Response:
    """As `start_topic`, for a stream that a job will write. `enqueue` gets its id, once."""
    return _answer(request, topic, blocking.queueing(enqueue, location, **options), allowed)


def follow_topic(request: Request, topic: SyncTopic, *, allowed: Allowed | None = None) -> Response:
    """Answer a `GET` with the stream that it names or the current one, and a `DELETE` by a stop."""
    return _answer(request, topic, blocking.following, allowed)


def _answer(request: Request, topic: SyncTopic, route: Route, allowed: Allowed | None) -> Response:
    scope = blocking.scope_of(request.method, request.query_string, request.headers.items())
    reply = blocking.run_route(route, topic_of(topic), scope)
    body = blocking.wsgi_body(reply, allowed and _after_the_view(allowed))
    return current_app.response_class(body, reply.status, reply.headers)


def _after_the_view(allowed: Allowed) -> Allowed:
    """Flask has left the request's contexts by the time that the body is read."""
    context, app_context = copy_context(), current_app.app_context

    def ask() -> object:
        with app_context():
            return allowed()

    return lambda: context.run(ask)
