"""The work behind `Reader`: payloads in any dialect become events and an answer."""

from typing import Any, Final, Literal, TypeAlias

from midstream.llm._anthropic import Anthropic
from midstream.llm._chat import Chat
from midstream.llm._dialect import Dialect
from midstream.llm._gemini import Gemini
from midstream.llm._interactions import Interactions
from midstream.llm._responses import Responses
from midstream.llm._stencil import Stencil, cut_stencil
from midstream.llm._values import Json, as_object
from midstream.llm.events import Events, ResponsesEvent
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_parser import Cut, PayloadParser
from midstream.sse.payloads import json_or_none

DialectName: TypeAlias = Literal["chat", "responses", "anthropic", "gemini", "interactions"]

# Chat's marks are the least particular, so it is tried last.
DIALECTS: Final[dict[DialectName, type[Dialect]]] = {
    "responses": Responses,
    "anthropic": Anthropic,
    "interactions": Interactions,
    "gemini": Gemini,
    "chat": Chat,
}

# Cutting a stencil costs about as much as this many uses of it save.
_STENCIL_COST: Final = 10


class AnswerParser(PayloadParser[ResponsesEvent]):
    """Finds the dialect of a stream, and hands it the payloads. `keep` is as for a draft."""

    def __init__(
        self, dialect: DialectName | None, max_event_bytes: Any = MAX_EVENT_BYTES, keep: bool = True
    ) -> None:
        super().__init__(max_event_bytes)
        self.dialect = dialect
        self.answer = Dialect(keep)
        self._candidates = list(DIALECTS) if dialect is None else [dialect]
        self._is_detecting = True
        self.stencil: Stencil | None = None
        # How many frames pass before the next stencil is cut. Each that did not pay doubles it.
        self._patience = self._wait = _STENCIL_COST

    def _read_plain(self, frame: bytes, end: int, events: Events) -> bool:
        stencil = self.stencil
        if stencil is not None and stencil.read(frame, end, events):
            return True
        if not super()._read_plain(frame, end, events):
            return False
        self._wait -= 1
        if self._wait < 0 and (sink := self.answer.sink) is not None and not self._is_detecting:
            self.stencil = cut_stencil(frame[:end], sink)
            self._wait = self._patience = 2 * self._patience
        return True

    def _read(self, payload: bytes, events: Events) -> None:
        if self.stencil is not None and self.stencil.uses >= _STENCIL_COST:
            self._patience, self._wait = _STENCIL_COST, 0
        self.stencil = self.answer.sink = None
        if self._is_detecting:
            value = as_object(json_or_none(payload))
            # One that is still in doubt may be at a plain delta, which only `read` can tell.
            if self._detect(value) and self.answer.is_certain():
                self.answer.hold(payload)
                self.answer.read_own(value, events)
            else:
                self.answer.read(payload, events)
            self._is_detecting = not (self._began and self.answer.is_certain())
        else:
            self.answer.read(payload, events)

    def _detect(self, value: Json) -> bool:
        """Hand the stream to a payload's dialect, if any. Another may take it until content."""
        for name in self._candidates:
            if DIALECTS[name].recognises(value):
                if name != self.dialect or not self._began:
                    error = self.answer.error
                    self.dialect, self.answer = name, DIALECTS[name](self.answer.keep)
                    self.answer.error, self._began = error, True
                return True
        return False

    def _reported_error(self) -> str | None:
        return self.answer.error

    def _fail(self, message: str, payload: bytes, events: Events) -> None:
        self.answer.fail(message, events)

    def _has_ended(self) -> bool:
        return self.answer.is_whole()

    def _conclude(self, events: Events, cut: Cut) -> bool:
        answer = self.answer
        # After an end mark, only the start of another payload shows that more was to come.
        is_whole = answer.is_whole() and (
            cut is Cut.NONE or (cut is Cut.IN_FRAME and answer.is_marked())
        )
        if is_whole:
            answer.conclude(events)
        answer.flush(events)
        return is_whole

    def _describe_truncation(self, cut: Cut) -> str:
        if self.answer.is_marked() and not self.answer.is_whole():
            return "the stream's end was marked in the middle of a tool call"
        return super()._describe_truncation(cut)
