"""Folding a stream's events into updates of its answer, each of a bounded size."""

import asyncio
from typing import Literal, TypeAlias

from msgspec import Struct

from midstream.errors import MidstreamError, StreamFailed
from midstream.formats.answers import AnswerFold, Edit, Role
from midstream.hub.interface import frames_of
from midstream.stores.contract import Segment
from midstream.stores.limits import CHUNK_BYTES, MIB

Kind: TypeAlias = Literal["text", "aside", "refusal", "code"]

# The page keeps so many parts, and so much of the end of each (static/progress.js).
_MOST_PARTS = 200
_PART_CHARACTERS = 100_000
_LABEL_CHARACTERS = 200

# A larger segment is folded in a thread. Parsing JSON holds the loop even from there, and each line
# or value takes many times its size, so an event that is past either of these limits is left out.
_QUICK_BYTES = 2 * CHUNK_BYTES
_MOST_BYTES = 16 * MIB
_MOST_VALUES = 100_000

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


class ShownPart(Struct):
    """What was added to one part. If `omitted` characters precede `text`, it is all that shows."""

    key: str
    kind: Kind
    title: str
    text: str = ""
    omitted: int = 0
    replace: bool = False


class Fold:
    """Gathers the edits of an answer into updates for the page.

    Attributes:
        left_out: How many events were too large to be read.
    """

    def __init__(self) -> None:
        self.first_token_at: float | None = None
        self.left_out = 0
        self._answer = AnswerFold()
        self._at = 0.0
        self._keys: set[str] = set()
        self._parts: dict[str, ShownPart] = {}
        self._texts: dict[str, list[str]] = {}

    @property
    def recognised(self) -> bool | None:
        """Whether the stream holds an answer; `None` until it shows that."""
        if self._answer.recognised:
            return True
        return False if self._answer.error else None

    @property
    def fault(self) -> MidstreamError | None:
        """What `midstream read` fails on, unless it is only that the stream holds no answer."""
        error = self._answer.error
        is_answer = self.recognised or isinstance(error, StreamFailed)
        return error if is_answer and not self.left_out else None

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

    async def push(self, segment: Segment) -> None:
        self._at = segment.at
        if len(segment.data) <= _QUICK_BYTES:
            self._apply(self._answer.push(segment.data))
        else:
            await asyncio.to_thread(self._push_large, segment)

    def finish(self) -> None:
        self._apply(self._answer.finish())

    def take_parts(self) -> list[ShownPart]:
        """The changes since the last call."""
        parts, self._parts = self._parts, {}
        for key, part in parts.items():
            text = "".join(self._texts.pop(key))
            part.omitted = max(0, len(text) - _PART_CHARACTERS)
            part.text = text[part.omitted :]
        return list(parts.values())

    def _push_large(self, segment: Segment) -> None:
        for view in frames_of(segment):
            if len(view) > _MOST_BYTES or _values_in(frame := bytes(view)) > _MOST_VALUES:
                self.left_out += 1
            else:
                self._apply(self._answer.push(frame))

    def _apply(self, edits: list[Edit]) -> None:
        if self.first_token_at is None and self._answer.begun:
            self.first_token_at = self._at
        for edit in map(_as_shown, edits):
            key = f"{edit.choice}:{edit.role.name.lower()}:{edit.key}"[:_LABEL_CHARACTERS]
            if key not in self._keys and len(self._keys) > _MOST_PARTS:
                continue  # the one too many has told the page that there are more
            self._keys.add(key)
            if key not in self._parts:
                self._parts[key] = ShownPart(key, _LOOKS[edit.role][0], _title(edit))
                self._texts[key] = []
            if edit.replace:
                self._parts[key].replace = True
                self._texts[key].clear()
            self._texts[key].append(edit.text)


def _values_in(frame: bytes) -> int:
    """At most how many lines and JSON values it has."""
    return sum(map(frame.count, b"\n,[{"))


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
