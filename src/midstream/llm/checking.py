"""Judge how a model's stream ends as it passes by, with the rules of `Reader`."""

from typing import Any, cast

from midstream.errors import MidstreamError
from midstream.llm._reader import DialectName, Reader
from midstream.llm._values import as_object, as_objects
from midstream.sse.fields import frame_payload
from midstream.sse.payloads import DONE, json_or_none


def dialect_by_signature(payload: bytes) -> str | None:
    """The dialect whose full signature a payload has. An app's own events may look half alike."""
    value = as_object(json_or_none(payload))
    kind = value.get("type")
    if kind == "message_start" and type(value.get("message")) is dict:
        return "anthropic"
    if kind == "response.created" and type(value.get("response")) is dict:
        return "responses"
    if any(_has_parts(entry.get("content")) for entry in as_objects(value.get("candidates"))):
        return "gemini"
    for entry in as_objects(value.get("choices")):
        delta = entry.get("delta")
        said = any(member for name, member in as_object(delta).items() if name != "role")
        if type(delta) is dict and (said or entry.get("finish_reason")):
            return "chat"
    return None


def _has_parts(content: Any) -> bool:
    return type(as_object(content).get("parts")) is list


class AnswerCheck:
    """Follows the frames of an answer in `dialect`, to say what `Reader` would make of them.

    Attributes:
        unreadable: Why the reader would raise `InvalidPayload` or `InvalidUtf8`, or `None`.
        over: Whether the last frame was an end mark at which SDKs stop, whole answer or not.
    """

    def __init__(self, dialect: str) -> None:
        self._reader = Reader(cast(DialectName, dialect))
        self.unreadable: str | None = None
        self.over = False

    @property
    def model(self) -> str:
        """The model that answers; empty until the stream names it."""
        return self._reader._answer.model or ""

    @property
    def error(self) -> str | None:
        """The error that the provider reported."""
        return self._reader._error

    @property
    def whole(self) -> bool:
        """Whether `Reader.finish` would succeed if the stream stopped here."""
        answer = self._reader._answer
        sound = self.unreadable is None and self.error is None
        return sound and (answer.ended or answer.is_finished())

    def see(self, frame: bytes) -> None:
        """Take the next frame, as `Framer` gives it. It never raises."""
        was_ended = self._reader._answer.ended
        try:
            self._reader.push(frame + b"\n\n")
        except MidstreamError as error:
            self.unreadable = str(error)
        self.over = frame_payload(frame) == DONE or (self._reader._answer.ended and not was_ended)
