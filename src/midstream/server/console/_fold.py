"""Folding a stream's events into updates of its answer, each of a bounded size."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from midstream.a2a.detection import Detector
from midstream.errors import MidstreamError, StreamFailed, StreamTruncated
from midstream.server.console._answers import AgentAnswer, Edit, Facts, Kind, ModelAnswer
from midstream.stores.contract import Segment

# The page keeps this much of the end of a part (static/progress.js), so no more is sent.
PART_CHARACTERS = 100_000
_LABEL_CHARACTERS = 200
_PROBLEM_CHARACTERS = 2000


class Part(Struct):
    """What was added to one part. If `omitted` characters precede `text`, it is all that shows."""

    key: str
    kind: Kind
    title: str
    text: str = ""
    omitted: int = 0
    replace: bool = False


class Fold:
    """Reads a stream of any kind. `problem` says why its answer is not whole, once that is known.

    `recognised` is `None` until the stream shows whether it is a model's or an agent's at all.
    """

    def __init__(self) -> None:
        self.first_token_at: float | None = None
        self.problem: str | None = None
        self._detector = Detector()
        self._answer: ModelAnswer | AgentAnswer | None = None
        self._stopped = False
        self._broken_off = False
        self._at = 0.0
        self._parts: dict[str, Part] = {}
        self._texts: dict[str, list[str]] = {}

    @property
    def recognised(self) -> bool | None:
        if self._answer and self._answer.recognised:
            return True
        return False if self._stopped else None

    def facts(self) -> Facts:
        facts = self._answer.facts() if self._answer and self.recognised else {}
        return {
            name: value if isinstance(value, int) else value[:_LABEL_CHARACTERS]
            for name, value in facts.items()
            if value is not None
        }

    def push(self, segment: Segment) -> None:
        self._at = segment.at
        if self._answer is not None:
            self._read(self._answer.reader.push, segment.data)
        elif self._detector.push(segment.data):
            self._begin()

    def finish(self, *, broken_off: bool) -> None:
        """End the answer. That it is truncated is no news if the stream was `broken_off`."""
        self._broken_off = broken_off
        self._read((self._answer or self._begin()).reader.finish)
        self._stopped = True

    def take_parts(self) -> list[Part]:
        """The changes since the last call."""
        parts, self._parts = self._parts, {}
        for key, part in parts.items():
            text = "".join(self._texts.pop(key))
            part.omitted = max(0, len(text) - PART_CHARACTERS)
            part.text = text[part.omitted :]
        return list(parts.values())

    def _begin(self) -> ModelAnswer | AgentAnswer:
        detector, self._detector = self._detector, Detector()
        self._answer = AgentAnswer() if detector.is_agent else ModelAnswer()
        self._read(self._answer.reader.push, b"".join(detector.chunks))
        return self._answer

    def _read(self, step: Callable[..., list[Any]], *data: bytes) -> None:
        if self._stopped:
            return
        assert self._answer is not None
        try:
            events = step(*data)
        except MidstreamError as error:
            events, self._stopped = error.events, True
            expected = self._broken_off and isinstance(error, StreamTruncated)
            if isinstance(error, StreamFailed) or (self.recognised and not expected):
                self.problem = _explain(error)[:_PROBLEM_CHARACTERS]
        for event in events:
            if self.first_token_at is None and isinstance(event, self._answer.content):
                self.first_token_at = self._at
            for edit in self._answer.edits(event):
                self._apply(edit)

    def _apply(self, edit: Edit) -> None:
        key = edit.key[:_LABEL_CHARACTERS]
        if key not in self._parts:
            self._parts[key] = Part(key, edit.kind, edit.title[:_LABEL_CHARACTERS])
            self._texts[key] = []
        if edit.replace:
            self._parts[key].replace = True
            self._texts[key].clear()
        self._texts[key].append(edit.text)


def _explain(error: MidstreamError) -> str:
    if isinstance(error, StreamFailed):
        return f"The source reported an error: {error}"
    if isinstance(error, StreamTruncated):
        return f"The answer is truncated: {error}."
    return f"The rest cannot be read as an answer: {error}"
