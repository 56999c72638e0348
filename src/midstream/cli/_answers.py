"""A model's answer or an agent's task: how it is shown, and how it went."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from midstream import a2a, llm
from midstream.cli._screen import Kind, Screen
from midstream.errors import MidstreamError, StreamFailed
from midstream.llm.events import CONTENT_EVENTS
from midstream.sse.payload_reader import PayloadReader

EventT = TypeVar("EventT")


class Answer(ABC, Generic[EventT]):
    """Feeds a reader, and shows its events if there is a screen.

    `begun` says whether any content has come, and `recognised` whether the stream is of its kind.
    """

    _reader: PayloadReader[EventT]

    def __init__(self, screen: Screen | None) -> None:
        self.begun = False
        self._screen = screen

    def push(self, chunk: bytes) -> None:
        self._take(lambda: self._reader.push(chunk))

    def finish(self) -> None:
        """Raise unless the answer is complete."""
        self._take(self._reader.finish)

    def _take(self, read: Callable[[], list[EventT]]) -> None:
        events: list[EventT] = []
        try:
            events = read()
        except MidstreamError as error:
            events = error.events
            raise
        finally:
            self.begun = self.begun or any(map(self._is_content, events))
            if self._screen:
                for event in events:
                    self._show(event, self._screen)

    @property
    @abstractmethod
    def recognised(self) -> bool: ...

    @abstractmethod
    def _is_content(self, event: EventT) -> bool: ...

    @abstractmethod
    def _show(self, event: EventT, screen: Screen) -> None: ...

    @abstractmethod
    def show_rest(self, screen: Screen) -> None:
        """Show what had to wait for the end."""

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    @abstractmethod
    def facts(self, seconds: float | None) -> list[str]:
        """The parts of a summary, given the time from the first content to the end."""


class ModelAnswer(Answer[llm.ResponsesEvent]):
    _reader: llm.Reader

    def __init__(self, screen: Screen | None) -> None:
        super().__init__(screen)
        self._reader = llm.Reader()
        self._names: dict[int, str] = {}
        self._streamed_calls: set[int] = set()

    @property
    def recognised(self) -> bool:
        return self._reader.dialect is not None

    def _is_content(self, event: llm.ResponsesEvent) -> bool:
        return isinstance(event, CONTENT_EVENTS)

    def _show(self, event: llm.ResponsesEvent, screen: Screen) -> None:
        match event:
            case llm.OutputTextDelta(choice=0):
                screen.write(event.delta)
            case llm.RefusalDelta(choice=0):
                screen.write(event.delta, Kind.REFUSAL, "Refusal: " if screen.is_terminal else "")
            case _ if not screen.is_terminal:
                pass
            case llm.ReasoningDelta(choice=0):
                screen.write(event.delta, Kind.ASIDE, "Reasoning: ")
            case llm.FunctionCallStarted(choice=0):
                self._names[event.call] = event.name
                self._show_arguments("", event.call, screen)
            case llm.FunctionCallArgumentsDelta(choice=0):
                self._streamed_calls.add(event.call)
                self._show_arguments(event.delta, event.call, screen)
            case llm.FunctionCallArgumentsDone(choice=0) if event.call not in self._streamed_calls:
                if event.arguments:
                    self._show_arguments(event.arguments, event.call, screen)

    def _show_arguments(self, text: str, call: int, screen: Screen) -> None:
        screen.write(text, Kind.CALL, f"Call {call + 1}: {self._names.get(call, '')} ", call)

    def show_rest(self, screen: Screen) -> None:
        first, *others = self._reader.messages
        if first.choice != 0:
            screen.write(first.text)
        # Calls may arrive interleaved, and a program wants each in one piece.
        if not screen.is_terminal or first.choice != 0:
            for number, call in enumerate(first.tool_calls):
                screen.write(f"{call.name}({call.arguments})", Kind.CALL, key=number)
        for other in others:
            calls = [f"\n{call.name}({call.arguments})" for call in other.tool_calls]
            text = "".join([other.text, other.refusal, *calls])
            screen.write(text, title=f"Choice {other.choice + 1}: ", key=other.choice)

    def as_json(self) -> dict[str, Any]:
        first, *others = msgspec.to_builtins(self._reader.messages)
        return {**first, "other_choices": others} if others else {**first}

    def facts(self, seconds: float | None) -> list[str]:
        metadata = self._reader.message.metadata
        facts = []
        if metadata.stop_reason:
            facts.append(f"stop reason {metadata.stop_reason}")
        counts = {"input": metadata.input_tokens, "output": metadata.output_tokens}
        usage = [f"{count:,} {name}" for name, count in counts.items() if count is not None]
        if usage:
            facts.append(" and ".join(usage) + " tokens")
        if seconds and metadata.output_tokens:
            facts.append(f"{metadata.output_tokens / seconds:,.0f} tokens/s")
        return facts


class AgentAnswer(Answer[a2a.TaskEvent]):
    """An agent may replace what it sent, while output cannot be taken back.

    A terminal shows each new version. A pipe gets text live for as long as it only grows at its
    end, and else the final text when the stream ends.
    """

    _reader: a2a.Reader

    def __init__(self, screen: Screen | None, live: bool) -> None:
        super().__init__(screen)
        self._reader = a2a.Reader()
        self._live = live or bool(screen and screen.is_terminal)
        self._shown: dict[str, list[str]] = {}
        self._sections = 0
        self._newest: str | None = None

    @property
    def recognised(self) -> bool:
        task = self._reader.task
        return bool(task.id or task.status or task.message)

    def finish(self) -> None:
        super().finish()
        status = self._reader.task.status
        if status and status.phase in ("failed", "rejected", "canceled"):
            words = f": {status.message.text}" if status.message and status.message.text else ""
            raise StreamFailed(f"the task ended as {status.phase}{words}")

    def _is_content(self, event: a2a.TaskEvent) -> bool:
        return isinstance(event, a2a.ArtifactUpdate | a2a.Message)

    def _show(self, event: a2a.TaskEvent, screen: Screen) -> None:
        match event:
            case a2a.ArtifactUpdate():
                self._show_artifact(event.artifact, event.append, screen)
            case a2a.Task():
                for artifact in event.artifacts:
                    self._show_artifact(artifact, False, screen)
            case a2a.StatusUpdate(status=status) if screen.is_terminal and status.message:
                # Without artifacts, the last message is the answer, and is shown as such.
                if status.message.text and (status.phase == "working" or self._shown):
                    self._sections += 1
                    title = f"{status.phase.capitalize()}: "
                    screen.write(status.message.text, Kind.ASIDE, title, self._sections)

    def _show_artifact(self, artifact: a2a.Artifact, append: bool, screen: Screen) -> None:
        name, text = artifact.artifact_id, artifact.text
        if not self._live or not (text or name in self._shown):
            return
        is_new = name not in self._shown
        replaces = False
        if not (is_new or append):
            old = "".join(self._shown[name])
            replaces = not text.startswith(old)
            text = text if replaces else text[len(old) :]
        if not (text or replaces):
            return
        if not screen.is_terminal and (replaces or not (is_new or name == self._newest)):
            self._live = False
            return
        if screen.is_terminal and (replaces or name != self._newest):
            self._sections += 1
        self._newest = name
        if is_new or replaces:
            self._shown[name] = []
        self._shown[name].append(text)
        screen.write(text, title="(replaced) " if replaces else "", key=self._sections)

    def show_rest(self, screen: Screen) -> None:
        text = self._reader.task.text
        shown = "".join(piece for pieces in self._shown.values() for piece in pieces)
        if text.startswith(shown):
            screen.write(text[len(shown) :], key=self._sections)
        elif not screen.is_terminal:
            screen.write(text, key=self._sections + 1)

    def as_json(self) -> dict[str, Any]:
        task = self._reader.task
        names = ("id", "context_id", "state", "text", "artifacts", "message", "error")
        return {name: msgspec.to_builtins(getattr(task, name)) for name in names}

    def facts(self, seconds: float | None) -> list[str]:
        status = self._reader.task.status
        return [f"task {status.phase}"] if status else []
