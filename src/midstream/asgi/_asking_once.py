"""Idempotency keys: one request makes one stream, however often it arrives.

Before the app is called, the request's stream is created and its key bound to it. Of several
copies only one can bind the key; the others remove their stream and join that one. If the app then
answers with something else, the key gets a mark in place of the stream, and is free for a repeat.

A key's name covers its sender and the request's URL, so nobody else can join. A key of our clients
is also marked under a second name, for the key alone. A look-up that finds nothing bars that one,
so it cannot say "unused" merely because it looks different from the request, as after a login.
"""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from midstream.asgi import access
from midstream.asgi.incoming import BACKLOG_BYTES, Incoming
from midstream.asgi.messages import (
    Headers,
    Scope,
    audience,
    header,
    headers_of,
    location,
    own_query,
    sent_at,
)
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.formats import Audience
from midstream.hub import Reply, State
from midstream.hub.interface import (
    ABANDONED,
    CANCELLED,
    REFUSABLE,
    SHUT_DOWN,
    UNUSED,
    WITHDRAWN,
    Appender,
    Meta,
    Session,
    Stream,
    error_reply,
    keep,
    key_name,
    located,
    plain_reply,
    refusal,
    unknown,
    unused_key,
)
from midstream.sse import wire
from midstream.stores.contract import Binding, Ending

# Besides these marks, a key may hold the status of the app's answer.
_ARRIVED = "arrived"
_HANDED_ON = "handed-on"  # the app answered with a hub's reply, so it knows the key's stream

# How long a repeat or a look-up waits for the app's answer before it says that there is none yet.
_MOMENT = 0.5
_LONG_MOMENT = 5.0


@dataclass(frozen=True)
class RequestKey:
    """A key that counts, with its names in the store."""

    text: str
    name: str
    own_name: str | None  # only a key of our clients has one

    @classmethod
    async def of(
        cls, text: str, scope: Scope, owner: access.Owner | None, depth: int
    ) -> "RequestKey | None":
        """`None` where the key could be guessed and the sender is not known.

        `depth` keeps the marks of a middleware apart from those of another around it.
        """
        identity = await access.identify(owner, scope)
        query = own_query(scope.get("query_string", b""))
        request = text, depth, identity, header(scope, b"host"), scope["path"], query
        if wire.is_client_key(text):
            return cls(text, key_name("request", request), _own_name(text, depth))
        if owner is not None and identity is not None:
            return cls(text, key_name("request", request, scope["method"]), None)
        if access.credentials(scope) is None:
            return None
        # An app may sign users in by a header that we do not know.
        headers = access.telling_headers(headers_of(scope))
        return cls(text, key_name("request", request, scope["method"], headers), None)


def _own_name(text: str, depth: int) -> str:
    return key_name("arrival", text, depth)


class Reservation:
    """The stream of a request that has bound its key, before the app has answered.

    It has a writer from the start, so it is not `queued` as a job's is. Its meta says `pending`.
    """

    def __init__(self, session: Session, appender: Appender, key: RequestKey, headers: Headers):
        self.session = session
        self.appender = appender
        self._headers = headers
        self._key = key

    @property
    def is_lost(self) -> bool:
        """Whether the store has failed it, as opposed to somebody's wish that it stop."""
        return self.appender.ending not in (None, CANCELLED, ABANDONED, SHUT_DOWN)

    async def begin(self, owner: access.Owner | None, scope: Scope) -> Headers:
        """The app answers with this stream. Returns the headers that bind it to its client."""
        appender = self.appender
        appender.describe(pending=False)
        if owner is not None:
            ownership, _ = await access.claim(owner, scope, appender.stream_id)
            # The route has signed its user in. A client that never got that response has its key.
            if ownership and ownership["owner"] != appender.meta.get("owner"):
                key_pass = access.key_pass(scope, appender.stream_id)
                appender.describe(at_once=True, **ownership, **key_pass)
        return self._headers

    async def answered(self, status: int) -> None:
        """The app's answer is not this stream. Await this before the client can see the answer."""
        await self._give_up(str(status), _answered_ending(str(status)))

    async def handed_on(self, headers: Mapping[str, str]) -> None:
        """The app answers with a hub's reply, whose stream is stopped if this one was."""
        was_cancelled = self.appender.ending == CANCELLED
        await self._give_up(_HANDED_ON, _answered_ending("200"))
        stream_id = headers.get(wire.LOCATION_HEADER.lower(), "").rpartition("=")[2]
        with suppress(StoreUnavailable, InvalidStore):
            stream = await _stream_named(self.session, stream_id) if was_cancelled else None
            if stream and stream.record.topic:
                await stream.end(CANCELLED)

    async def never_arrived(self) -> None:
        """The request was cut before the app had all of it."""
        await self._give_up(UNUSED if self._key.own_name else None, CANCELLED)

    async def _give_up(self, mark: str | None, ending: Ending) -> None:
        session, appender = self.session, self.appender
        appender.on_stop = None
        appender.describe(hidden=True)
        with suppress(StoreUnavailable, InvalidStore):
            try:
                await session.keys.bind(self._key.name, appender.stream_id, mark)
            finally:
                appender.end(ending)
                # Those who wait for it on other workers get a lease to read why it ended.
                asyncio.get_running_loop().call_later(session.limits.lease, self._remove)

    def _remove(self) -> None:
        if not self.session.tracker.closed:
            keep(self.session.duties, self.session.discard(self.appender.stream_id))


class _Digest:
    """A hash of the request's body, taken as it passes. The key salts it."""

    def __init__(self, key: RequestKey) -> None:
        self.value: str | None = None
        self.on_done: Callable[[str], object] | None = None
        self._hash = hashlib.sha256(key.text.encode())

    def __call__(self, part: bytes, more_body: bool) -> None:
        self._hash.update(part)
        if not more_body:
            self.value = self._hash.hexdigest()[:32]
            if self.on_done is not None:
                self.on_done(self.value)


async def reserve(
    session: Session,
    key: RequestKey,
    owner: access.Owner | None,
    scope: Scope,
    incoming: Incoming,
    meta: Meta,
) -> Reservation | Reply | None:
    """Bind the key to a new stream, or answer a repeat. `None` if the request was cut."""
    digest = incoming.on_body = _Digest(key)
    # A small body is read first, so that its hash needs no commit of its own.
    length = header(scope, b"content-length") or ""
    is_small = length.isdecimal() and len(length) < 10 and int(length) <= BACKLOG_BYTES
    if is_small:
        await incoming.read_body(keep=True)
    expected = None
    while not incoming.client_gone:
        stream_id = wire.generate_id()
        ownership, headers = await access.claim(owner, scope, stream_id)
        own = {"keys": [key.name], "pending": True, "digest": digest.value}
        appender = await session.begin(stream_id, {**meta, **ownership, **own})
        mark = None
        try:
            mark = await _bind(session, key, expected, stream_id)
        finally:
            if mark != stream_id:
                await session.discard(stream_id)
        if mark == stream_id:
            digest.on_done = lambda value: appender.describe(digest=value, at_once=True)  # noqa: B023
            return Reservation(session, appender, key, headers)
        if mark in (UNUSED, WITHDRAWN):
            return _withdrawn()
        stream = await _stream_named(session, mark)
        if stream is not None and not stream.meta.get("hidden"):
            try:
                await incoming.read_body(keep=False)
                if digest.value is None:
                    break
                if (reply := await _join(stream, key, digest.value, scope)) is not None:
                    return reply
                (mark,) = await session.keys.bound(key.name)
            except REFUSABLE as error:
                return refusal(error, session.limits, Audience())
            if mark != _HANDED_ON or not is_small:
                return error_reply(409, wire.KEY_ANSWERED, _answered(mark))
        expected = mark
    return None


async def note_arrival(session: Session, text: str, depth: int) -> Reply | None:
    """Mark a client's key whose request gets no reservation, or refuse one that is barred."""
    arrival = await session.keys.bind(_own_name(text, depth), None, _ARRIVED)
    return None if arrival == _ARRIVED else _withdrawn()


async def look_up(session: Session, key: RequestKey, scope: Scope) -> Reply | None:
    """What became of a client's request, or `None` if the app knows."""
    assert key.own_name is not None
    began = sent_at(scope)
    mark, arrival = await session.keys.bound(key.name, key.own_name)
    if mark is None and arrival is None:
        arrival = await session.keys.bar(key.own_name, began)
        (mark,) = await session.keys.bound(key.name)
    is_barred = arrival in (UNUSED, WITHDRAWN)
    stream = None if is_barred else await _stream_named(session, mark)
    if stream is not None and _is_pending(stream):
        stream = await stream.after_news(_moment(session))
        if _is_pending(stream):
            return error_reply(202, wire.KEY_PENDING, "The request has no answer yet.")
    if stream is not None and not stream.meta.get("hidden"):
        return _from_its_start(stream, scope)
    if stream is not None:
        (mark,) = await session.keys.bound(key.name)
    if UNUSED in (mark, arrival):
        return unused_key()
    if mark is None or is_barred or wire.is_generated(mark):
        raise unknown("")
    return None if mark == _HANDED_ON else error_reply(409, wire.KEY_ANSWERED, _answered(mark))


async def withdraw(session: Session, key: RequestKey) -> Stream | Reply | None:
    """Bar a client's request if it has not arrived, or else return its stream to be cancelled."""
    assert key.own_name is not None
    await session.keys.bind(key.own_name, None, WITHDRAWN)
    (mark,) = await session.keys.bound(key.name)
    if mark == _HANDED_ON:
        return None
    return await _stream_named(session, mark) or plain_reply(204)


async def _stream_named(session: Session, mark: str | None) -> Stream | None:
    return await session.find(mark) if mark and wire.is_generated(mark) else None


async def _bind(
    session: Session, key: RequestKey, expected: str | None, stream_id: str
) -> str | None:
    """What the key is bound to afterwards, or the mark that bars it."""
    life = session.keys.life
    bindings = [Binding(key.name, expected, stream_id, life)]
    if key.own_name is not None:
        bindings.append(Binding(key.own_name, None, _ARRIVED, life))
    mark, *arrival = await session.keys.bind_all(bindings)
    return arrival[0] if arrival and arrival[0] != _ARRIVED else mark


async def _join(stream: Stream, key: RequestKey, digest: str, scope: Scope) -> Reply | None:
    """The answer to a repeat, or `None` if the first request's answer turns out to be no stream."""
    moment = _moment(stream.session)
    deadline = monotonic() + stream.session.limits.heartbeat
    if _is_pending(stream):
        # Our clients outlast a proxy's timeout, and can still be handed on while they wait.
        patience = min(_LONG_MOMENT, stream.session.limits.heartbeat) if key.own_name else moment
        stream = await stream.after_news(patience)
    # A large body may still be on its way to the app.
    while not (stream.meta.get("digest") or stream.record.ending) and monotonic() < deadline:
        await asyncio.sleep(moment / 10)
        stream = await stream.session.stream(stream.id)
    if stream.meta.get("hidden"):
        return None
    if not stream.meta.get("digest"):
        reply = error_reply(409, wire.KEY_PENDING, "The first request's body has not been read.")
        reply.headers["Retry-After"] = "1"
        return reply
    if stream.meta["digest"] != digest:
        return error_reply(422, "key_reused", "The Idempotency-Key was used with another body.")
    return _from_its_start(stream, scope)


def _from_its_start(stream: Stream, scope: Scope) -> Reply:
    reply = stream.reply(0, audience(scope))
    return located(reply, location(scope.get("query_string", b""), stream.id))


def _is_pending(stream: Stream) -> bool:
    return bool(stream.meta.get("pending")) and stream.record.ending is None


def _moment(session: Session) -> float:
    return min(_MOMENT, session.limits.heartbeat)


def _answered(mark: str | None) -> str:
    status = f" with status {mark}" if mark and mark.isdigit() else ""
    return f"The request with this key was answered{status}, not with a stream."


def _answered_ending(status: str) -> Ending:
    return Ending(State.FAILED, wire.KEY_ANSWERED, _answered(status))


def _withdrawn() -> Reply:
    return error_reply(409, "key_withdrawn", "The client has given up on this request.")
