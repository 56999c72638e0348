"""The answers to requests that resume: by a task's id, or by a stream's."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from midstream.a2a.versions import Spelling
from midstream.asgi._agent._asking import Agent, Refusal
from midstream.asgi._agent._calls import Call
from midstream.asgi._agent._envelope import Envelope
from midstream.asgi._agent._exchange import CallMeta
from midstream.asgi._agent._frames import EventCursor, events_reply, last_event, served_id
from midstream.asgi._agent._locating import Locator
from midstream.asgi._agent._replay import TaskCursor, find_start
from midstream.asgi._host import Host
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._ownership import owner_hash
from midstream.asgi._request import Target, is_browser, location
from midstream.asgi._response import location_headers
from midstream.asgi._types import Scope
from midstream.errors import (
    EventsExpired,
    InvalidEventId,
    MidstreamError,
    StoreUnavailable,
    StreamExists,
)
from midstream.hub import Reply
from midstream.hub._cursor import check_position, end_of
from midstream.hub._endings import COMPLETED
from midstream.hub._feed import unknown
from midstream.hub._reply import plain_reply, refusal, stream_reply, whole
from midstream.hub._session import Session
from midstream.sse import parse_event_id
from midstream.sse.wire import END, generate_id
from midstream.stores.contract import Record
from midstream.stores.limits import Limits


@dataclass(frozen=True)
class Resumer:
    """Answers one request. Its methods raise the errors in `REFUSABLE`."""

    host: Host
    agent: Agent
    scope: Scope
    interrupt: Interrupt

    async def replay(self, call: Call, last_event_id: str | None) -> Reply:
        """A subscription with `Last-Event-ID`.

        To be resumable in turn, it gets a ticket: a stream with no events that stores the call.
        """
        after = _seq_in(last_event_id, call.task_id)
        ticket = generate_id()
        meta = CallMeta(
            await owner_hash(self.host.owner, self.scope, ticket), call=call, after=after
        )
        reply = await self._replay(call, after, ticket, msgspec.json.encode(meta).decode())
        if isinstance(reply, Refusal):
            return _passed_on(reply, call.envelope, self.host.hub._limits)
        for name, value in location_headers(location(self.scope, ticket)):
            reply.headers[name.decode()] = value.decode()
        return reply

    async def resume(
        self, target: Target, record: Record, stored: CallMeta, call: Call | None = None
    ) -> Reply:
        """A request that names a stream, by a new `call` or by the location of the stored one."""
        stream_id, first = target.stream_id, stored.call
        if call is not None and call.subscribes and first.task_id not in ("", call.task_id):
            raise InvalidEventId("the event id is another task's")
        if stored.after is not None:
            return await self._resume_replay(
                target, record, first, stored.after, at_location=call is None
            )
        session = await self.host.hub._session()
        name, base = stream_id, 0
        if (last := await last_event(session, stream_id, record)) is not None:
            name, served_seq = served_id(last[1])
            base = served_seq - last[0]
        seq = base
        if target.last_event_id:
            seq = _seq_in(target.last_event_id, name, stream_id) + 1
        check_position(stream_id, record, seq - base)
        spent = record.ending is not None and seq - base == end_of(record)
        if spent and call is None:
            return plain_reply(204)  # Only at a location: A2A clients take it for an error.
        envelope = (call or first).envelope

        def open_cursor() -> EventCursor:
            cursor = session.cursor(stream_id, record, seq - base)
            return EventCursor(cursor, first.envelope, envelope, (name, seq), spent=spent)

        return events_reply(session, open_cursor, envelope, self.interrupt)

    async def _resume_replay(
        self, target: Target, record: Record, call: Call, after: int, *, at_location: bool
    ) -> Reply:
        if target.last_event_id:
            after = _seq_in(target.last_event_id, call.task_id, target.stream_id)
        reply = await self._replay(
            call, after, target.stream_id, record.meta, at_location=at_location
        )
        if not isinstance(reply, Refusal):
            return reply
        # A location speaks in HTTP statuses, which a JSON-RPC refusal lacks.
        if reply.answer.status == 200 and reply.is_not_found:
            raise unknown(target.stream_id)
        if reply.answer.status < 400:
            raise StoreUnavailable("the agent did not answer GetTask")
        return _passed_on(reply, call.envelope, self.host.hub._limits)

    async def _replay(
        self, call: Call, after: int, ticket: str, meta: str, *, at_location: bool = False
    ) -> Reply | Refusal:
        get_task = partial(
            self.agent.get_task, self.scope, call.endpoint, call.envelope, call.task_id
        )
        if isinstance(task := await get_task(), Refusal):
            return task
        session = await self.host.hub._session()
        locator = await Locator.of(session, self.agent, self.scope, call, call.task_id, task)
        if (index := await locator.find()) is None:
            raise EventsExpired("the task has no log")
        cursor = TaskCursor(index, call, await find_start(index, after + 1), after + 1, get_task)
        if at_location and await cursor.has_nothing_left():
            return plain_reply(204)
        await _renew(session, ticket, meta)

        def open_cursor() -> TaskCursor:
            cursor.open()
            cursor.on_close = asyncio.create_task(_keep_renewing(session, ticket, meta)).cancel
            return cursor

        return events_reply(session, open_cursor, call.envelope, self.interrupt)


def _seq_in(last_event_id: str | None, *names: str) -> int:
    name, seq = parse_event_id(last_event_id or "")
    # A header cannot keep a leading space.
    if name not in [own.lstrip() for own in names]:
        raise InvalidEventId("the event id is another task's or stream's")
    return seq


async def _renew(session: Session, ticket: str, meta: str) -> None:
    """Create a ticket, or begin its retention anew."""
    with suppress(StreamExists):
        appender, _ = await session.begin(ticket, meta, reopen=True)
        appender.end(COMPLETED)


async def _keep_renewing(session: Session, ticket: str, meta: str) -> None:
    while True:
        await asyncio.sleep(session.limits.retention / 2)
        with suppress(StoreUnavailable):
            await _renew(session, ticket, meta)


def refuse_call(error: MidstreamError, call: Call, scope: Scope, limits: Limits) -> Reply:
    """The answer to an A2A call for one of `REFUSABLE`."""
    form = partial(_error_reply, envelope=call.envelope, limits=limits)
    return refusal(error, limits, browser=is_browser(scope), form=form)


def _error_reply(status: int, type: str, message: str, envelope: Envelope, limits: Limits) -> Reply:
    error = envelope.error(status, type, message)
    if envelope.spelling is Spelling.V03_JSONRPC:
        return _error_stream(error, envelope, limits)
    return plain_reply(200 if envelope.jsonrpc else status, error)


def _error_stream(error: bytes, envelope: Envelope, limits: Limits) -> Reply:
    """0.3 answers a streaming JSON-RPC call with a stream, even to refuse it."""
    return stream_reply(whole(envelope.error_event(error, None) + END), limits)


def _passed_on(refused: Refusal, envelope: Envelope, limits: Limits) -> Reply:
    if not refused.is_explicit:
        message = "The agent did not answer GetTask with this task."
        return _error_reply(500, "task_unverified", message, envelope, limits)
    if refused.answer.status == 200 and envelope.spelling is Spelling.V03_JSONRPC:
        return _error_stream(envelope.seal({"error": refused.error}), envelope, limits)
    headers: dict[str, str] = {}
    for key, value in refused.answer.headers:
        name, text = key.decode("latin-1"), value.decode("latin-1")
        headers[name] = f"{headers[name]}, {text}" if name in headers else text
    headers["cache-control"] = "no-store"
    return Reply(refused.answer.status, headers, whole(refused.answer.body))
