"""A model's or an agent's events as edits to the parts that the page shows."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from midstream import a2a, llm
from midstream.llm.events import CONTENT_EVENTS

Kind: TypeAlias = Literal["text", "aside", "refusal", "code"]
Facts: TypeAlias = dict[str, str | int | None]


class Edit(NamedTuple):
    """Adds `text` to the part named `key`, or replaces the part's text. The first sets the rest."""

    key: str
    kind: Kind
    title: str
    text: str
    replace: bool = False


class ModelAnswer:
    content = CONTENT_EVENTS

    def __init__(self) -> None:
        self.reader = llm.Reader()

    def edits(self, event: llm.ResponsesEvent) -> Iterator[Edit]:
        match event:
            case llm.OutputTextDelta():
                yield _of_choice(event.choice, "text", "text", "", event.delta)
            case llm.ReasoningDelta():
                yield _of_choice(event.choice, "reasoning", "aside", "Reasoning", event.delta)
            case llm.RefusalDelta():
                yield _of_choice(event.choice, "refusal", "refusal", "Refusal", event.delta)
            case llm.FunctionCallStarted():
                yield _of_choice(event.choice, event.call, "code", f"Tool call: {event.name}", "")
            case llm.FunctionCallArgumentsDelta():
                yield _of_choice(event.choice, event.call, "code", "Tool call", event.delta)
            case llm.FunctionCallArgumentsDone():
                edit = _of_choice(event.choice, event.call, "code", "Tool call", event.arguments)
                yield edit._replace(replace=True)

    @property
    def recognised(self) -> bool:
        return self.reader.dialect is not None

    def facts(self) -> Facts:
        # Not `reader.message`, which would join all the text for each update.
        answer = self.reader._answer
        metadata = answer.metadata(answer.in_order()[0])
        return {
            "Model": metadata.response_model,
            "Dialect": self.reader.dialect,
            "Stop reason": metadata.stop_reason,
            "Input tokens": metadata.input_tokens,
            "Cached tokens": metadata.cached_input_tokens,
            "Output tokens": metadata.output_tokens,
            "Reasoning tokens": metadata.reasoning_tokens,
        }


def _of_choice(choice: int, name: str | int, kind: Kind, title: str, text: str) -> Edit:
    if choice:
        title = f"Choice {choice + 1}{title and ' · '}{title}"
    return Edit(f"{choice}:{name}", kind, title, text)


class AgentAnswer:
    content = (a2a.ArtifactUpdate, a2a.Message)

    def __init__(self) -> None:
        self.reader = a2a.Reader()
        self._said: a2a.Message | None = None

    def edits(self, event: a2a.TaskEvent) -> Iterator[Edit]:
        match event:
            case a2a.ArtifactUpdate():
                yield _of_artifact(event.artifact, replace=not event.append)
            case a2a.Task():
                yield from (_of_artifact(artifact, replace=True) for artifact in event.artifacts)
                said = [message for message in event.history if message.from_agent]
                yield from self._say(event.status.message or next(reversed(said), None), event)
            case a2a.StatusUpdate():
                yield from self._say(event.status.message, event)
            case a2a.Message():
                yield from self._say(event, None)

    def _say(
        self, message: a2a.Message | None, occasion: a2a.Task | a2a.StatusUpdate | None
    ) -> Iterator[Edit]:
        if message is None or not message.from_agent or message == self._said:
            return
        self._said = message
        if occasion and occasion.status.phase == "working":
            yield Edit("progress", "aside", "Progress", _describe(message.parts) + "\n")
        else:
            yield Edit("message", "text", "Message", _describe(message.parts), replace=True)

    @property
    def recognised(self) -> bool:
        return True

    def facts(self) -> Facts:
        task = self.reader.task
        phase = task.status.phase if task.status else None
        return {"Dialect": "a2a", "Task": task.id, "Task state": phase}


def _of_artifact(artifact: a2a.Artifact, *, replace: bool) -> Edit:
    title = f"Artifact: {artifact.name}" if artifact.name else "Artifact"
    key = f"artifact:{artifact.artifact_id}"
    return Edit(key, "text", title, _describe(artifact.parts), replace)


def _describe(parts: list[a2a.Part]) -> str:
    return "".join(map(_describe_part, parts))


def _describe_part(part: a2a.Part) -> str:
    if part.text is not None:
        return part.text
    if part.data is not None:
        return json.dumps(part.data, ensure_ascii=False) + "\n"
    about = filter(None, [part.filename, part.media_type, part.url])
    return f"[file: {', '.join(about) or 'unnamed'}]\n"
