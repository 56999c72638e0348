"""Judge how a model's stream ends as it passes by, with the rules of `Reader`."""

from typing import cast

from midstream.llm._parser import DIALECTS, AnswerParser, DialectName
from midstream.llm._stencil import Stencil as Stencil
from midstream.llm._values import as_object
from midstream.llm.events import ResponsesEvent
from midstream.sse.payload_parser import EndingCheck
from midstream.sse.payloads import json_or_none


def dialect_by_signature(payload: bytes) -> str | None:
    """The dialect whose full signature a payload has. An app's own events may look half alike."""
    value = as_object(json_or_none(payload))
    for name, dialect in DIALECTS.items():
        if dialect.has_signature(value) and dialect.recognises(value):
            return name
    return None


class AnswerCheck(EndingCheck[ResponsesEvent]):
    """Follows the frames of an answer in `dialect`, and keeps none of its text."""

    def __init__(self, dialect: str) -> None:
        self._parser = AnswerParser(cast(DialectName, dialect), keep=False)
        super().__init__(self._parser)

    @property
    def model(self) -> str:
        """The model that answers; empty until the stream names it."""
        return self._parser.answer.model or ""

    @property
    def over(self) -> bool:
        """Whether the last frame was an end mark at which SDKs stop, whole answer or not."""
        return self._parser.answer.saw_end_mark

    @property
    def stencil(self) -> Stencil | None:
        """Reads a frame in place of `see`, if that only continues the text of the last."""
        return self._parser.stencil

    def see(self, frame: bytes) -> None:
        self._parser.answer.saw_end_mark = False
        super().see(frame)
