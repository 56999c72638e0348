"""The streams of A2A agents: format them and read them, with no I/O and no SDK."""

from midstream.a2a._progress import TaskProgress
from midstream.a2a._reader import Reader
from midstream.a2a.formatting import format_json_as_sse, format_response_as_sse
from midstream.a2a.types import (
    AgentError,
    Artifact,
    ArtifactUpdate,
    ErrorResponse,
    Message,
    OtherEvent,
    Part,
    StatusUpdate,
    StreamResponse,
    SuccessResponse,
    Task,
    TaskEvent,
    TaskStatus,
)

__all__ = [
    "AgentError",
    "Artifact",
    "ArtifactUpdate",
    "ErrorResponse",
    "Message",
    "OtherEvent",
    "Part",
    "Reader",
    "StatusUpdate",
    "StreamResponse",
    "SuccessResponse",
    "Task",
    "TaskEvent",
    "TaskProgress",
    "TaskStatus",
    "format_json_as_sse",
    "format_response_as_sse",
]
