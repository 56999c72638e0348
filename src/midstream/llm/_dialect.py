"""What all dialects share. Another provider's format is one more subclass, in its own module."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from midstream.llm._draft import Choice
from midstream.llm._message import InferenceMetadata, Message, StopReason
from midstream.llm._values import Json, Place, as_integer, as_label, as_object, find_count
from midstream.llm.events import (
    Events,
    OtherResponseEvent,
    ResponseCompleted,
    ResponseCreated,
    ResponseError,
    ResponseIncomplete,
)
from midstream.sse.payloads import DONE, error_message, is_error, load_json

Shape = TypeVar("Shape")

_CUT_SHORT = frozenset({StopReason.LENGTH, StopReason.CONTENT_FILTER, StopReason.ERROR})


def reports_error(value: Any) -> bool:
    """Whether a payload that holds no part of an answer says that the stream has failed."""
    kind = as_label(as_object(value).get("type"))
    if not kind:
        return is_error(value) or as_object(value).get("object") == "error"
    if kind.startswith("response."):
        # A hosted tool that fails is part of an answer that goes on.
        return kind == "response.error"
    return kind.endswith("error") or bool(value.get("error"))


def other_event(payload: bytes, kind: Any = None) -> OtherResponseEvent:
    return OtherResponseEvent(payload.decode(), as_label(kind) or None)


class Dialect:
    """The state of one answer. By itself it reads a stream whose dialect is not yet known."""

    stop_reasons: ClassVar[Mapping[str, StopReason]] = {}
    # Where the usage object keeps the input, output, cached and reasoning tokens.
    counts: ClassVar[tuple[tuple[Place, ...], ...]] = ()

    def __init__(self) -> None:
        self.first = Choice(0)
        self.choices: dict[int, Choice] = {}
        self.id: str | None = None
        self.model: str | None = None
        self.usage: Json = {}
        self.error: str | None = None
        self.created = False
        self.ended = False

    @staticmethod
    def recognises(value: Json) -> bool:
        """Whether a payload can only be of this dialect."""
        return False

    def read(self, payload: bytes, events: Events) -> None:
        """Add one payload to the answer, and append its events."""
        self.read_other(payload, events)

    def is_finished(self) -> bool:
        """Whether the answer is whole if the bytes stop here, although no end marker came."""
        return False

    def read_other(self, payload: bytes, events: Events) -> None:
        """Read a payload that holds no part of the answer."""
        if payload.strip() == DONE:
            return
        value = load_json(payload)
        if reports_error(value):
            self.fail(error_message(payload), events)
        elif type(value) is not dict:
            raise msgspec.ValidationError("expected an object")
        elif value.get("type") != "ping":
            events.append(other_event(payload, value.get("type")))

    def decode_again(self, payload: bytes, shape: type[Shape], events: Events) -> Shape | None:
        """Decode what msgspec refused, as it does half a character; `None` if it is no object."""
        if payload.lstrip().startswith(b"{"):
            return msgspec.convert(load_json(payload), shape)
        self.read_other(payload, events)
        return None

    def choice(self, index: Any) -> Choice:
        index = as_integer(index) or 0
        if index not in self.choices:
            self.choices[index] = Choice(index) if index else self.first
        return self.choices[index]

    def identify(self, response_id: Any, model: Any, events: Events) -> None:
        """Tally the answer's id and model, and announce the answer if it is new."""
        self.id = self.id or as_label(response_id) or None
        self.model = as_label(model) or self.model
        if not self.created:
            self.created = True
            events.append(ResponseCreated(self.id or ""))

    def add_usage(self, usage: Any) -> None:
        """Counts are running totals: the last one sent holds, and a null does not erase it."""
        if type(usage) is dict:
            for name, value in usage.items():
                if value is not None:
                    self.usage[name] = value

    def fail(self, message: str, events: Events) -> None:
        self.error = self.error or message
        events.append(ResponseError(message))

    def end(self, events: Events) -> None:
        """Close the answer, now that its provider has marked the end."""
        if self.ended:
            return
        self.ended = True
        self.flush(events)
        if self.error is None:
            self.close_calls(events)
            events.append(self.last_event())
        self.first.open_calls.clear()

    def close_calls(self, events: Events) -> None:
        for choice in self.in_order():
            choice.close_calls(events)

    def flush(self, events: Events) -> None:
        for choice in self.in_order():
            choice.flush(events)

    def last_event(self) -> ResponseCompleted | ResponseIncomplete:
        metadata = self.metadata(self.in_order()[0])
        if metadata.stop_reason in _CUT_SHORT:
            return ResponseIncomplete(metadata)
        return ResponseCompleted(metadata)

    def in_order(self) -> list[Choice]:
        if len(self.choices) > 1:
            return [self.choices[index] for index in sorted(self.choices)]
        return [*self.choices.values()] or [self.first]

    def stop_reason(self, choice: Choice) -> StopReason | None:
        if self.error is not None:
            return StopReason.ERROR
        if choice.stop is None:
            return None
        reason = self.stop_reasons.get(choice.stop.lower(), StopReason.OTHER)
        return StopReason.TOOL_USE if reason is StopReason.STOP and choice.calls else reason

    def metadata(self, choice: Choice) -> InferenceMetadata:
        counts = [find_count(self.usage, places) for places in self.counts]
        return InferenceMetadata(
            self.id, self.model, self.stop_reason(choice), choice.stop, *counts
        )

    def message(self, choice: Choice) -> Message:
        return choice.snapshot(self.metadata(choice), self.error, self.usage)
