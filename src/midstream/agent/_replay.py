"""Replay by task id: a cursor over all of a task's turns."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from midstream.a2a.ending import state_of
from midstream.a2a.types import ends_turn, is_terminal
from midstream.a2a.versions import Json, unwrap
from midstream.asgi._agent._asking import Refusal
from midstream.asgi._agent._calls import Call
from midstream.asgi._agent._changes import has_changed
from midstream.asgi._agent._envelope import load_object
from midstream.asgi._agent._frames import EventCursor, last_event
from midstream.asgi._agent._index import POLL, Index, Turn, record_if_any
from midstream.errors import EventsExpired
from midstream.hub._cursor import Failure, check_position, end_of
from midstream.hub._endings import failure
from midstream.sse.fields import frame_payload
from midstream.stores.contract import Ending, Record, State

_MOVED_ON = Ending(
    State.FAILED,
    "task_changed",
    "The task goes on outside the logged streams. Subscribe without Last-Event-ID to follow it.",
)
_UNVERIFIED = failure("The agent would not say whether the task has changed since these events.")

_LONGEST_POLL = 0.5
# How often a task that is ahead of its log, or behind it, is looked at before that is reported.
_LOOKS, _LOOK_INTERVAL = 3, 0.2


async def find_start(index: Index, seq: int) -> tuple[Turn, Record]:
    """The turn that has the task's event `seq`, or will. Raises if a replay cannot begin there."""
    turns, _ = await index.read()
    turn = next((turn for turn in reversed(turns) if turn.base <= seq), None)
    record = await record_if_any(index.session, turn.stream_id) if turn else None
    # Between two turns, a seq that is in neither was in a log that has expired.
    if not turn or not record or (turn != turns[-1] and seq - turn.base > end_of(record)):
        raise EventsExpired("the task's log does not reach back so far")
    check_position(turn.stream_id, record, seq - turn.base)
    return turn, record


class TaskCursor:
    """The task's events from `seq` on, and then whatever must be said of what the log missed."""

    def __init__(
        self,
        index: Index,
        call: Call,
        start: tuple[Turn, Record],
        seq: int,
        get_task: Callable[[], Awaitable[Json | Refusal]],
    ) -> None:
        self.on_close: Callable[[], object] | None = None
        self._index = index
        self._call = call
        self._get_task = get_task
        self._turn, self._first_record = start
        self._first_seq = seq
        self._cursor: EventCursor | None = None
        self._looks = 0
        self._delivered = False
        self._silent = False
        self._done = False

    async def has_nothing_left(self) -> bool:
        """Whether reading would end at once, with no event. Only before `open`."""
        record = self._first_record
        if record.ending is None or self._first_seq - self._turn.base < end_of(record):
            return False
        turns, in_use = await self._index.read()
        if in_use or turns[-1:] != [self._turn]:
            return False
        try:
            return await self._missed_task(turns) is None
        except Failure:
            return False

    def open(self) -> None:
        self._cursor = self._open(self._turn, self._first_record, self._first_seq)

    async def read(self) -> bytes | None:
        self._silent = False
        while not self._done:
            if self._cursor is None:
                frames = await self._between_turns()
            elif (frames := await self._cursor.read()) is None:
                self._leave_turn()
            elif frames:
                self._delivered = True
            if frames is not None:
                return frames
        return None

    def interrupt(self) -> None:
        self._silent = True
        if self._cursor is not None:
            self._cursor.interrupt()

    def close(self) -> None:
        self._leave_turn()
        if self.on_close is not None:
            self.on_close()

    def _leave_turn(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            cursor.close()

    def _open(self, turn: Turn, record: Record, seq: int) -> EventCursor:
        cursor = self._index.session.cursor(turn.stream_id, record, seq - turn.base)
        call, spent = self._call, seq - turn.base > record.next
        return EventCursor(cursor, turn.envelope, call.envelope, (call.task_id, seq), spent=spent)

    async def _between_turns(self) -> bytes | None:
        """Open the next turn or conclude. Returns what is to be sent, if anything."""
        began = monotonic()
        while not self._silent:
            turns, in_use = await self._index.read()
            if later := [turn for turn in turns if turn.base > self._turn.base]:
                self._turn = turn = later[0]
                self._looks = 0
                record = await self._index.session.record(turn.stream_id)
                self._cursor = self._open(turn, record, turn.base)
                return None
            if in_use:
                # The last turn is letting go, or the next has not had its first event yet.
                await asyncio.sleep(min(POLL + (monotonic() - began) / 4, _LONGEST_POLL))
                continue
            task = await self._missed_task(turns or [self._turn])
            if (await self._index.read()) != (turns, False):
                continue  # What looked unseen is a turn that has begun meanwhile.
            if task is None or ends_turn(state_of(task)):
                self._done = True
                return None if task is None else self._call.envelope.task_event(task)
            self._looks += 1
            if self._looks == _LOOKS:
                raise Failure(_MOVED_ON, None)
            await asyncio.sleep(_LOOK_INTERVAL)
        return b""

    async def _missed_task(self, turns: list[Turn]) -> Json | None:
        """The current task, if the client needs it on top of the log."""
        if await self._says_enough(turns):
            return None
        task = await self._get_task()
        if isinstance(task, Refusal):
            raise Failure(_UNVERIFIED, None)
        session, spelling = self._index.session, self._call.envelope.spelling
        return task if await has_changed(session, turns, task, spelling) else None

    async def _says_enough(self, turns: list[Turn]) -> bool:
        """Whether this replay has just ended on an error, or its one turn ended the task."""
        session, stream_id = self._index.session, self._turn.stream_id
        record = await session.record(stream_id)
        if end_of(record) > record.next:
            return self._delivered
        _, frame = await last_event(session, stream_id, record) or (0, b"")
        payload = load_object(frame_payload(frame) or b"") or {}
        if payload.get("error") is not None:
            return self._delivered
        _, fields = unwrap(payload.get("result", payload)) or (None, {})
        return len(turns) == 1 and is_terminal(state_of(fields))
