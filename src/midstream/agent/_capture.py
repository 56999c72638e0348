"""The agent's answer to a streaming call, on its way into the log."""

import logging
import re
from typing import Protocol

from midstream.a2a.ending import EndWatch
from midstream.a2a.formatting import frame
from midstream.a2a.versions import Json, unwrap
from midstream.asgi._agent._envelope import kept_lines, load_object
from midstream.asgi._capture import Capture
from midstream.errors import InvalidPayload
from midstream.hub._appender import Appender
from midstream.hub._endings import failure
from midstream.sse.fields import parse_frame
from midstream.sse.framing import LF
from midstream.sse.wire import label
from midstream.stores.contract import Ending

logger = logging.getLogger("midstream.asgi")

STOPPED_EARLY = failure("The agent's stream stopped before its task finished or asked for input.")
NOT_UTF8 = failure("The agent sent an event that is not valid UTF-8.")

_FITS_EVENT_ID = re.compile(r"[^\r\n\0\ud800-\udfff]+")
# Most events begin so, with or without a JSON-RPC envelope, and need not be parsed.
_ARTIFACT_UPDATE = re.compile(rb'data: \{[^{]*(?:\{[^{]*)?"artifact(?:Update)?": ?\{')


class Numbering(Protocol):
    """What makes a stream a turn of its task."""

    async def enter_turn(self, stream_id: str, task_id: str, first_event: Json) -> int | None:
        """The task's seq for the stream's first event, or `None` if it stays out of that log."""

    def leave_turn(self) -> None:
        """The stream gets no more events."""


class TaskCapture(Capture):
    """Gives events their task's ids, and fails a stream that stops in the middle of the task.

    Only the first event can say which task it is, so that one waits for `numbering`.
    """

    def __init__(
        self, appender: Appender, max_event_bytes: int, numbering: Numbering | None
    ) -> None:
        super().__init__(appender, max_event_bytes, replace_ids=True)
        self._numbering = numbering
        self._is_named = numbering is None
        self._waiting: list[bytes] = []
        self._name = appender.feed.stream_id
        self._base = 0
        self._end = EndWatch()

    @property
    def seen_to_end(self) -> bool:
        return self._end.reached

    def finish(self) -> None:
        super().finish()
        self._log_waiting()
        if not self._end.reached and self._appender.accepting:
            self._fail(STOPPED_EARLY)
        if self._numbering is not None:
            self._numbering.leave_turn()  # now, so that it takes no commit of its own

    def _fail(self, ending: Ending) -> None:
        logger.error("Stream %s failed. %s", label(self._appender.feed.stream_id), ending.message)
        self._appender.end(ending)

    def _keep(self, event: bytes) -> bool:
        if not self._is_named:
            self._waiting.append(event)
            return True
        appender = self._appender
        event_id = f"{self._name}:{self._base + appender.next_seq}"
        try:
            if _ARTIFACT_UPDATE.match(event) and LF not in event:
                self._end.see("artifactUpdate", {})
                return appender.add(frame(event[6:], event_id))
            return appender.add(self._follow_and_frame(event, event_id))
        except InvalidPayload:
            self._fail(NOT_UTF8)
            return False

    def _follow_and_frame(self, event: bytes, event_id: str) -> bytes:
        fields = parse_frame(event)
        data = fields.data or b""
        if fields.event == b"error":
            self._end.reached = True
        if (payload := load_object(data)) is not None:
            self._follow(payload)
        return kept_lines(fields) + frame(data, event_id)

    async def _flush(self) -> None:
        if self._numbering is None or not self._waiting:
            await super()._flush()
            return
        task = _task_of(load_object(parse_frame(self._waiting[0]).data or b"") or {})
        if task and (base := await self._numbering.enter_turn(self._name, *task)) is not None:
            self._name, self._base = task[0], base
        self._log_waiting()

    def _log_waiting(self) -> None:
        self._is_named = True
        while self._waiting and self._appender.accepting:
            self._keep(self._waiting.pop(0))

    def _follow(self, payload: Json) -> None:
        if payload.get("error") is not None:
            self._end.reached = True
        elif event := unwrap(payload.get("result", payload)):
            self._end.see(*event)


def _task_of(payload: Json) -> tuple[str, Json] | None:
    """The id of the task that an event is about, and the event's fields."""
    key, fields = unwrap(payload.get("result", payload)) or ("message", {})
    task_id = fields.get("id" if key == "task" else "taskId")
    if key == "message" or not isinstance(task_id, str) or not _FITS_EVENT_ID.fullmatch(task_id):
        return None
    return task_id, fields
