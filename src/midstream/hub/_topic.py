"""A topic: the app's own name for a series of streams, of which one runs at a time.

The topic is a key that is bound to its latest stream. A new stream is made first and the key then
swapped to it, which only one of several racers can do; the others remove theirs again. The key may
be swapped once its stream has ended and that stream's `on_end` has returned. The writer shows the
latter by a second key that it renews until then, so a dead writer frees the topic within a lease.

An idempotency key is a third one, bound after the swap and before the source is read.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, TypeAlias

from midstream.errors import InvalidField, MidstreamError, StreamExists
from midstream.formats import Audience, audience_of
from midstream.hub._appender import Appender
from midstream.hub._endings import CANCELLED, NOT_QUEUED, source_failed
from midstream.hub._head import Meta, unknown
from midstream.hub._keys import UNUSED, WITHDRAWN, key_name
from midstream.hub._producing import (
    OnEnd,
    Production,
    close_source,
    concluding,
    direct_meta,
    unsettled_key,
)
from midstream.hub._reply import REFUSABLE, Reply, located, nothing_left, refusal, unused_key
from midstream.hub._session import Session, keep, resolved
from midstream.hub._stream import Stream
from midstream.sse import wire
from midstream.stores.limits import Limits

ABANDON_AFTER = 600.0
RESERVE_TIMEOUT = 300.0

Enqueue: TypeAlias = Callable[[str], Awaitable[object] | object]

_POLL = 0.02


def audience_for(browser: bool, headers: Mapping[str, str] | None) -> Audience:
    if browser or headers is None:
        return Audience(browser=browser, event_source=browser)
    return audience_of("GET", {name.lower(): value for name, value in headers.items()})


class Topic:
    """A series of streams, such as one user's conversation. `Hub.topic` makes it.

    It does not check who is asking; your routes do.
    """

    def __init__(self, name: str, session: Callable[[], Awaitable[Session]], limits: Limits):
        if not wire.is_valid(name):
            raise InvalidField(
                f"a topic's name has 1 to {wire.MAX_ID_LENGTH} characters, and no CR, LF or NUL"
            )
        self.name = name
        self._session = session
        self._limits = limits
        self._latest_key = key_name("topic", name)

    async def start(
        self,
        source: AsyncIterable[Any],
        *,
        idempotency_key: str | None = None,
        on_start: Callable[[str], Awaitable[object] | object] | None = None,
        on_end: OnEnd | None = None,
        replace: bool = False,
        encoded: bool = False,
        kind: str | None = None,
        abandon_after: float | None = ABANDON_AFTER,
    ) -> str:
        """As `Hub.start`, for the topic's next stream.

        A key that the topic has seen returns that stream's id. While another stream runs, this
        raises `StreamExists`, or with `replace` cancels that one first. A source that is not used
        is closed, and its `on_start` and `on_end` are not called.

        `on_start` is awaited with the new stream's id before the source is read, so it can save a
        question exactly once. What it raises fails the stream, and is raised here.
        """
        production = Production(source, encoded, kind, on_end, abandon_after)
        made: list[Appender] = []

        async def make(session: Session, stream_id: str, meta: Meta) -> None:
            made.append(await session.begin(stream_id, {**production.meta, **meta}, self.name))
            await production.prepare(session, made[0])

        try:
            session = await self._session()
            stream_id = await self._succeed(session, make, idempotency_key, replace)
        except BaseException:
            await close_source(source)
            raise
        if not made or made[0].stream_id != stream_id:
            await close_source(source)
            return stream_id
        try:
            if on_start is not None:
                await resolved(on_start(stream_id))
        except BaseException as error:
            made[0].break_off(source_failed(error))
            raise
        finally:
            production.start(session, made[0])
        return stream_id

    async def reserve(
        self,
        *,
        timeout: float = RESERVE_TIMEOUT,
        idempotency_key: str | None = None,
        replace: bool = False,
        kind: str | None = None,
        abandon_after: float | None = ABANDON_AFTER,
        enqueue: Enqueue | None = None,
    ) -> str:
        """As `Hub.reserve`, for the topic's next stream, with the rules of `start`.

        `Hub.start` or `Hub.writer` with the returned id takes it, in any process. `enqueue` is
        awaited with that id to queue the job, unless the key was seen before. If it raises, so does
        this, and the stream has failed.
        """
        own = direct_meta(kind) | {"abandon_after": abandon_after}
        made: list[str] = []

        async def make(session: Session, stream_id: str, meta: Meta) -> None:
            await session.reserve(stream_id, {**own, **meta}, timeout, self.name)
            made.append(stream_id)

        session = await self._session()
        stream_id = await self._succeed(session, make, idempotency_key, replace, timeout)
        if enqueue is not None and stream_id in made:
            try:
                await resolved(enqueue(stream_id))
            except BaseException:
                await asyncio.shield(keep(session.duties, _fail_unqueued(session, stream_id)))
                raise
        return stream_id

    async def current(self) -> str | None:
        """The id of the stream that is queued or running, or whose `on_end` has not returned."""
        stream = await self._current(await self._session())
        return None if stream is None else stream.id

    async def reply(
        self,
        last_event_id: str | None = None,
        *,
        stream_id: str | None = None,
        idempotency_key: str | None = None,
        age: float | None = None,
        browser: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """As `Hub.reply`, for the stream that any of the first three names, ended or not.

        That gets 404 if it is not this topic's. With none of them, it is the current stream from
        its start, or 204. `age` is the seconds since a client sent the request of an unknown key;
        with it, the client may be told to send that request again.
        """
        audience = audience_for(browser, headers)
        sent_at = None if age is None else monotonic() - age
        try:
            session = await self._session()
            if last_event_id and not stream_id:
                stream_id = last_event_id.partition(":")[0]
            elif idempotency_key and not stream_id:
                stream_id = await self._look_up(session, idempotency_key, sent_at)
                if stream_id == UNUSED:
                    return unused_key()
            if stream_id:
                stream = await session.stream(stream_id)
                if stream.record.topic != self.name:
                    raise unknown(stream_id)
            elif (current := await self._current(session)) is None:
                return nothing_left()
            else:
                stream = current
            reply = stream.resume(last_event_id, audience)
        except REFUSABLE as error:
            return refusal(error, self._limits, audience)
        if not stream_id:
            reply.headers[wire.FOLLOWING_HEADER] = "1"
        return located(reply, f"?{wire.STREAM_PARAMETER}={stream.id}")

    async def cancel(
        self, stream_id: str | None = None, *, idempotency_key: str | None = None
    ) -> None:
        """Cancel the running stream, if there is one and it is the one named by either argument.

        A key of midstream's clients that the topic has not seen can then start nothing.
        """
        session = await self._session()
        if idempotency_key and not stream_id:
            name = self._key_of(idempotency_key)
            if wire.is_client_key(idempotency_key):
                await session.keys.bind(name, None, WITHDRAWN)
            (stream_id,) = await session.keys.bound(name)
            if stream_id is None:
                return
        stream = await self._current(session)
        if stream is not None and stream_id in (None, "", stream.id):
            await stream.end(CANCELLED)

    def _key_of(self, idempotency_key: str) -> str:
        return key_name("topic-key", self.name, idempotency_key)

    async def _look_up(self, session: Session, key: str, sent_at: float | None) -> str:
        name = self._key_of(key)
        (value,) = await session.keys.bound(name)
        if value is None and wire.is_client_key(key):
            value = await session.keys.bar(name, sent_at)
        if value is None:
            raise unknown("")
        return value

    async def _current(self, session: Session) -> Stream | None:
        return await _if_current(session, *await session.keys.bound(self._latest_key))

    async def _succeed(
        self,
        session: Session,
        make: Callable[[Session, str, Meta], Awaitable[None]],
        key: str | None,
        replace: bool,
        timeout: float = 0,
    ) -> str:
        """Have `make` make the topic's next stream and return its id, or that of the key's."""
        keys, life = session.keys, session.keys.life + timeout
        names = [self._latest_key, *([self._key_of(key)] if key else [])]
        stream_id = wire.generate_id()
        is_made = is_used = False
        deadline = None
        try:
            while True:
                latest, *seen = await keys.bound(*names)
                if seen and seen[0] in (UNUSED, WITHDRAWN):
                    raise StreamExists("the client has given up on the request with this key")
                if seen and (repeated := await session.find(seen[0])):
                    return repeated.id
                current = None if latest == stream_id else await _if_current(session, latest)
                if current is None:
                    if not is_made:
                        is_made = True
                        await make(session, stream_id, {"keys": names})
                    is_used = await keys.bind(names[0], latest, stream_id, life) == stream_id and (
                        not seen or await keys.bind(names[1], seen[0], stream_id, life) == stream_id
                    )
                    if is_used:
                        return stream_id
                elif key and current.meta["keys"] == names:
                    return current.id
                elif current.record.ending is None and replace:
                    await current.end(CANCELLED)
                    deadline = None
                else:
                    deadline = deadline or monotonic() + self._limits.lease
                    if await _is_here_to_stay(current) or monotonic() > deadline:
                        raise StreamExists("another stream of the topic is running")
                    await asyncio.sleep(_POLL)
        finally:
            if is_made and not is_used:
                await session.discard(stream_id)


async def _is_here_to_stay(stream: Stream) -> bool:
    """Whether it runs and has its key. Until then a look-up may bar that, and it is discarded."""
    if stream.record.ending is not None:
        return False
    own_key = stream.meta["keys"][1:]
    return not own_key or await stream.session.keys.bound(*own_key) == [stream.id]


async def _fail_unqueued(session: Session, stream_id: str) -> None:
    with suppress(MidstreamError):  # it then fails at its timeout
        await (await session.stream(stream_id)).end(NOT_QUEUED)


async def _if_current(session: Session, stream_id: str | None) -> Stream | None:
    stream = await session.find(stream_id)
    if stream is None or stream.record.ending is None:
        return stream
    if stream.id == concluding.get():  # its own `on_end` may start the next
        return None
    (unsettled,) = await session.keys.bound(unsettled_key(stream.id))
    return stream if unsettled else None
