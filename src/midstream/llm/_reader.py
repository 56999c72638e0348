"""The reader: bytes in, events and a message out, in whichever dialect they come."""

from midstream.llm._message import InferenceMetadata, Message
from midstream.llm._parser import DIALECTS, AnswerParser
from midstream.llm._parser import DialectName as DialectName
from midstream.llm.events import ResponsesEvent
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.sse.payload_reader import PayloadReader


class Reader(PayloadReader[ResponsesEvent]):
    """Turns the bytes of a model's stream into events, and keeps the answer so far.

    `dialect` is detected from the stream unless it is given. An event of more than
    `max_event_bytes` raises `EventTooLarge`.
    """

    _parser: AnswerParser

    def __init__(
        self, dialect: DialectName | None = None, *, max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        if dialect is not None and dialect not in DIALECTS:
            raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
        self._parser = AnswerParser(dialect, max_event_bytes)

    @property
    def dialect(self) -> DialectName | None:
        """The dialect that was given or detected; `None` until a payload shows it."""
        return self._parser.dialect

    @property
    def message(self) -> Message:
        """The answer so far, or its first choice. It stays readable after any error."""
        answer = self._parser.answer
        return answer.message(answer.in_order()[0])

    @property
    def messages(self) -> list[Message]:
        """Every choice so far, in the order of their indexes."""
        answer = self._parser.answer
        return [answer.message(choice) for choice in answer.in_order()]

    @property
    def metadata(self) -> InferenceMetadata:
        """That of `message`, without the cost of copying the answer."""
        answer = self._parser.answer
        return answer.metadata(answer.in_order()[0])
