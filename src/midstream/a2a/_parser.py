"""The work behind `Reader`: payloads of any version become typed events and a task."""

from typing import Any, Final

import msgspec

from midstream.a2a._progress import TaskProgress
from midstream.a2a.ending import EndWatch, parse_error
from midstream.a2a.types import (
    ArtifactUpdate,
    Message,
    OtherEvent,
    StatusUpdate,
    Task,
    TaskEvent,
)
from midstream.a2a.versions import Json, Spelling, is_v03_rest, unwrap, upgrade
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_parser import PayloadParser
from midstream.sse.payloads import DONE, error_message, load_json

_TYPES: Final[dict[str, type[TaskEvent]]] = {
    "task": Task,
    "message": Message,
    "statusUpdate": StatusUpdate,
    "artifactUpdate": ArtifactUpdate,
}


class TaskParser(PayloadParser[TaskEvent]):
    def __init__(self, version: str | None = None, max_event_bytes: Any = MAX_EVENT_BYTES) -> None:
        super().__init__(max_event_bytes)
        self.task = TaskProgress()
        self.end = EndWatch()
        self._version = version

    def _read(self, payload: bytes, events: list[TaskEvent]) -> None:
        response = None if payload.strip() == DONE else load_json(payload)
        if response is None:
            return
        if not isinstance(response, dict):
            raise ValueError("expected an object")
        if response.get("error") is not None:
            self._fail(error_message(payload), payload, events)
            return
        result = response.get("result", response)
        if not (found := unwrap(result)):
            events.append(OtherEvent(payload.decode()))
            return
        key, fields = found
        self.end.see(key, fields)
        if fields is result:
            upgrade(key, fields, Spelling.V03_JSONRPC)
        else:
            upgrade(key, fields, self._spelling(key, fields) if result is response else Spelling.V1)
        event = msgspec.convert(fields, _TYPES[key])
        self._began = True
        self._add(event, events)

    def _add(self, event: TaskEvent, events: list[TaskEvent]) -> None:
        self.task._apply(event)
        events.append(event)

    def _spelling(self, key: str, fields: Json) -> Spelling:
        if self._version is None and is_v03_rest(key, fields):
            self._version = "0.3"
        return Spelling.V03_REST if self._version == "0.3" else Spelling.V1

    def _fail(self, message: str, payload: bytes, events: list[TaskEvent]) -> None:
        error = parse_error(message, payload)
        self.task._apply(error)
        events.append(error)

    def _reported_error(self) -> str | None:
        return self.task.error

    def _has_ended(self) -> bool:
        return self.end.reached
