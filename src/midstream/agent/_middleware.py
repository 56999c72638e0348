"""The middleware that makes an A2A agent's streams resumable."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import msgspec

from midstream.a2a.versions import Spelling
from midstream.agent import _tickets
from midstream.agent._asking import Agent, NoTask
from midstream.agent._calls import Call, ReadAhead, parse_call
from midstream.agent._entering import Entrance
from midstream.agent._identity import TaskIdentity
from midstream.agent._replay import TaskCursor, TurnCursor
from midstream.agent._turns import Turn
from midstream.asgi.access import Owner
from midstream.asgi.delivery import deliver
from midstream.asgi.dispatch import Dispatcher, Options, resume_or_cancel
from midstream.asgi.exchange import Plan
from midstream.asgi.messages import (
    App,
    Receive,
    Scope,
    Send,
    Target,
    audience,
    find_target,
    header,
    location,
)
from midstream.errors import InvalidEventId, StoreUnavailable
from midstream.formats import Audience
from midstream.formats.agents import AgentFormat
from midstream.hub import Hub, Reply
from midstream.hub.interface import (
    REFUSABLE,
    Stream,
    error_reply,
    frames_reply,
    limits_of,
    located,
    nothing_left,
    plain_reply,
    refusal,
    session_of,
    stream_reply,
    unknown,
    whole,
)
from midstream.sse import parse_event_id, resume_from, wire
from midstream.stores.limits import MIB

logger = logging.getLogger("midstream.asgi")

_NO_PROOF = (
    "No log can be shown to be this task's. Where ids can be guessed and callers are not told "
    "apart by their credentials, the server must pass task_key=."
)


class ResumableAgent:
    """Gives an A2A server's events the ids `<task_id>:<seq>`, and replays from `Last-Event-ID`.

    It takes protocol 1.0 and 0.3, over JSON-RPC and HTTP+JSON, and leaves other requests alone.
    Before a replay by task id, the agent must answer the caller's `GetTask` with that task.

    - `name`: keeps this agent's logs apart from others' on the hub, and must be the same on every
      worker. The default is the name on the agent's card.
    - `task_key`: a function of the ASGI scope, sync or async, that tells apart the callers whose
      tasks may share an id, such as tenants. The default is `owner`.
    - `max_request_bytes`: how much of a request's body is read to see what it calls. The stream of
      a larger request is resumable by its location only.

    The rest is as for `Resumable`, except that `abandon_after` and `max_readerless` apply only to
    subscriptions: a task's turn is logged to its end.
    """

    def __init__(
        self,
        app: App,
        hub: Hub,
        *,
        name: str | None = None,
        task_key: Owner | None = None,
        include: Callable[[Scope], bool] | None = None,
        owner: Owner | None = None,
        max_request_bytes: int = 64 * MIB,
        abandon_after: float | None = Options.abandon_after,
        max_readerless: int = Options.max_readerless,
        shutdown_grace: float = Options.shutdown_grace,
    ) -> None:
        self.app = app
        self._hub = hub
        self._limits = limits_of(hub)
        self._agent = Agent(app, name)
        self._task_key = task_key or owner
        self._max_request_bytes = max_request_bytes
        options = Options(include, owner, abandon_after, max_readerless, shutdown_grace)
        self._plain = Plan(app, replace_ids=True)
        self._dispatcher = Dispatcher(app, hub, options, None, self._respond)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dispatcher = self._dispatcher
        target = find_target(scope) if scope["type"] == "http" else None
        if target and target.stream_id.startswith(_tickets.PREFIX):
            await deliver(await self._redeem(scope, target), scope, receive, send)
            return
        method = scope.get("method")
        if method not in ("GET", "POST") or (target and target.by_location):
            await dispatcher(scope, receive, send)
            return
        body, call = ReadAhead(receive), None
        if dispatcher.includes(scope):
            fields = await body.read_object(self._max_request_bytes) if method == "POST" else None
            call = parse_call(scope, fields)
        if call is not None:
            await self._serve(call, target, scope, body.receive, send)
        elif body.too_large and target is None:
            logger.warning("A request is over max_request_bytes, so its events get no task ids")
            await dispatcher.exchange(self._plain, scope, body.receive, send)
        else:
            await dispatcher(scope, body.receive, send)

    async def _serve(
        self, call: Call, target: Target | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        last_event_id = header(scope, b"last-event-id")
        position = resume_from(last_event_id) if call.subscribes else None
        if position is not None and position[0] == call.task_id:
            target = None  # whatever the task's id looks like
        if target is None and position is None:
            await self._dispatcher.exchange(self._plan(call, scope), scope, receive, send)
            return
        try:
            if target is None:
                reply = await self._replay(scope, call, _seq_in(last_event_id, call.task_id))
            elif (stream := await self._dispatcher.find(scope, target.stream_id)) is None:
                raise unknown(target.stream_id)
            else:
                reply = await self._resume(target, stream, call)
        except REFUSABLE as error:
            form = partial(self._error_reply, call.envelope)
            reply = refusal(error, self._limits, audience(scope), form)
        await deliver(reply, scope, receive, send)

    def _plan(self, call: Call, scope: Scope) -> Plan:
        plan = partial(Plan, replace_ids=True, format=call.envelope)
        meta = {"call": msgspec.to_builtins(call)}
        if call.subscribes:
            return plan(self.app, meta=meta)
        request = dict(scope)  # before routers change it
        identify = partial(self._identify, request, call)
        entrance = Entrance(self.app, self._agent, request, call, identify)
        return plan(entrance.call_app, meta=meta, is_kept=True, before_first_event=entrance.enter)

    async def _identify(
        self, scope: Scope, call: Call, task_id: str, shown: dict[str, object]
    ) -> TaskIdentity:
        session = await session_of(self._hub)
        return await TaskIdentity.of(
            session, self._agent, self._task_key, scope, call, task_id, shown
        )

    async def _respond(self, scope: Scope, target: Target, stream: Stream) -> Reply:
        """The answer to a request that names a stream, and is no A2A call."""
        if "call" not in stream.meta:
            return await resume_or_cancel(scope, target, stream)
        call = msgspec.convert(stream.meta["call"], Call)
        if scope["method"] == "DELETE" and target.by_location:
            # A turn is its task's log, which others may read, and only CancelTask ends a task.
            is_turn = not call.subscribes
            return plain_reply(204) if is_turn else await resume_or_cancel(scope, target, stream)
        if "after" in stream.meta:  # format 1 kept a replay's call in a stream without events
            return await self._resume_replay(scope, target, call, stream.meta["after"])
        return await self._resume(target, stream, None)

    async def _resume(self, target: Target, stream: Stream, call: Call | None) -> Reply:
        """One stream's events, for a new `call` or else for the one that it answered."""
        if "call" not in stream.meta:
            raise unknown(stream.id)
        turn = await Turn.of(stream)
        if call is not None and call.subscribes and turn.call.task_id not in ("", call.task_id):
            raise InvalidEventId("the event id is another task's")
        seq = stream.position(target.last_event_id)
        if seq is None and call is None:
            return nothing_left()  # Only at a location: A2A clients take it for an error.
        envelope = (call or turn.call).envelope
        return frames_reply(lambda _: TurnCursor(turn, seq, envelope), self._limits, Audience())

    async def _redeem(self, scope: Scope, target: Target) -> Reply:
        """The answer at a replay's location."""
        try:
            call, after = await _tickets.redeem(await session_of(self._hub), target.stream_id)
            if scope["method"] == "DELETE":
                return plain_reply(204)
            return await self._resume_replay(scope, target, call, after)
        except REFUSABLE as error:
            return refusal(error, self._limits, audience(scope))

    async def _resume_replay(self, scope: Scope, target: Target, call: Call, after: int) -> Reply:
        if target.last_event_id:
            after = _seq_in(target.last_event_id, call.task_id, target.stream_id)
        return await self._replay(scope, call, after, target.stream_id)

    async def _replay(self, scope: Scope, call: Call, after: int, ticket: str = "") -> Reply:
        """The task's events after a seq. A location answers in HTTP statuses, a call in A2A's."""
        at_location = bool(ticket)
        get_task = partial(self._agent.get_task, scope, call.endpoint, call.envelope, call.task_id)
        if isinstance(task := await get_task(), NoTask):
            if at_location and task.answer.status == 200 and task.is_not_found:
                raise unknown(call.task_id)
            if at_location and task.answer.status < 400:
                raise StoreUnavailable("the agent did not answer GetTask")
            return self._passed_on(task, call.envelope)
        identity = await self._identify(scope, call, call.task_id, task)
        if (log := await identity.find()) is None:
            form = error_reply if at_location else partial(self._error_reply, call.envelope)
            gone = "The events asked for are no longer kept."
            return form(410, "events_expired", gone if identity.own_key else _NO_PROOF)
        cursor = TaskCursor(log, call, get_task)
        await cursor.seek(after + 1)
        if at_location and await cursor.has_nothing_left():
            return nothing_left()
        ticket = ticket or _tickets.write(call, after)
        await _tickets.validate(log.session, ticket)

        def open_cursor(_: object) -> TaskCursor:
            cursor.open()
            cursor.on_close = asyncio.create_task(_tickets.keep_valid(log.session, ticket)).cancel
            return cursor

        reply = frames_reply(open_cursor, self._limits, Audience())
        if at_location or len(ticket) > _tickets.LONGEST:
            return reply
        return located(reply, location(scope.get("query_string", b""), ticket))

    def _error_reply(self, envelope: AgentFormat, status: int, type: str, message: str) -> Reply:
        error = envelope.error(status, type, message)
        if envelope.spelling is Spelling.V03_JSONRPC:
            return self._error_stream(envelope, error)
        return plain_reply(200 if envelope.jsonrpc else status, error)

    def _error_stream(self, envelope: AgentFormat, error: bytes) -> Reply:
        """0.3 answers a streaming JSON-RPC call with a stream, even to refuse it."""
        return stream_reply(whole(envelope.frame_error(error, None) + wire.END), self._limits)

    def _passed_on(self, refused: NoTask, envelope: AgentFormat) -> Reply:
        if not refused.is_explicit:
            message = "The agent did not answer GetTask with this task."
            return self._error_reply(envelope, 500, "task_unverified", message)
        if refused.answer.status == 200 and envelope.spelling is Spelling.V03_JSONRPC:
            return self._error_stream(envelope, envelope.seal({"error": refused.error}))
        headers: dict[str, str] = {}
        for key, value in refused.answer.headers:
            name, text = key.decode("latin-1"), value.decode("latin-1")
            headers[name] = f"{headers[name]}, {text}" if name in headers else text
        headers["cache-control"] = "no-store"
        return Reply(refused.answer.status, headers, whole(refused.answer.body))


def _seq_in(last_event_id: str | None, *names: str) -> int:
    name, seq = parse_event_id(last_event_id or "")
    # A header cannot keep a leading space.
    if name not in [own.lstrip() for own in names]:
        raise InvalidEventId("the event id is another task's or stream's")
    return seq
