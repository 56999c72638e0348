"""The reader: bytes in, events and a message out, in whichever dialect they come."""

from typing import Literal, TypeAlias

from midstream.llm._anthropic import Anthropic
from midstream.llm._chat import Chat
from midstream.llm._dialect import Dialect
from midstream.llm._gemini import Gemini
from midstream.llm._message import Message
from midstream.llm._responses import Responses
from midstream.llm._values import as_object
from midstream.llm.events import Events, ResponsesEvent
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_reader import PayloadReader
from midstream.sse.payloads import DONE, load_json

DialectName: TypeAlias = Literal["chat", "responses", "anthropic", "gemini"]

# Chat's marks are the least particular, so it is tried last.
_DIALECTS: dict[DialectName, type[Dialect]] = {
    "responses": Responses,
    "anthropic": Anthropic,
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
        if dialect is not None and dialect not in _DIALECTS:
            raise ValueError(f"dialect must be one of {', '.join(_DIALECTS)}, not {dialect!r}")
        self._name = dialect
        self._answer = Dialect()
        self._read = self._detect
        super().__init__(max_event_bytes)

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
    def _error(self) -> str | None:
        return self._answer.error

    @_error.setter
    def _error(self, message: str | None) -> None:
        self._answer.error = message

    def _detect(self, payload: bytes, events: Events) -> None:
        """Read the payloads up to the first that shows the dialect, which then takes over."""
        value = {} if payload.strip() == DONE else as_object(load_json(payload))
        for name, dialect in _DIALECTS.items():
            if self._name in (None, name) and dialect.recognises(value):
                error = self._error
                self._name, self._answer, self._began = name, dialect(), True
                self._error = error
                self._read = self._answer.read
                break
        self._answer.read(payload, events)

    def _fail(self, message: str, payload: bytes, events: Events) -> None:
        self._answer.fail(message, events)

    def _conclude(self, events: Events, cut: bool) -> bool:
        answer = self._answer
        if not cut and answer.is_finished():
            answer.end(events)
        answer.flush(events)
        return answer.ended
