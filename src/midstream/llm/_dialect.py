"""What all dialects share. Another provider's format is one more subclass, in its own module.

An answer is whole if an end mark came, such as `[DONE]`, or if every choice has a stop reason.
Either holds only until more content comes, so each is noted with the answer's extent at the time.
Gateways add an end mark of their own when their upstream breaks off. So one that comes without a
stop reason, in the middle of a tool call, does not make the answer whole.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Final

import msgspec

from midstream.errors import InvalidPayload
from midstream.llm._draft import Choice
from midstream.llm._message import InferenceMetadata, Message, StopReason
from midstream.llm._stencil import Sink
from midstream.llm._values import (
    Json,
    Place,
    as_arguments,
    as_integer,
    as_label,
    as_object,
    as_text,
    find_count,
    mend_object,
)
from midstream.llm.events import (
    Events,
    OtherResponseEvent,
    ResponseCompleted,
    ResponseCreated,
    ResponseError,
    ResponseIncomplete,
)
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import DONE, error_message, has_error, is_error, load_json

# Providers allow 128, and each one costs far more memory than the bytes that name it.
MAX_CHOICES: Final = 1024
# Each end mark inside a call has its arguments parsed. After this many, only a stop reason will do.
_MAX_DOUBTFUL_MARKS: Final = 8

_CUT_SHORT: Final = (StopReason.LENGTH, StopReason.CONTENT_FILTER, StopReason.ERROR)
_FINISHED: Final = (StopReason.STOP, StopReason.TOOL_USE)
_NUMBER_AS_TEXT: Final = re.compile(
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|refusal|arguments|partial_json)"'
    rb"\s*:\s*(-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
)


def reports_error(value: Any) -> bool:
    """Whether a payload that holds no part of an answer says that the stream has failed."""
    kind = as_label(as_object(value).get("type"))
    if not kind:
        return is_error(value) or as_object(value).get("object") == "error"
    if kind.startswith("response."):
        # A hosted tool that fails is part of an answer that goes on.
        return kind == "response.error"
    return kind.endswith("error") or has_error(value)


@mypyc_attr(serializable=True)
class Dialect:
    """The state of one answer. By itself it reads a stream whose dialect is not yet known."""

    stop_reasons: ClassVar[Mapping[str, StopReason]] = {}
    # Where the usage object keeps the input, output, cached and reasoning tokens.
    counts: ClassVar[tuple[tuple[Place, ...], ...]] = ()

    def __init__(self, keep: bool = True) -> None:
        self.keep = keep
        self.first = Choice(0, keep)
        self.choices: dict[int, Choice] = {}
        self.id: str | None = None
        self.model: str | None = None
        self.usage: Json = {}
        self.error: str | None = None
        self.created = False
        # Set by each end mark at which SDKs stop reading, for whoever wants to reset and watch it.
        self.saw_end_mark = False
        # The payload that is being read, unless it is a plain delta.
        self.payload = b""
        # Where the text of a plain delta went, for whoever wants to reset and watch it.
        self.sink: Sink | None = None
        self._numbers: dict[float, str] | None = None
        self._response_id = ""
        self._begun_at = 0
        self._marked_at = -1
        self._concluded_at = -1
        self._mark_holds = False
        self._doubtful_marks = 0

    # What each dialect defines.

    @staticmethod
    def recognises(value: Json) -> bool:
        """Whether a payload is of this dialect, given that it is of a model's stream."""
        return False

    @staticmethod
    def has_signature(value: Json) -> bool:
        """Whether a payload shows that its stream is a model's, and of this dialect."""
        return False

    def read(self, payload: bytes, events: Events) -> None:
        """Add one payload to the answer, and append its events. Plain deltas take a short cut."""
        self.read_any(payload, events)

    def read_own(self, value: Json, events: Events) -> None:
        """Read a payload that the dialect recognises."""

    def turn(self, choice: Choice) -> list[Json]:
        """What a choice adds to the next request."""
        return []

    def is_certain(self) -> bool:
        """Whether the payloads so far rule out the other dialects."""
        return True

    def given_reason(self, choice: Choice) -> StopReason:
        return self.stop_reasons.get((choice.stop or "").lower()) or StopReason.OTHER

    # Reading.

    def read_any(self, payload: bytes, events: Events) -> None:
        if payload.strip() == DONE:
            self.read_done(events)
            return
        self.hold(payload)
        value = load_json(payload)
        if type(value) is dict and self.recognises(value):
            self.read_own(value, events)
        elif value is not None:
            self.read_other(value, events)

    def read_done(self, events: Events) -> None:
        self.saw_end_mark = True

    def read_other(self, value: Any, events: Events) -> None:
        """Read a payload that holds no part of the answer."""
        if reports_error(value):
            self.fail(error_message(self.payload), events)
        elif type(value) is not dict:
            raise msgspec.ValidationError("expected an object")
        elif value.get("type") != "ping":
            self.pass_on(value.get("type"), events)

    def hold(self, payload: bytes) -> None:
        self.payload, self._numbers = payload, None

    def pass_on(self, kind: Any, events: Events) -> None:
        """Give the payload as it is, since it holds something that no other event does."""
        events.append(OtherResponseEvent(self.payload.decode(), as_label(kind) or None))

    def text_of(self, value: Any) -> str:
        """A piece of the answer. Some gateways turn digits into a number, which is undone."""
        if type(value) is not int and type(value) is not float:
            return as_text(value)
        if self._numbers is None:
            written: list[bytes] = _NUMBER_AS_TEXT.findall(self.payload)
            self._numbers = {float(number): number.decode() for number in written[::-1]}
        if value not in self._numbers and type(value) is float and not math.isfinite(value):
            return as_text(value)
        return self._numbers.get(value) or str(value)

    def fragment_of(self, value: Any) -> str:
        """A piece of a call's arguments, whether it came as text or as a value."""
        return self.text_of(value) if type(value) in (int, float) else as_arguments(value)

    def choice(self, index: Any) -> Choice:
        number = as_integer(index) or 0
        if number not in self.choices:
            if len(self.choices) >= MAX_CHOICES:
                raise InvalidPayload(f"an answer has more than {MAX_CHOICES:,} choices")
            self.choices[number] = Choice(number, self.keep) if number else self.first
        return self.choices[number]

    def identify(self, response_id: Any, model: Any, events: Events) -> None:
        """Note the answer's id and model, and announce the answer if it is new."""
        self.id = self.id or as_label(response_id) or None
        self.model = as_label(model) or self.model
        if not self.created:
            self.created = True
            events.append(ResponseCreated(self.id or ""))

    def begin(self, response: Json, events: Events) -> bool:
        """Read the event that opens a response; return whether it is not the same one again."""
        response_id = as_label(response.get("id"))
        if self.is_whole():
            self.conclude(events)
        elif response_id == self._response_id and self.created:
            return False
        elif self.extent() != self._begun_at and self.error is None:
            # A gateway that retries in mid-answer. To read on would join two answers into one.
            raise InvalidPayload("another answer began before this one had ended")
        self.identify(response_id, response.get("model"), events)
        self.first.stop = None
        self.first.grow()
        self._response_id, self._begun_at = response_id, self.extent()
        return True

    def add_usage(self, usage: Any) -> None:
        """Counts are running totals: the last one sent holds, and a null does not erase it."""
        if type(usage) is dict:
            for name, value in usage.items():
                if value is not None:
                    self.usage[name] = value

    def fail(self, message: str, events: Events) -> None:
        self.error = self.error or message
        events.append(ResponseError(message))

    # Ending.

    def extent(self) -> int:
        extent = 0
        for choice in self.choices.values() or (self.first,):
            extent += choice.extent()
        return extent

    def is_marked(self) -> bool:
        """Whether an end mark came, and no content after it."""
        return self._marked_at >= 0 and self._marked_at == self.extent()

    def is_whole(self) -> bool:
        """Whether the answer is whole if the bytes stop here, between two frames."""
        return (self._mark_holds and self.is_marked()) or not self._still_going()

    def mark_end(self, events: Events) -> None:
        """Read an end mark. If a call could take more, `finish` must show that no more came."""
        self.saw_end_mark = True
        self._marked_at = self.extent()
        going = [choice.calls for choice in self._still_going()]
        is_believed = not going or self._doubtful_marks < _MAX_DOUBTFUL_MARKS
        self._mark_holds = is_believed and not any(calls.any_cut() for calls in going)
        if self._mark_holds and not any(calls.could_take_more() for calls in going):
            self.conclude(events)
        else:
            self._doubtful_marks += 1

    def conclude(self, events: Events) -> None:
        """Close the calls of a whole answer, and give its last event."""
        if self.error is not None or self._concluded_at == self.extent():
            return
        for choice, reason in [(each, self._reason_that_holds(each)) for each in self.in_order()]:
            choice.flush(events)
            finished, cut_short = reason in _FINISHED, reason in _CUT_SHORT
            choice.calls.close_all(events, finished=finished, cut_short=cut_short)
        self._marked_at = self._concluded_at = self.extent()
        self._mark_holds = True
        events.append(self.last_event())

    def flush(self, events: Events) -> None:
        for choice in self.in_order():
            choice.flush(events)

    def last_event(self) -> ResponseCompleted | ResponseIncomplete:
        metadata = self.metadata(self.in_order()[0])
        if metadata.stop_reason in _CUT_SHORT:
            return ResponseIncomplete(metadata)
        return ResponseCompleted(metadata)

    def _still_going(self) -> list[Choice]:
        choices = self.choices.values() or (self.first,)
        return [choice for choice in choices if not choice.has_stopped()]

    def _reason_that_holds(self, choice: Choice) -> StopReason | None:
        holds = choice.stop is not None and (choice.has_stopped() or self.is_marked())
        return self.given_reason(choice) if holds else None

    # The result.

    def in_order(self) -> list[Choice]:
        return [self.choices[index] for index in sorted(self.choices)] or [self.first]

    def stop_reason(self, choice: Choice) -> StopReason | None:
        if self.error is not None:
            return StopReason.ERROR
        reason = self._reason_that_holds(choice)
        if reason not in _FINISHED:
            return reason
        if choice.calls.any_broken:
            return StopReason.ERROR
        has_calls = choice.awaits_tool or any(call.is_in_turn() for call in choice.calls.listed)
        return StopReason.TOOL_USE if has_calls else reason

    def metadata(self, choice: Choice) -> InferenceMetadata:
        counts = [find_count(self.usage, places) for places in self.counts]
        return InferenceMetadata(
            self.id, self.model, self.stop_reason(choice), choice.stop, *counts
        )

    def message(self, choice: Choice) -> Message:
        return Message(
            text=choice.text.text(),
            reasoning=choice.reasoning.text(),
            refusal=choice.refusal.text(),
            tool_calls=[call.snapshot() for call in choice.calls.listed],
            metadata=self.metadata(choice),
            error=self.error,
            carry_over=choice.carry_over(),
            usage=mend_object(self.usage),
            choice=choice.index,
            turn=[mend_object(item) for item in self.turn(choice)],
        )
