"""Folding a stream's events into updates of its answer, each of a bounded size."""

from typing import Literal, TypeAlias

from msgspec import Struct

from midstream.errors import StreamFailed, StreamTruncated
from midstream.formats.answers import AnswerFold, Edit, Role, describe
from midstream.stores.contract import Segment

Kind: TypeAlias = Literal["text", "aside", "refusal", "code"]

# The page keeps this much of the end of a part (static/progress.js), so no more is sent.
PART_CHARACTERS = 100_000
_LABEL_CHARACTERS = 200
_PROBLEM_CHARACTERS = 2000

# How the page shows each part, and under what title.
_LOOKS: dict[Role, tuple[Kind, str]] = {
    Role.TEXT: ("text", ""),
    Role.REASONING: ("aside", "Reasoning"),
    Role.REFUSAL: ("refusal", "Refusal"),
    Role.CALL: ("code", "Tool call"),
    Role.HOSTED_CALL: ("code", "Hosted tool call"),
    Role.ARTIFACT: ("text", "Artifact"),
    Role.MESSAGE: ("text", "Message"),
    Role.STATUS: ("aside", "Progress"),
}


class Part(Struct):
    """What was added to one part. If `omitted` characters precede `text`, it is all that shows."""

    key: str
    kind: Kind
    title: str
    text: str = ""
    omitted: int = 0
    replace: bool = False


class Fold:
    """Gathers the edits of an answer into updates for the page."""

    def __init__(self) -> None:
        self.first_token_at: float | None = None
        self._answer = AnswerFold()
        self._broken_off = False
        self._at = 0.0
        self._parts: dict[str, Part] = {}
        self._texts: dict[str, list[str]] = {}

    @property
    def recognised(self) -> bool | None:
        """Whether the stream holds an answer; `None` until it shows that."""
        if self._answer.recognised:
            return True
        return False if self._answer.error else None

    @property
    def problem(self) -> str | None:
        """Why the answer is not whole, once that is known."""
        error = self._answer.error
        if error is None or not (self.recognised or isinstance(error, StreamFailed)):
            return None
        is_expected = self._broken_off and isinstance(error, StreamTruncated)
        return None if is_expected else describe(error)[:_PROBLEM_CHARACTERS]

    def facts(self) -> dict[str, str | int]:
        known = self._answer.facts()
        metadata = known.metadata
        facts = {
            "Model": metadata.response_model,
            "Dialect": known.kind,
            "Task": known.task_id,
            "Task state": known.task_phase,
            "Stop reason": metadata.stop_reason,
            "Input tokens": metadata.input_tokens,
            "Cached tokens": metadata.cached_input_tokens,
            "Output tokens": metadata.output_tokens,
            "Reasoning tokens": metadata.reasoning_tokens,
        }
        return {
            name: value if isinstance(value, int) else value[:_LABEL_CHARACTERS]
            for name, value in facts.items()
            if value is not None
        }

    def push(self, segment: Segment) -> None:
        self._at = segment.at
        self._apply(self._answer.push(segment.data))

    def finish(self, *, broken_off: bool) -> None:
        """End the answer. That it is truncated is no news if the stream was `broken_off`."""
        self._broken_off = broken_off
        self._apply(self._answer.finish())

    def take_parts(self) -> list[Part]:
        """The changes since the last call."""
        parts, self._parts = self._parts, {}
        for key, part in parts.items():
            text = "".join(self._texts.pop(key))
            part.omitted = max(0, len(text) - PART_CHARACTERS)
            part.text = text[part.omitted :]
        return list(parts.values())

    def _apply(self, edits: list[Edit]) -> None:
        if self.first_token_at is None and self._answer.begun:
            self.first_token_at = self._at
        for edit in map(_as_shown, edits):
            key = f"{edit.choice}:{edit.role.name.lower()}:{edit.key}"[:_LABEL_CHARACTERS]
            if key not in self._parts:
                self._parts[key] = Part(key, _LOOKS[edit.role][0], _title(edit))
                self._texts[key] = []
            if edit.replace:
                self._parts[key].replace = True
                self._texts[key].clear()
            self._texts[key].append(edit.text)


def _as_shown(edit: Edit) -> Edit:
    """What an agent says while it works is listed. Anything else replaces its last message."""
    text = edit.described or edit.text
    if edit.role is Role.STATUS and edit.name == "working":
        return Edit(Role.STATUS, text + "\n")
    if edit.role in (Role.STATUS, Role.MESSAGE):
        return Edit(Role.MESSAGE, text, replace=True)
    return edit._replace(text=text) if edit.described else edit


def _title(edit: Edit) -> str:
    title = _LOOKS[edit.role][1] + (edit.name and f": {edit.name}")
    if edit.choice:
        title = f"Choice {edit.choice + 1}{title and ' · '}{title}"
    return title[:_LABEL_CHARACTERS]
