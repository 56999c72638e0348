"""An answer on the screen: as text while it arrives, as JSON, and in a summary."""

from typing import Any

import msgspec

from midstream import a2a
from midstream.cli._screen import Kind, Screen
from midstream.formats.answers import AnswerFold, Edit, Facts, Role


class MessageDisplay:
    """Shows the first choice as it arrives, and any others at the end."""

    def __init__(self, screen: Screen, fold: AnswerFold) -> None:
        self._screen = screen
        self._fold = fold
        # The name of each call on a terminal, and the text that has been shown of it.
        self._calls: dict[tuple[Role, str | int], tuple[str, list[str]]] = {}

    def show(self, edit: Edit) -> None:
        screen = self._screen
        if edit.choice != 0:
            return
        if edit.role is Role.TEXT:
            screen.write(edit.text)
        elif edit.role is Role.REFUSAL:
            screen.write(edit.text, Kind.REFUSAL, "Refusal: " if screen.is_terminal else "")
        elif screen.is_terminal and edit.role is Role.REASONING:
            screen.write(edit.text, Kind.ASIDE, "Reasoning: ")
        elif screen.is_terminal:
            self._show_call(edit)

    def _show_call(self, edit: Edit) -> None:
        part = edit.role, edit.key
        is_new = part not in self._calls
        name, shown = self._calls.setdefault(part, (edit.name, []))
        label = f"Call {int(edit.key) + 1}" if edit.role is Role.CALL else "Hosted call"
        text = edit.text
        if edit.replace:
            old = "".join(shown)
            if not text.startswith(old):
                shown[:] = [text]
                self._screen.write(text, Kind.CALL, f"{label}, in the end: {name} ", object())
                return
            text = text[len(old) :]
        if text or is_new:
            shown.append(text)
            self._screen.write(text, Kind.CALL, f"{label}: {name} ", part)

    def show_rest(self) -> None:
        """Show what had to wait for the end."""
        screen = self._screen
        first, *others = self._fold.messages()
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


class TaskDisplay:
    """An agent may replace what it sent, while output cannot be taken back.

    A terminal shows each new version. A pipe gets text live for as long as it only grows at its
    end, and else the final text when the stream ends.
    """

    def __init__(self, screen: Screen, task: a2a.TaskProgress, live: bool) -> None:
        self._screen = screen
        self._task = task
        self._live = live or screen.is_terminal
        self._shown: dict[str | int, list[str]] = {}
        self._sections = 0
        self._newest: str | int | None = None

    def show(self, edit: Edit) -> None:
        # Without artifacts, the last message is the answer, and is shown as such.
        is_aside = edit.role is Role.STATUS and (edit.name == "working" or self._shown)
        if edit.role is Role.ARTIFACT:
            self._show_artifact(edit)
        elif is_aside and edit.text and self._screen.is_terminal:
            self._sections += 1
            title = f"{edit.name.capitalize()}: "
            self._screen.write(edit.text, Kind.ASIDE, title, self._sections)

    def _show_artifact(self, edit: Edit) -> None:
        name, text, screen = edit.key, edit.text, self._screen
        if not self._live or not (text or name in self._shown):
            return
        is_new = name not in self._shown
        replaces = False
        if edit.replace and not is_new:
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

    def show_rest(self) -> None:
        text, screen = self._task.text, self._screen
        shown = "".join(piece for pieces in self._shown.values() for piece in pieces)
        if text.startswith(shown):
            screen.write(text[len(shown) :], key=self._sections)
        elif not screen.is_terminal:
            screen.write(text, key=self._sections + 1)


def as_json(fold: AnswerFold) -> dict[str, Any]:
    if task := fold.task:
        names = ("id", "context_id", "state", "text", "artifacts", "message", "error")
        return {name: msgspec.to_builtins(getattr(task, name)) for name in names}
    first, *others = msgspec.to_builtins(fold.messages())
    return {**first, "other_choices": others} if others else {**first}


def summarise(facts: Facts, seconds: float | None) -> list[str]:
    """The parts of a summary, given the time from the first content to the end."""
    metadata = facts.metadata
    parts = [f"task {facts.task_phase}"] if facts.task_phase else []
    if metadata.stop_reason:
        parts.append(f"stop reason {metadata.stop_reason}")
    counts = {"input": metadata.input_tokens, "output": metadata.output_tokens}
    usage = [f"{count:,} {name}" for name, count in counts.items() if count is not None]
    if usage:
        parts.append(" and ".join(usage) + " tokens")
    if seconds and metadata.output_tokens:
        parts.append(f"{metadata.output_tokens / seconds:,.0f} tokens/s")
    return parts
