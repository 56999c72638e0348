"""Serving logged events to another request: those of one stream, or of all a task's turns."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from midstream.a2a.ending import parse_error, state_of
from midstream.a2a.types import ends_turn, is_terminal
from midstream.a2a.versions import Json, translate, unwrap, wrap
from midstream.agent import _format1
from midstream.agent._asking import NoTask
from midstream.agent._calls import Call, load_object
from midstream.agent._changes import has_changed
from midstream.agent._entering import POLL
from midstream.agent._turns import TaskLog, Turn, is_intact
from midstream.errors import EventsExpired
from midstream.formats import Audience
from midstream.formats.agents import AgentFormat, dump
from midstream.hub import State
from midstream.hub.interface import Failure, end_of, failure
from midstream.sse import encode
from midstream.sse.fields import frame_payload, parse_frame
from midstream.sse.payloads import error_message
from midstream.stores.contract import Ending

_MOVED_ON = Ending(
    State.FAILED,
    "task_changed",
    "The task goes on outside the logged streams. Subscribe without Last-Event-ID to follow it.",
)
_UNVERIFIED = failure("The agent would not say whether the task has changed since these events.")

_LONGEST_POLL = 0.5
# How often a task that is ahead of its log, or behind it, is looked at before that is reported.
_LOOKS, _LOOK_INTERVAL = 3, 0.2


class TurnCursor:
    """Reads a turn from its own `seq` on, in the binding, version and JSON-RPC id of `format`.

    The turn's failure is one more event. `None` as `seq` says that the reader has had that too.
    """

    written_at = 0.0

    def __init__(self, turn: Turn, seq: int | None, format: AgentFormat) -> None:
        record = turn.stream.record
        self.format = format
        self._turn = turn
        self._cursor = turn.stream.cursor(record.next if seq is None else seq)
        self._spent = seq is None
        self.interrupt = self._cursor.interrupt
        self.close = self._cursor.close

    async def read(self) -> bytes | None:
        turn = self._turn
        try:
            frames = None if self._spent else await self._cursor.read()
        except Failure as failure:
            if failure.event_id is None:
                raise
            self._spent = True
            return None if failure.ending.logged else await self._error_event(failure.ending)
        if frames and _format1.wrote(turn.stream):
            frames = _format1.without_first_ids(frames)
        if not frames or turn.call.envelope == self.format:
            return frames
        source = turn.call.envelope
        return b"".join(
            _restate(frame, source, self.format) for frame in frames.split(b"\n\n")[:-1]
        )

    async def _error_event(self, ending: Ending) -> bytes:
        # A turn that was followed from before its first event has learnt its ids since.
        turn = await Turn.of(await self._turn.stream.session.stream(self._turn.stream.id))
        has_seq = not ending.lapsed or await is_intact(turn.stream)
        event_id = f"{turn.name}:{turn.base + self._cursor.seq if has_seq else 'end'}"
        return self.format.error_event(ending.type, ending.message, event_id, Audience())


def _restate(frame: bytes, source: AgentFormat, target: AgentFormat) -> bytes:
    """A logged event of one request, as an event of another."""
    fields = parse_frame(frame)
    data, event_id = fields.data or b"", (fields.id or b"").decode()
    if (payload := load_object(data)) is None:
        return frame + b"\n\n"
    error = payload.get("error")
    if error is not None and source.jsonrpc == target.jsonrpc:
        return target.frame_error(target.seal({"error": error}), event_id)
    if error is not None or fields.event == b"error":
        error = parse_error(error_message(data), data)
        return target.frame_error(
            target.error_with_details(500, error.message, error.data), event_id
        )
    result = payload.get("result", payload) if source.jsonrpc else payload
    if source.spelling is not target.spelling and (found := unwrap(result)):
        result = translate(*found, source.spelling, target.spelling)
    lines = [] if fields.event is None else [b"event: " + fields.event]
    lines += [] if fields.retry is None else [b"retry: %d" % fields.retry]
    return b"\n".join(
        [*lines, b"data: " + _success(result, target), b"id: %b\n\n" % event_id.encode()]
    )


def _success(result: object, format: AgentFormat) -> bytes:
    return format.seal({"result": result}) if format.jsonrpc else dump(result)


class TaskCursor:
    """The task's events from some seq on, and then whatever must be said of what the log missed.

    It reads turn after turn. After the last it asks the agent for the task, since that may have
    changed without streaming, and closes with the task or an error if it has.
    """

    written_at = 0.0

    def __init__(
        self, log: TaskLog, call: Call, get_task: Callable[[], Awaitable[Json | NoTask]]
    ) -> None:
        self.format = call.envelope
        self._log = log
        self._get_task = get_task
        self._cursor: TurnCursor | None = None
        self.on_close: Callable[[], object] | None = None
        self._looks = 0
        self._delivered = False
        self._silent = False
        self._done = False

    async def seek(self, seq: int) -> None:
        """Find the turn that has the task's event `seq`, or will. Raises if there is none."""
        latest, _ = await self._log.state()
        is_last = True
        async for turn in self._log.newest_first(latest):
            record, own_seq = turn.stream.record, seq - turn.base
            is_lapsed = record.ending is not None and record.ending.lapsed
            if own_seq >= 0 and (is_last or is_lapsed or own_seq <= end_of(record)):
                turn.stream.check(own_seq)
                is_spent = not turn.is_running and not is_lapsed and own_seq == end_of(record)
                self._turn, self._first_seq = turn, None if is_spent else own_seq
                return
            if own_seq >= 0:
                break  # between two turns, so in a log that had expired
            is_last = False
        raise EventsExpired("the task's log does not reach back so far")

    async def has_nothing_left(self) -> bool:
        """Whether reading would end at once, with no event. Only before `open`."""
        latest, is_coming = await self._log.state()
        if self._first_seq is not None or is_coming:
            return False
        turns = await self._log.turns(latest)
        try:
            return not self._later(turns) and await self._missed_task(turns) is None
        except Failure:
            return False

    def open(self) -> None:
        self._cursor = TurnCursor(self._turn, self._first_seq, self.format)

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

    def _later(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns if turn.base > self._turn.base]

    async def _between_turns(self) -> bytes | None:
        """Open the next turn or conclude. Returns what is to be sent, if anything."""
        began = monotonic()
        while not self._silent:
            latest, is_coming = state = await self._log.state()
            turns = await self._log.turns(latest)
            if later := self._later(turns):
                previous = later[0].stream.meta.get("previous")
                if later[0] is turns[0] and previous not in (None, self._turn.stream.id):
                    raise EventsExpired("a turn expired before it was read")
                self._turn, self._first_seq, self._looks = later[0], 0, 0
                self.open()
                return None
            if is_coming:
                await asyncio.sleep(min(POLL + (monotonic() - began) / 4, _LONGEST_POLL))
                continue
            task = await self._missed_task(turns)
            if await self._log.state() != state:
                continue  # What looked unseen is a turn that has begun meanwhile.
            if task is None or ends_turn(state_of(task)):
                self._done = True
                # It is not in the log, and so has no id.
                snapshot = task and wrap("task", task, self.format.spelling)
                return None if snapshot is None else encode(_success(snapshot, self.format))
            self._looks += 1
            if self._looks == _LOOKS:
                raise Failure(_MOVED_ON)
            await asyncio.sleep(_LOOK_INTERVAL)
        return b""

    async def _missed_task(self, turns: list[Turn]) -> Json | None:
        """The current task, if the client needs it on top of the log."""
        if not turns:
            raise Failure(_UNVERIFIED)
        if await self._says_enough(turns):
            return None
        task = await self._get_task()
        if isinstance(task, NoTask):
            raise Failure(_UNVERIFIED)
        return task if await has_changed(turns, task, self.format.spelling) else None

    async def _says_enough(self, turns: list[Turn]) -> bool:
        """Whether this replay has just ended on an error, or its one turn ended the task."""
        stream = turns[-1].stream
        if stream.record.state is not State.COMPLETED:
            return self._delivered
        last = max(stream.record.next - 1, 0)
        frames = [segment.data async for segment in stream.segments(last, stream.record.next)]
        payload = load_object(frame_payload(b"".join(frames)[:-2]) or b"") or {}
        if payload.get("error") is not None:  # format 1 took such a turn for completed
            return self._delivered
        _, fields = unwrap(payload.get("result", payload)) or (None, {})
        return len(turns) == 1 and is_terminal(state_of(fields))
