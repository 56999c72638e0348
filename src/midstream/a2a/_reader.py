"""Read an A2A stream into typed events and a task."""

from typing import Final, Literal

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
from midstream.sse.payload_reader import PayloadReader
from midstream.sse.payloads import DONE, error_message, load_json

_TYPES: Final[dict[str, type[TaskEvent]]] = {
    "task": Task,
    "message": Message,
    "statusUpdate": StatusUpdate,
    "artifactUpdate": ArtifactUpdate,
}


class Reader(PayloadReader[TaskEvent]):
    """Turns the bytes of an A2A stream into typed events, and keeps its `task` up to date.

    It reads protocol 1.0 and 0.3, over JSON-RPC and HTTP+JSON, into the same types: `Task`,
    `Message`, `StatusUpdate`, `ArtifactUpdate`, `AgentError` and `OtherEvent`.

    A stream is complete if its task ends in a terminal or interrupted state, or if it ends with a
    message that is not about a task under way. A task that ends as `failed` is such a stream, so
    look at `task.status.phase` before using the text.

    `version` matters only over HTTP+JSON, where 0.3 wraps the data of a part in one more object.
    Without it, that is undone from the first event that could not be 1.0.
    """

    def __init__(
        self,
        version: Literal["1.0", "0.3"] | None = None,
        *,
        max_event_bytes: int = MAX_EVENT_BYTES,
    ) -> None:
        if version not in (None, "1.0", "0.3"):
            raise ValueError(f"version must be '1.0' or '0.3', not {version!r}")
        super().__init__(max_event_bytes)
        self._task = TaskProgress()
        self._version = version
        self._end = EndWatch()

    @property
    def task(self) -> TaskProgress:
        """The task so far. It stays readable after an error."""
        return self._task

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
        self._end.see(key, fields)
        if fields is result:
            upgrade(key, fields, Spelling.V03_JSONRPC)
        else:
            upgrade(key, fields, self._spelling(key, fields) if result is response else Spelling.V1)
        event = msgspec.convert(fields, _TYPES[key])
        self._began = True
        self._add(event, events)

    def _add(self, event: TaskEvent, events: list[TaskEvent]) -> None:
        self._task._apply(event)
        events.append(event)

    def _spelling(self, key: str, fields: Json) -> Spelling:
        if self._version is None and is_v03_rest(key, fields):
            self._version = "0.3"
        return Spelling.V03_REST if self._version == "0.3" else Spelling.V1

    def _fail(self, message: str, payload: bytes, events: list[TaskEvent]) -> None:
        error = parse_error(message, payload)
        self._task._apply(error)
        events.append(error)

    def _reported_error(self) -> str | None:
        return self._task.error

    def _has_ended(self) -> bool:
        return self._end.reached
