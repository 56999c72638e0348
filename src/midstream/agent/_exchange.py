"""A streaming call that goes to the agent."""

import asyncio
import logging
from contextlib import suppress
from typing import Self

import msgspec

from midstream.a2a.ending import state_of
from midstream.a2a.types import ends_turn, is_terminal
from midstream.a2a.versions import Json
from midstream.asgi._agent._asking import Agent, Refusal
from midstream.asgi._agent._calls import Call
from midstream.asgi._agent._capture import Numbering, TaskCapture
from midstream.asgi._agent._frames import EventCursor, events_reply
from midstream.asgi._agent._index import Claim
from midstream.asgi._agent._locating import Locator
from midstream.asgi._capture import Capture
from midstream.asgi._exchange import Exchange
from midstream.asgi._host import Host
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._ownership import Meta
from midstream.asgi._recording import Recording
from midstream.asgi._types import App, Message, Receive, Scope, Send
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub import Reply
from midstream.hub._appender import Appender
from midstream.stores.contract import Record

logger = logging.getLogger("midstream.asgi")

# A client may answer `input-required` before the stream that asked has ended, which background
# tasks can delay by a second.
_HANDOVER = 2.0
# The task's store may not know yet that input was asked for, or the log that a turn has ended.
_BRIEF_HANDOVER = 0.25


class CallMeta(Meta, kw_only=True):
    """What is stored with the stream of a call. A replay's stream has no events, only `after`."""

    call: Call
    after: int | None = None

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """`None` for a stream that is not the answer to an A2A call."""
        try:
            return msgspec.json.decode(record.meta, type=cls)
        except msgspec.DecodeError:
            return None


class CallExchange(Exchange):
    """A subscription: an ordinary resumable stream, with A2A's endings and errors."""

    def __init__(self, host: Host, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(host, scope, receive, send)
        self._call = call

    def _meta(self, owner: str) -> Meta:
        return CallMeta(owner, call=self._call)

    def _capture(self, appender: Appender) -> Capture:
        limit = self._session.limits.max_event_bytes
        return TaskCapture(appender, limit, self._numbering(appender))

    def _numbering(self, appender: Appender) -> Numbering | None:
        return None

    def _reply(self, appender: Appender, interrupt: Interrupt) -> Reply:
        session, feed, envelope = self._session, appender.feed, self._call.envelope

        def open_cursor() -> EventCursor:
            return EventCursor(session.follow(feed, 0), envelope, envelope, (feed.stream_id, 0))

        return events_reply(session, open_cursor, envelope, interrupt)


class TurnExchange(CallExchange):
    """A streaming send, which is entered in its task's index and logged whoever is reading."""

    def __init__(
        self, host: Host, agent: Agent, call: Call, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._answering = asyncio.Event()
        super().__init__(host, call, scope, _staying_until(self._answering, receive), send)
        self._agent = agent
        self._opens_task = not call.task_id
        self._claim: Claim | None = None
        self._overlaps = False

    async def run(self, app: App) -> None:
        try:
            if self._call.task_id:
                # With the store down, the response passes through, and that is logged there.
                with suppress(StoreUnavailable, InvalidStore):
                    await self._await_turn()
            await super().run(app)
        finally:
            if self._recording is None:
                self.leave_turn()

    async def _await_turn(self) -> None:
        """Claim the index before the agent hears of a follow-up.

        A stream that begins during another repeats that one's events, so it must stay out of the
        index even if the other has ended by the time of its first event.
        """
        call = self._call
        task = await self._agent.get_task(self._request, call.endpoint, call.envelope, call.task_id)
        if isinstance(task, Refusal):
            self._opens_task = task.is_not_found  # 0.3 servers let a client choose the id
        elif not is_terminal(state := state_of(task)):
            locator = await self._locator(call.task_id, task)
            patience = _HANDOVER if ends_turn(state) else _BRIEF_HANDOVER
            self._claim = await locator.claim(patience, is_new=False)
            self._overlaps = self._claim is None

    async def _on_start(self, message: Message) -> None:
        try:
            await super()._on_start(message)
        finally:
            self._answering.set()

    def _numbering(self, appender: Appender) -> Numbering | None:
        appender.feed.on_close.append(self.leave_turn)
        return None if self._overlaps else self

    async def enter_turn(self, stream_id: str, task_id: str, first_event: Json) -> int | None:
        is_named_task = task_id == self._call.task_id
        is_new = self._opens_task or not is_named_task
        try:
            if self._claim is None or not is_named_task:
                self.leave_turn()
                locator = await self._locator(task_id, first_event)
                self._claim = await locator.claim(_BRIEF_HANDOVER, is_new=is_new)
            if self._claim is None:
                return None
            return await self._claim.add_turn(stream_id, self._call, opens_task=is_new)
        except StoreUnavailable as error:
            logger.error("A turn cannot be replayed by its task's id: %s", error)
            return None
        finally:
            if self._recording is None or not self._recording.appender.accepting:
                self.leave_turn()  # The stream ended while the claim was being made.

    def leave_turn(self) -> None:
        if self._claim is not None:
            self._claim.release()

    async def _locator(self, task_id: str, shown: Json) -> Locator:
        session = await self._host.hub._session()
        return await Locator.of(session, self._agent, self._request, self._call, task_id, shown)

    def _let_run(self, recording: Recording) -> None:
        """The task goes on without its client, so its log must too."""


def _staying_until(answering: asyncio.Event, receive: Receive) -> Receive:
    """Hides that the sender of a whole request has left, until the agent has begun to answer.

    The agent will work on the message anyway, and the client can come back by the task's id.
    """
    is_whole = has_left = False

    async def receive_or_wait() -> Message:
        nonlocal is_whole, has_left
        if not has_left:
            message = await receive()
            if message["type"] != "http.disconnect":
                is_whole = not message.get("more_body")
                return message
            has_left = True
        if is_whole:
            await answering.wait()
        return {"type": "http.disconnect"}

    return receive_or_wait
