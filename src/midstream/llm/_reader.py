"""The reader: bytes in, events and a message out, in whichever dialect they come."""

from typing import Final, Literal, TypeAlias

from midstream.llm._anthropic import Anthropic
from midstream.llm._chat import Chat
from midstream.llm._dialect import Dialect
from midstream.llm._gemini import Gemini
from midstream.llm._interactions import Interactions
from midstream.llm._message import InferenceMetadata, Message
from midstream.llm._responses import Responses
from midstream.llm._values import as_object
from midstream.llm.events import Events, ResponsesEvent
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_reader import Cut, PayloadReader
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


class Reader(PayloadReader[ResponsesEvent]):
    """Turns the bytes of a model's stream into events, and keeps the answer so far.

    `dialect` is detected from the stream unless it is given. An event of more than
    `max_event_bytes` raises `EventTooLarge`.
    """

    def __init__(
        self, dialect: DialectName | None = None, *, max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        if dialect is not None and dialect not in DIALECTS:
            raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
        super().__init__(max_event_bytes)
        self._name = dialect
        self._candidates = list(DIALECTS) if dialect is None else [dialect]
        self._answer = Dialect()
        self._is_detecting = True

    @property
    def dialect(self) -> DialectName | None:
        """The dialect that was given or detected; `None` until a payload shows it."""
        return self._name

    @property
    def message(self) -> Message:
        """The answer so far, or its first choice. It stays readable after any error."""
        return self._answer.message(self._answer.in_order()[0])

    @property
    def messages(self) -> list[Message]:
        """Every choice so far, in the order of their indexes."""
        return [self._answer.message(choice) for choice in self._answer.in_order()]

    @property
    def metadata(self) -> InferenceMetadata:
        """That of `message`, without the cost of copying the answer."""
        return self._answer.metadata(self._answer.in_order()[0])

    def _read(self, payload: bytes, events: Events) -> None:
        if self._is_detecting:
            self._detect(payload)
            self._answer.read(payload, events)
            self._is_detecting = not (self._began and self._answer.is_certain())
        else:
            self._answer.read(payload, events)

    def _detect(self, payload: bytes) -> None:
        """Hand the stream to the dialect of a payload. Until content comes, another may take it."""
        value = as_object(json_or_none(payload))
        for name in self._candidates:
            if DIALECTS[name].recognises(value):
                if name != self._name or not self._began:
                    error = self._answer.error
                    self._name, self._answer = name, DIALECTS[name](self._answer.keep)
                    self._answer.error, self._began = error, True
                return

    def _reported_error(self) -> str | None:
        return self._answer.error

    def _fail(self, message: str, payload: bytes, events: Events) -> None:
        self._answer.fail(message, events)

    def _has_ended(self) -> bool:
        return self._answer.is_whole()

    def _conclude(self, events: Events, cut: Cut) -> bool:
        answer = self._answer
        # After an end mark, only the start of another payload shows that more was to come.
        is_whole = answer.is_whole() and (
            cut is Cut.NONE or (cut is Cut.IN_FRAME and answer.is_marked())
        )
        if is_whole:
            answer.conclude(events)
        answer.flush(events)
        return is_whole

    def _describe_truncation(self, cut: Cut) -> str:
        if self._answer.is_marked() and not self._answer.is_whole():
            return "the stream's end was marked in the middle of a tool call"
        return super()._describe_truncation(cut)
