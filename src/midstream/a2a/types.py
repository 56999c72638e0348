"""The objects of an A2A stream. They encode as the JSON of protocol 1.0."""

from typing import Any

import msgspec

_TERMINAL = frozenset({"completed", "failed", "canceled", "rejected"})
_INTERRUPTED = frozenset({"input-required", "auth-required"})
_SYNONYMS = {"cancelled": "canceled", "unspecified": "unknown"}


def phase_of(state: str) -> str:
    """A task state of any version and binding, spelled as 0.3 spells it over JSON-RPC."""
    name = state.lower().removeprefix("task_state_").replace("_", "-")
    return _SYNONYMS.get(name, name)


def is_terminal(state: str) -> bool:
    return phase_of(state) in _TERMINAL


def ends_turn(state: str) -> bool:
    """Whether a stream may end in this state: the task is over, or waits for its client."""
    phase = phase_of(state)
    return phase in _TERMINAL or phase in _INTERRUPTED


def is_from_user(role: str) -> bool:
    return role.lower() in ("user", "role_user")


class _Object(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    pass


class Part(_Object, frozen=True):
    """One piece of content: `text`, a file's `raw` bytes or its `url`, or JSON `data`.

    `raw` stays as it was sent, in base64.
    """

    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = None
    filename: str | None = None
    media_type: str | None = None
    metadata: dict[str, Any] | None = None


def _text_of(parts: list[Part]) -> str:
    return "".join([part.text for part in parts if part.text])


class Message(_Object, frozen=True):
    """What the user or the agent said. As an event, it is a reply that needs no task."""

    message_id: str = ""
    role: str = ""
    parts: list[Part] = []
    task_id: str | None = None
    context_id: str | None = None
    metadata: dict[str, Any] | None = None
    extensions: list[str] = []
    reference_task_ids: list[str] = []

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return _text_of(self.parts)

    @property
    def from_agent(self) -> bool:
        """Whether `role`, which is kept as it was sent, names the agent."""
        return self.role.lower() in ("agent", "role_agent")


class Artifact(_Object, frozen=True):
    """An output of a task, or in an `ArtifactUpdate` a piece of one."""

    artifact_id: str = ""
    parts: list[Part] = []
    name: str | None = None
    description: str | None = None
    metadata: dict[str, Any] | None = None
    extensions: list[str] = []

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return _text_of(self.parts)


class TaskStatus(_Object, frozen=True):
    """A task's `state` as it was sent, and what the agent said about it."""

    state: str = "TASK_STATE_UNSPECIFIED"
    message: Message | None = None
    timestamp: str | None = None

    @property
    def phase(self) -> str:
        """The state in one spelling for every version.

        It is `submitted`, `working`, `input-required`, `auth-required`, `completed`, `failed`,
        `canceled`, `rejected` or `unknown`.
        """
        return phase_of(self.state)


class Task(_Object, frozen=True):
    """A snapshot of a task."""

    id: str
    status: TaskStatus
    context_id: str | None = None
    artifacts: list[Artifact] = []
    history: list[Message] = []
    metadata: dict[str, Any] | None = None


class StatusUpdate(_Object, frozen=True):
    """A task has a new status."""

    task_id: str
    status: TaskStatus
    context_id: str | None = None
    metadata: dict[str, Any] | None = None


class ArtifactUpdate(_Object, frozen=True):
    """A task's artifact was created or replaced or, with `append`, extended."""

    task_id: str
    artifact: Artifact
    context_id: str | None = None
    append: bool = False
    last_chunk: bool = False
    metadata: dict[str, Any] | None = None


class StreamResponse(_Object, frozen=True):
    """The `result` of a streamed response. Exactly one of its fields is set."""

    task: Task | None = None
    message: Message | None = None
    status_update: StatusUpdate | None = None
    artifact_update: ArtifactUpdate | None = None


class AgentError(_Object, frozen=True):
    """An error that the agent reported.

    Over JSON-RPC, `code` is the JSON-RPC code. Over HTTP+JSON it is the HTTP status, and `data`
    holds the error's `details`.
    """

    code: int | None
    message: str
    data: Any = None


class OtherEvent(_Object, frozen=True):
    """An event that is none of the protocol's, with its `data` as it was sent."""

    data: str


class _Response(msgspec.Struct, frozen=True, tag_field="jsonrpc", tag="2.0", gc=False):
    pass


class SuccessResponse(_Response, frozen=True):
    """A JSON-RPC response to the request `id`. In a stream, `result` is a `StreamResponse`."""

    id: int | str | None
    result: Any


class ErrorResponse(_Response, frozen=True):
    """A JSON-RPC error in answer to the request `id`."""

    id: int | str | None
    error: AgentError


TaskEvent = Task | Message | StatusUpdate | ArtifactUpdate | AgentError | OtherEvent
