"""Read an A2A stream into typed events and a task."""

from typing import Literal

from midstream.a2a._parser import TaskParser
from midstream.a2a._progress import TaskProgress
from midstream.a2a.types import TaskEvent
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_reader import PayloadReader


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

    _parser: TaskParser

    def __init__(
        self,
        version: Literal["1.0", "0.3"] | None = None,
        *,
        max_event_bytes: int = MAX_EVENT_BYTES,
    ) -> None:
        if version not in (None, "1.0", "0.3"):
            raise ValueError(f"version must be '1.0' or '0.3', not {version!r}")
        self._parser = TaskParser(version, max_event_bytes)

    @property
    def task(self) -> TaskProgress:
        """The task so far. It stays readable after an error."""
        return self._parser.task
