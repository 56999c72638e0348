"""A model's or an agent's events as edits to the parts of an answer."""

import json
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, Final, NamedTuple, Protocol, TypeVar

from midstream import a2a, llm
from midstream.sse.payload_parser import PayloadParser
from midstream.sse.payload_reader import PayloadReader
from midstream.sse.payloads import json_or_none

EventT = TypeVar("EventT")

# The payloads that may tell of a tool that is no function. Chat's and Gemini's have no type.
_TELLING_TYPES: Final = (
    *("response.output_item.added", "response.output_item.done"),
    *("content_block_start", "content_block_delta", None),
    *("step.start", "step.delta", "content.delta"),
)
_INPUT_MEMBERS: Final = (
    *("input", "arguments", "code", "action", "actions"),
    *("operation", "queries", "revised_prompt"),
)


class Role(Enum):
    """What a part of an answer is."""

    TEXT = auto()
    REASONING = auto()
    REFUSAL = auto()
    CALL = auto()
    """A call of one of the caller's functions. Its text is the arguments."""
    HOSTED_CALL = auto()
    """A call of any other tool, such as one that the provider runs."""
    ARTIFACT = auto()
    MESSAGE = auto()
    """An agent's reply."""
    STATUS = auto()
    """What an agent says of its task. The name is the task's phase."""


class Edit(NamedTuple):
    """Adds `text` to the part with this `role`, `key` and `choice`, or replaces the part's text.

    `name` is a tool's or an artifact's, and may be given only by a part's first edit. If there is
    more than text, such as an agent's data or files, `described` is the text with words for that.
    """

    role: Role
    text: str
    key: str | int = 0
    name: str = ""
    choice: int = 0
    replace: bool = False
    described: str = ""


class Facts(NamedTuple):
    """What is known about an answer. `kind` is a dialect, `a2a`, `ai-sdk` or `ag-ui`."""

    kind: str | None = None
    metadata: llm.InferenceMetadata = llm.InferenceMetadata()
    task_id: str | None = None
    task_phase: str | None = None


class AnswerSource(Protocol[EventT]):
    """The reader of one kind of stream, and what its events mean for a display."""

    @property
    def reader(self) -> PayloadReader[EventT] | PayloadParser[EventT]: ...

    @property
    def marked(self) -> bool:
        """Whether an end mark has come."""

    def edits(self, event: EventT) -> Iterator[Edit]: ...

    def kind(self) -> str | None:
        """`None` until the stream has shown that it is of this kind."""

    def facts(self) -> Facts: ...

    def messages(self) -> list[llm.Message]: ...

    def failure(self) -> str | None:
        """Why a stream that is whole holds no whole answer."""


class ModelSource:
    def __init__(self) -> None:
        self.reader = llm.Reader()
        self.marked = False
        # The key of the hosted call at each index that the provider gave to one.
        self._hosted: dict[str, int] = {}
        self._hosted_count = 0

    def kind(self) -> str | None:
        return self.reader.dialect

    def facts(self) -> Facts:
        return Facts(self.kind(), self.reader.metadata)

    def messages(self) -> list[llm.Message]:
        return self.reader.messages

    def failure(self) -> str | None:
        return None

    def edits(self, event: llm.ResponsesEvent) -> Iterator[Edit]:
        match event:
            case llm.OutputTextDelta(delta, choice):
                yield Edit(Role.TEXT, delta, choice=choice)
            case llm.ReasoningDelta(delta, choice):
                yield Edit(Role.REASONING, delta, choice=choice)
            case llm.RefusalDelta(delta, choice):
                yield Edit(Role.REFUSAL, delta, choice=choice)
            case llm.FunctionCallStarted():
                yield Edit(Role.CALL, "", event.call, event.name, event.choice)
            case llm.FunctionCallArgumentsDelta():
                yield Edit(Role.CALL, event.delta, event.call, choice=event.choice)
            case llm.FunctionCallArgumentsDone():
                yield Edit(Role.CALL, event.arguments, event.call, "", event.choice, replace=True)
            case llm.ResponseCompleted() | llm.ResponseIncomplete():
                self.marked = True
            case llm.OtherResponseEvent() if event.type in _TELLING_TYPES and self.kind():
                yield from self._hosted_edits(as_object(json_or_none(event.data.encode())))

    def _hosted_edits(self, payload: dict[str, Any]) -> Iterator[Edit]:
        index = str(payload.get("output_index", payload.get("index")))
        item = as_object(payload.get("item") or payload.get("content_block") or payload.get("step"))
        kind, delta = str(item.get("type")), as_object(payload.get("delta"))
        if kind not in ("function_call", "tool_use") and kind.endswith(
            ("_call", "_use", "_request")
        ):
            is_new = payload.get("type") != "response.output_item.done"
            name = item.get("name") or kind.removesuffix("_call")
            yield self._hosted_edit(index, name, _input_of(item), is_new)._replace(replace=True)
        elif index in self._hosted and isinstance(text := delta.get("partial_json"), str):
            yield self._hosted_edit(index, "", text, False)
        elif str(delta.get("type")).endswith("_call"):
            name = delta.get("name") or delta["type"].removesuffix("_call")
            yield self._hosted_edit(index, name, _input_of(delta), False)._replace(replace=True)
        for candidate in _objects(payload.get("candidates")):
            for part in _objects(as_object(candidate.get("content")).get("parts")):
                if code := as_object(part.get("executableCode")):
                    yield self._hosted_edit("code", "code_execution", _input_of(code), True)
            if queries := as_object(candidate.get("groundingMetadata")).get("webSearchQueries"):
                edit = self._hosted_edit("search", "google_search", as_text(queries), False)
                yield edit._replace(replace=True)
        for choice in _objects(payload.get("choices")):
            delta = as_object(choice.get("delta"))
            for tool in _objects(delta.get("executed_tools")):
                place = f"executed {tool.get('index')}"
                edit = self._hosted_edit(place, tool.get("type"), _input_of(tool), False)
                yield edit._replace(replace=True)
            for call in _objects(delta.get("tool_calls")):
                if custom := as_object(call.get("custom")):
                    place = str(call.get("index"))
                    yield self._hosted_edit(place, custom.get("name"), _input_of(custom), False)

    def _hosted_edit(self, index: str, name: object, text: str, is_new: bool) -> Edit:
        if is_new or index not in self._hosted:
            self._hosted[index] = self._hosted_count
            self._hosted_count += 1
        return Edit(Role.HOSTED_CALL, text, self._hosted[index], str(name or ""))


class AgentSource:
    def __init__(self) -> None:
        self.reader = a2a.Reader()
        self.marked = False
        self._said: a2a.Message | None = None

    def kind(self) -> str | None:
        task = self.reader.task
        return "a2a" if task.id or task.status or task.message or task.error else None

    def facts(self) -> Facts:
        task = self.reader.task
        return Facts("a2a", task_id=task.id, task_phase=task.status.phase if task.status else None)

    def messages(self) -> list[llm.Message]:
        return []

    def failure(self) -> str | None:
        status = self.reader.task.status
        if status is None or status.phase not in ("failed", "rejected", "canceled"):
            return None
        words = f": {status.message.text}" if status.message and status.message.text else ""
        return f"the task ended as {status.phase}{words}"

    def edits(self, event: a2a.TaskEvent) -> Iterator[Edit]:
        # A snapshot or a message may be followed by more work, but a last status is not.
        self.marked = isinstance(event, a2a.StatusUpdate)
        match event:
            case a2a.ArtifactUpdate():
                yield _of_artifact(event.artifact, replace=not event.append)
            case a2a.Task(status=status):
                yield from (_of_artifact(artifact, replace=True) for artifact in event.artifacts)
                said = [message for message in event.history if message.from_agent]
                yield from self._say(status.message or next(reversed(said), None), status)
            case a2a.StatusUpdate(status=status):
                yield from self._say(status.message, status)
            case a2a.Message():
                yield from self._say(event, None)

    def _say(self, message: a2a.Message | None, status: a2a.TaskStatus | None) -> Iterator[Edit]:
        if message is not None and message.from_agent and message != self._said:
            self._said = message
            role, name = (Role.STATUS, status.phase) if status else (Role.MESSAGE, "")
            yield Edit(role, message.text, name=name, described=_describe(message.parts))


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[nested too deeply]"


def _objects(value: Any) -> list[dict[str, Any]]:
    return [as_object(item) for item in value] if isinstance(value, list) else []


def _input_of(call: dict[str, Any]) -> str:
    return as_text(next(filter(None, map(call.get, _INPUT_MEMBERS)), ""))


def _of_artifact(artifact: a2a.Artifact, *, replace: bool) -> Edit:
    key, name, described = artifact.artifact_id, artifact.name or "", _describe(artifact.parts)
    return Edit(Role.ARTIFACT, artifact.text, key, name, replace=replace, described=described)


def _describe(parts: list[a2a.Part]) -> str:
    return "".join(map(_describe_part, parts))


def _describe_part(part: a2a.Part) -> str:
    if part.text is not None:
        return part.text
    if part.data is not None:
        return as_text(part.data) + "\n"
    about = filter(None, [part.filename, part.media_type, part.url])
    return f"[file: {', '.join(about) or 'unnamed'}]\n"
