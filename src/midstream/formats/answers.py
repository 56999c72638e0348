"""Fold a stream of any kind into an answer to show: its parts, its facts and its verdict.

`midstream read` and the console both show this, so they agree. The first event that says anything
picks the reader: an agent's, a user interface's, or else a model's. Its events become edits to
named parts, which a display applies as it likes.
"""

from collections.abc import Callable
from typing import Any

from midstream import a2a, llm
from midstream.a2a.detection import Detector
from midstream.errors import MidstreamError, StreamFailed, StreamTruncated
from midstream.formats._answer_sources import (
    AgentSource,
    AnswerSource,
    Edit,
    Facts,
    ModelSource,
    Role,
)
from midstream.formats._run_reader import RunSource, run_kind

__all__ = ["AnswerFold", "Edit", "Facts", "Role", "describe"]


def describe(error: MidstreamError) -> str:
    """Why an answer is not whole, in one phrase."""
    if isinstance(error, StreamFailed):
        return f"the stream failed: {error}"
    return f"truncated: {error}" if isinstance(error, StreamTruncated) else str(error)


class AnswerFold:
    """Turns the bytes of a stream into edits. It never raises, and takes nothing after `error`.

    Attributes:
        error: Why the answer is not whole, once that is known. A task that ends as failed,
            rejected or canceled counts, and so does a run that is aborted.
        begun: Whether any content has come.
    """

    def __init__(self) -> None:
        self.error: MidstreamError | None = None
        self.begun = False
        self._detector = Detector()
        self._source: AnswerSource[Any] | None = None

    @property
    def recognised(self) -> bool:
        """Whether the stream has shown that it holds an answer."""
        return self._source is not None and self._source.kind() is not None

    @property
    def whole(self) -> bool:
        """Whether the stream would be complete if it stopped here."""
        return self.recognised and self._source is not None and self._source.reader.whole

    @property
    def marked(self) -> bool:
        """Whether it is whole by an end mark, after which nothing more is to be expected."""
        return self.whole and self._source is not None and self._source.marked

    @property
    def task(self) -> a2a.TaskProgress | None:
        """The task so far, if the stream is an agent's."""
        return self._source.reader.task if isinstance(self._source, AgentSource) else None

    def messages(self) -> list[llm.Message]:
        """Every choice so far. An agent's stream has none."""
        return self._source.messages() if self._source else []

    def facts(self) -> Facts:
        return self._source.facts() if self._source and self.recognised else Facts()

    def push(self, chunk: bytes) -> list[Edit]:
        """Take the next bytes, cut anywhere."""
        if self._source is None:
            return self._begin() if self._detector.push(chunk) else []
        reader = self._source.reader
        return self._read(self._source, lambda: reader.push(chunk))

    def finish(self) -> list[Edit]:
        """Say that no more bytes will come. `error` then has the verdict."""
        edits = []
        if self._source is None:
            self._detector.finish()
            edits = self._begin()
        assert self._source is not None
        edits += self._read(self._source, self._source.reader.finish)
        if self.error is None and (failure := self._source.failure()):
            self.error = StreamFailed(failure)
        return edits

    def _begin(self) -> list[Edit]:
        detector, self._detector = self._detector, Detector()
        if detector.is_agent:
            self._source = AgentSource()
        elif kind := run_kind(detector.first):
            self._source = RunSource(kind)
        else:
            self._source = ModelSource()
        return [edit for chunk in detector.chunks for edit in self.push(chunk)]

    def _read(self, source: AnswerSource[Any], step: Callable[[], list[Any]]) -> list[Edit]:
        if self.error is not None:
            return []
        try:
            events = step()
        except MidstreamError as error:
            events, self.error = error.events, error
        edits = [edit for event in events for edit in source.edits(event)]
        self.begun = self.begun or any(edit.role is not Role.STATUS for edit in edits)
        return edits
