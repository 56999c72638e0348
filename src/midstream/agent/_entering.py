"""A streaming send, on its way to becoming the next turn of its task's log."""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import msgspec

from midstream.a2a.ending import state_of
from midstream.a2a.types import ends_turn, is_terminal
from midstream.a2a.versions import Json, unwrap
from midstream.agent._asking import Agent, NoTask
from midstream.agent._calls import Call, load_object
from midstream.agent._identity import SHARED, TaskIdentity
from midstream.agent._turns import TaskLog, Turn, seq_from_clock
from midstream.asgi.messages import App, Receive, Scope, Send
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub.interface import Appender, key_name
from midstream.sse.fields import frame_payload
from midstream.stores.contract import Binding

logger = logging.getLogger("midstream.asgi")

POLL = 0.02
# A client may answer `input-required` before the stream that asked has ended, which background
# tasks can delay by a second.
_HANDOVER = 2.0
# The task's store may not know yet that input was asked for, or the log that a turn has ended.
_BRIEF_HANDOVER = 0.25

_FITS_EVENT_ID = re.compile(r"[^\r\n\0\ud800-\udfff]+")


class Entrance:
    """Its `call_app` and `enter` are the `Plan` of one send.

    A send that begins during another turn repeats that turn's events, so it stays out of the log,
    even if the other has ended by the time of its first event.
    """

    def __init__(
        self,
        app: App,
        agent: Agent,
        scope: Scope,
        call: Call,
        identify: Callable[[str, Json], Awaitable[TaskIdentity]],
    ) -> None:
        self._app = app
        self._agent = agent
        self._request = scope
        self._call = call
        self._identify = identify
        self._opens_task = not call.task_id
        self._overlaps = False
        self._identity: TaskIdentity | None = None
        self._announced: TaskLog | None = None
        self._token = secrets.token_hex(8)

    async def call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._call.task_id:
                # With the store down, the response passes through, and that is logged there.
                with suppress(StoreUnavailable, InvalidStore):
                    await self._await_turn()
            await self._app(scope, receive, send)
        finally:
            await self._withdraw()

    async def enter(self, appender: Appender, frame: bytes) -> None:
        """Only the first event can say which task the stream is a turn of."""
        task = _task_of(load_object(frame_payload(frame) or b"") or {})
        try:
            if task is not None and not self._overlaps:
                await self._join(appender, *task)
        except (StoreUnavailable, InvalidStore) as error:
            logger.error("A turn cannot be replayed by its task's id: %s", error)
        finally:
            await self._withdraw()

    async def _await_turn(self) -> None:
        """Before the agent hears of a follow-up, let the last turn end, and announce this one."""
        call = self._call
        task = await self._agent.get_task(self._request, call.endpoint, call.envelope, call.task_id)
        if isinstance(task, NoTask):
            self._opens_task = task.is_not_found  # 0.3 servers let a client choose the id
            return
        if is_terminal(state := state_of(task)):
            return
        self._identity = await self._identify(call.task_id, task)
        if (log := await self._identity.find()) is None:
            return
        keys, lease = log.session.keys, log.session.limits.lease
        deadline = monotonic() + (_HANDOVER if ends_turn(state) else _BRIEF_HANDOVER)
        while True:
            _, last = await _latest(log)
            is_free = last is None or not last.is_running
            if is_free and await keys.bind(log.coming_key, None, self._token, lease) == self._token:
                keys.hold(log.coming_key, self._token, lease)
                self._announced = log
                return
            if monotonic() > deadline:
                self._overlaps = True
                return
            await asyncio.sleep(POLL)

    async def _withdraw(self) -> None:
        log, self._announced = self._announced, None
        if log is not None:
            log.session.keys.let_go(log.coming_key, self._token)
            with suppress(StoreUnavailable, InvalidStore):
                await log.session.keys.bind(log.coming_key, self._token, None)

    async def _join(self, appender: Appender, task_id: str, first_event: Json) -> None:
        is_named = task_id == self._call.task_id
        is_new = self._opens_task or not is_named
        identity = (is_named and self._identity) or await self._identify(task_id, first_event)
        session = identity.session
        own_log = TaskLog(session, identity.own_key or key_name("log", appender.stream_id))
        # Nearly every new task has an id that no other has, so that is tried without looking.
        if is_new and identity.own_key and await _swap(appender, identity, own_log, None, None, 0):
            return
        log = (is_named and self._announced) or await identity.find(is_new=is_new)
        bound, last = await _latest(log or own_log)
        if last is None:
            await _swap(
                appender, identity, log or own_log, bound, None, 0 if is_new else seq_from_clock()
            )
        elif log is not None and not last.is_running:
            await _swap(appender, identity, log, bound, last, last.next_base)


async def _latest(log: TaskLog) -> tuple[str | None, Turn | None]:
    """What the log's key is bound to, and its last turn if that is still kept."""
    bound, _ = await log.state()
    return bound, await anext(log.newest_first(bound), None)


async def _swap(
    appender: Appender,
    identity: TaskIdentity,
    log: TaskLog,
    bound: str | None,
    last: Turn | None,
    base: int,
) -> bool:
    """Make the stream the log's latest turn, unless another has become that since `bound`."""
    keys, stream_id = log.session.keys, appender.stream_id
    if await keys.bind(log.key, bound, stream_id) != stream_id:
        return False
    earlier = last.stream.meta if last else {}
    origin = earlier.get("origin") or msgspec.to_builtins(identity.origin)
    proofs = [*identity.keys([origin["opening_message_id"]]), *earlier.get("proofs", ())]
    names = [name for name in dict.fromkeys(proofs) if name != log.key][:8]
    if identity.shared_key and not identity.own_key:
        names.append(identity.shared_key)
    if names:
        await _bind_proofs(log, names, identity.shared_key, stream_id)
    for name in log.key, *names:
        keys.hold(name, stream_id)
    appender.number_from(identity.task[2], base)
    appender.describe(
        origin=origin,
        previous=last and (bound or log.index),
        proofs=[name for name in names if name != identity.shared_key],
        keys=[log.key, *names, *appender.meta.get("keys", ())],
    )
    if appender.head.outcome is not None:  # it ended meanwhile, and has let go of its keys
        for name in log.key, *names:
            keys.let_go(name, stream_id)
    return True


async def _bind_proofs(log: TaskLog, names: list[str], shared: str | None, stream_id: str) -> None:
    keys, bindings = log.session.keys, []
    for name, bound in zip(names, await keys.bound(*names), strict=True):
        value = stream_id
        if name == shared and bound is not None:
            other = await log.session.find(bound)
            if bound == SHARED or (other and other.meta.get("keys", [""])[0] != log.key):
                value = SHARED
        bindings.append(Binding(name, bound, value, keys.life))
    for binding, result in zip(bindings, await keys.bind_all(bindings), strict=True):
        if binding.name == shared and result != binding.value:  # a namesake began just now
            await keys.bind(binding.name, result, SHARED)


def _task_of(payload: Json) -> tuple[str, Json] | None:
    """The id of the task that an event is about, and the event's fields."""
    key, fields = unwrap(payload.get("result", payload)) or ("message", {})
    task_id = fields.get("id" if key == "task" else "taskId")
    if key == "message" or not isinstance(task_id, str) or not _FITS_EVENT_ID.fullmatch(task_id):
        return None
    return task_id, fields
