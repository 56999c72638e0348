"""A task, put together from the events of its stream."""

import msgspec

from midstream.a2a.types import (
    AgentError,
    Artifact,
    ArtifactUpdate,
    Message,
    StatusUpdate,
    Task,
    TaskEvent,
    TaskStatus,
)


class TaskProgress:
    """What a stream has said about its task so far.

    Attributes:
        id: The task's id; `None` before the first event, and for a reply that is one message.
        context_id: The id of the conversation.
        status: The latest status.
        message: The agent's last message, whether an event, in a status or in the history.
        error: The message of the error that the agent reported, or `None`.
    """

    def __init__(self) -> None:
        self.id: str | None = None
        self.context_id: str | None = None
        self.status: TaskStatus | None = None
        self.message: Message | None = None
        self.error: str | None = None
        self._artifacts: dict[str, Artifact] = {}

    @property
    def state(self) -> str | None:
        """The latest state as it was sent: `TASK_STATE_COMPLETED` in 1.0, `completed` in 0.3."""
        return self.status.state if self.status else None

    @property
    def artifacts(self) -> list[Artifact]:
        """The artifacts as they now stand, in order of first appearance."""
        return [_copy(artifact) for artifact in self._artifacts.values()]

    @property
    def text(self) -> str:
        """The text of the artifacts or, if they hold none, of the agent's last message."""
        text = "".join([artifact.text for artifact in self._artifacts.values()])
        return text or (self.message.text if self.message else "")

    def __repr__(self) -> str:
        return f"<TaskProgress id={self.id!r} state={self.state!r}>"

    def _apply(self, event: TaskEvent) -> None:
        match event:
            case ArtifactUpdate():
                self._identify(event.task_id, event.context_id)
                self._store(event.artifact, event.append)
            case StatusUpdate():
                self._identify(event.task_id, event.context_id)
                self._set_status(event.status)
            case Task():
                self._identify(event.id, event.context_id)
                for artifact in event.artifacts:
                    self._store(artifact, append=False)
                for message in event.history:
                    self._hear(message)
                self._set_status(event.status)
            case Message():
                self._identify(event.task_id, event.context_id)
                self._hear(event)
            case AgentError():
                self.error = self.error or event.message

    def _identify(self, task_id: str | None, context_id: str | None) -> None:
        self.id = task_id or self.id
        self.context_id = context_id or self.context_id

    def _set_status(self, status: TaskStatus) -> None:
        self.status = status
        if status.message:
            self._hear(status.message)

    def _hear(self, message: Message) -> None:
        if message.from_agent:
            self.message = message

    def _store(self, piece: Artifact, append: bool) -> None:
        whole = self._artifacts.get(piece.artifact_id) if append else None
        if whole is None:
            self._artifacts[piece.artifact_id] = _copy(piece)
            return
        whole.parts.extend(piece.parts)
        if piece.metadata and whole.metadata is not None:
            whole.metadata.update(piece.metadata)
        elif piece.metadata:
            merged = msgspec.structs.replace(whole, metadata=dict(piece.metadata))
            self._artifacts[piece.artifact_id] = merged


def _copy(artifact: Artifact) -> Artifact:
    """The stored artifacts grow in place, which must not show in those that a caller holds."""
    metadata = None if artifact.metadata is None else dict(artifact.metadata)
    return msgspec.structs.replace(artifact, parts=list(artifact.parts), metadata=metadata)
