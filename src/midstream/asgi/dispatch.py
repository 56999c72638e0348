"""Where each request goes: to a stream that it names, or through an exchange to the app."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from midstream.asgi import _asking_once, access
from midstream.asgi._asking_once import RequestKey, Reservation
from midstream.asgi._running import Running
from midstream.asgi.delivery import deliver
from midstream.asgi.exchange import Exchange, Plan
from midstream.asgi.incoming import Incoming
from midstream.asgi.messages import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    Target,
    audience,
    find_target,
    header,
    hide_stream_id,
    own_query,
    stops_by_key,
)
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.formats import Audience
from midstream.hub import Hub, Reply
from midstream.hub.interface import (
    ABANDON_AFTER,
    CANCELLED,
    REFUSABLE,
    Stream,
    error_reply,
    limits_of,
    plain_reply,
    refusal,
    session_of,
    unknown,
    unused_key,
)
from midstream.sse import wire

logger = logging.getLogger("midstream.asgi")

_SEEN_BY = "midstream.seen_by"

Respond: TypeAlias = Callable[[Scope, Target, Stream], Awaitable[Reply]]


@dataclass(frozen=True)
class Options:
    """See `Resumable` for their meaning."""

    include: Callable[[Scope], bool] | None = None
    owner: access.Owner | None = None
    abandon_after: float | None = ABANDON_AFTER
    max_readerless: int = 10_000
    shutdown_grace: float = 5


async def resume_or_cancel(scope: Scope, target: Target, stream: Stream) -> Reply:
    """The answer to a request for a stream that its sender may read."""
    if scope["method"] == "DELETE" and target.by_location:
        await stream.end(CANCELLED)
        return plain_reply(204)
    return stream.resume(target.last_event_id, audience(scope))


class Dispatcher:
    """The ASGI app inside both middlewares and the server.

    A request that may begin a stream goes through an exchange with `plan`. Without one it goes
    straight to `app`, and the caller passes those that it takes to `exchange` itself. `respond`
    answers a request that names a stream which its sender may read, and may raise one of
    `REFUSABLE`.
    """

    def __init__(
        self,
        app: App,
        hub: Hub,
        options: Options,
        plan: Plan | None,
        respond: Respond = resume_or_cancel,
    ) -> None:
        self.hub = hub
        self.options = options
        self._app = app
        self._plan = plan
        self._respond = respond
        self._running = Running(options.abandon_after, options.max_readerless)

    @property
    def busy(self) -> bool:
        """Whether an answer is being made here, with or without a client. Readers do not count."""
        return bool(self._running.tasks)

    async def shut_down(self) -> None:
        await self._running.shut_down(self.options.shutdown_grace)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, self._following_lifespan(receive), send)
        elif scope["type"] != "http":
            await self._app(scope, receive, send)
        elif (target := find_target(scope)) and (reply := await self._answer(scope, target)):
            hide_stream_id(scope)
            await deliver(reply, scope, receive, send)
        elif scope["method"] in ("HEAD", "OPTIONS") or not self.includes(scope):
            await self._app(scope, receive, send)
        elif self._plan is not None:
            await self.exchange(self._plan, scope, receive, send)
        elif (text := _key_in(scope)) and (reply := await self._note_arrival(text, scope)):
            await deliver(reply, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def includes(self, scope: Scope) -> bool:
        return self.options.include is None or self.options.include(scope)

    async def find(self, scope: Scope, stream_id: str) -> Stream | None:
        """The stream, or `None` if it is the app's to serve. Raises one of `REFUSABLE`."""
        stream = await (await session_of(self.hub)).stream(stream_id)
        if stream.meta.get("direct"):
            return None
        is_allowed = await access.may_read(self.options.owner, scope, stream_id, stream.meta)
        if not (is_allowed and wire.is_generated(stream_id)):
            raise unknown(stream_id)
        return stream

    async def exchange(self, plan: Plan, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, unless the request repeats one that has a stream."""
        incoming, reservation = Incoming(receive), None
        if text := _key_in(scope):
            if (key := await self._key(text, scope, self._depth(scope))) is None:
                outcome: Reservation | Reply | None = await self._note_arrival(text, scope)
            else:
                outcome = await self._reserve(key, plan, scope, incoming)
            if isinstance(outcome, Reply):
                await deliver(outcome, scope, receive, send)
                return
            if outcome is None and incoming.client_gone:
                return
            reservation = outcome
        owner, running = self.options.owner, self._running
        await Exchange(self.hub, owner, running, plan, scope, incoming, send, reservation).run()

    def _depth(self, scope: Scope) -> int:
        """How many other middlewares have seen this request's key before."""
        seen_by: list[Dispatcher] = scope.setdefault(_SEEN_BY, [])
        if self not in seen_by:
            seen_by.append(self)
        return seen_by.index(self)

    async def _key(self, text: str, scope: Scope, depth: int) -> RequestKey | None:
        try:
            return await RequestKey.of(text, scope, self.options.owner, depth)
        except Exception:  # it is written for routes that stream, and this one may not
            logger.exception("The owner function raised, so a request's key does not count")
            return None

    async def _reserve(
        self, key: RequestKey, plan: Plan, scope: Scope, incoming: Incoming
    ) -> Reservation | Reply | None:
        session, owner = None, self.options.owner
        try:
            session = await session_of(self.hub)
            meta = plan.meta_for(scope)
            return await _asking_once.reserve(session, key, owner, scope, incoming, meta)
        except (StoreUnavailable, InvalidStore) as error:
            # A store that is full or locked can still say that this is a repeat.
            with suppress(StoreUnavailable, InvalidStore):
                if session is not None and await session.keys.bound(key.name) != [None]:
                    return refusal(error, limits_of(self.hub), Audience())
            return _unmarked(key.text, error)

    async def _note_arrival(self, text: str, scope: Scope) -> Reply | None:
        if not wire.is_client_key(text):
            return None
        depth = self._depth(scope)
        try:
            return await _asking_once.note_arrival(await session_of(self.hub), text, depth)
        except (StoreUnavailable, InvalidStore) as error:
            return _unmarked(text, error)

    async def _answer(self, scope: Scope, target: Target) -> Reply | None:
        """The response to a request that names a stream, or `None` if that is up to the app."""
        is_allowed = scope["method"] in ("GET", "DELETE") or target.last_event_id
        try:
            if target.stream_id == wire.BY_KEY and is_allowed:
                return await self._look_up(scope)
            if not (target.looks_generated or self.includes(scope)):
                return None
            if (stream := await self.find(scope, target.stream_id)) is None:
                return None
            if is_allowed:
                return await self._respond(scope, target, stream)
        except REFUSABLE as error:
            if is_allowed:
                return refusal(error, limits_of(self.hub), audience(scope))
        reply = error_reply(405, "method_not_allowed", "Use GET or DELETE.")
        reply.headers["Allow"] = "GET, DELETE"
        return reply

    async def _look_up(self, scope: Scope) -> Reply | None:
        query = own_query(scope.get("query_string", b""))
        original = {**scope, "method": "POST", "query_string": query}
        if not self.includes(original):
            return None
        text = header(scope, b"idempotency-key") or ""
        depth = self._depth(scope)
        if not (wire.is_client_key(text) and (key := await self._key(text, original, depth))):
            raise unknown(wire.BY_KEY)
        try:
            session = await session_of(self.hub)
            if scope["method"] != "DELETE" and not stops_by_key(scope):
                return await _asking_once.look_up(session, key, scope)
            found = await _asking_once.withdraw(session, key)
            if isinstance(found, Stream):
                target = Target(found.id, None, by_location=True)
                return await self._respond({**scope, "method": "DELETE"}, target, found)
            return found
        except REFUSABLE as error:
            return refusal(error, limits_of(self.hub), Audience())  # never an empty 200

    def _following_lifespan(self, receive: Receive) -> Receive:
        async def notice() -> Message:
            message = await receive()
            if message["type"] == "lifespan.startup":
                # A new store can vouch only for the requests that were sent after it was made.
                with suppress(StoreUnavailable, InvalidStore):
                    await session_of(self.hub)
            elif message["type"] == "lifespan.shutdown":
                await self.shut_down()
            return message

        return notice


def _key_in(scope: Scope) -> str | None:
    text = header(scope, b"idempotency-key")
    # With these methods, our clients name an earlier request, as they do to a topic's route.
    is_look_up = text and wire.is_client_key(text) and scope["method"] in ("GET", "DELETE")
    return None if is_look_up else text


def _unmarked(key: str, error: Exception) -> Reply | None:
    """A look-up would take a request without a mark for one that never arrived, so refuse that."""
    logger.error("A request's key cannot be kept: %s", error)
    return unused_key(503) if wire.is_client_key(key) else None
