"""OpenAI's Responses API, and the servers that follow it."""

from collections.abc import Mapping
from typing import ClassVar, Final

import msgspec

from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice, GrowingText
from midstream.llm._message import StopReason
from midstream.llm._responses_output import Output
from midstream.llm._shapes import decode_response_landmark, decode_responses_delta
from midstream.llm._values import Json, as_integer, as_label, as_object, as_objects
from midstream.llm.events import Events, ResponseCompleted, ResponseFailed, ResponseIncomplete
from midstream.sse.payloads import find_message, load_json

TEXT_DELTA: Final = "response.output_text.delta"
REFUSAL_DELTA: Final = "response.refusal.delta"
REASONING_DELTAS: Final = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
ARGUMENTS_DELTA: Final = "response.function_call_arguments.delta"
ARGUMENTS_DONE: Final = "response.function_call_arguments.done"
ITEM_ADDED: Final = "response.output_item.added"
CREATED: Final = "response.created"
# The status that each terminal event implies.
ENDINGS: Final = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}
_ITEM_DONE: Final = "response.output_item.done"
_PARTS_DONE: Final = {
    "response.output_text.done": "output_text",
    "response.refusal.done": "refusal",
    "response.reasoning_text.done": "reasoning_text",
    "response.reasoning_summary_text.done": "summary_text",
}
_FAILURES: Final = ("failed", "cancelled")
_IN_PROGRESS: Final = "response.in_progress"


class Responses(Dialect):
    stop_reasons: ClassVar[Mapping[str, StopReason]] = {"completed": StopReason.STOP}
    counts = (
        ("input_tokens", "prompt_tokens"),
        ("output_tokens", "completion_tokens"),
        (("input_tokens_details", "cached_tokens"),),
        (("output_tokens_details", "reasoning_tokens"),),
    )
    _incomplete_reasons: ClassVar[Mapping[str, StopReason]] = {
        "max_output_tokens": StopReason.LENGTH,
        "max_tokens": StopReason.LENGTH,
        "content_filter": StopReason.CONTENT_FILTER,
    }

    def __init__(self, keep: bool = True) -> None:
        super().__init__(keep)
        # One for each response, since a stream may hold one after another.
        self._outputs = [Output(self.first, keep)]
        self._incomplete_reason = ""

    @staticmethod
    def recognises(value: Json) -> bool:
        return as_label(value.get("type")).startswith("response.")

    @staticmethod
    def has_signature(value: Json) -> bool:
        return value.get("type") == CREATED and type(value.get("response")) is dict

    def read(self, payload: bytes, events: Events) -> None:
        try:
            event = decode_responses_delta(payload)
        except msgspec.DecodeError:
            self.read_any(payload, events)
            return
        kind, delta = event.type, event.delta
        if delta is None and (kind in ENDINGS or kind in (CREATED, _IN_PROGRESS)):
            self.hold(payload)
            self.read_own(load_json(payload, decode_response_landmark), events)
        elif delta is None or not self._read_delta(
            kind, delta, event.output_index, event.item_id, events
        ):
            self.read_any(payload, events)
        elif delta:
            text = self._text_for(kind)
            self.sink = text or self._outputs[-1].sink_for(event.output_index, event.item_id)

    def _read_delta(
        self, kind: str, delta: str, index: int | None, item_id: str, events: Events
    ) -> bool:
        """Return whether the kind is one that is modelled."""
        if (text := self._text_for(kind)) is not None:
            text.add(delta, events)
        elif kind == ARGUMENTS_DELTA:
            self._outputs[-1].add_arguments(index, item_id, delta, events)
        else:
            return False
        return True

    def _text_for(self, kind: str) -> GrowingText | None:
        if kind == TEXT_DELTA:
            return self.first.text
        if kind in REASONING_DELTAS:
            return self.first.reasoning
        return self.first.refusal if kind == REFUSAL_DELTA else None

    def read_own(self, value: Json, events: Events) -> None:
        kind, delta = as_label(value["type"]), value.get("delta")
        index = as_integer(value.get("output_index"))
        is_text = kind in REASONING_DELTAS and type(delta) in (str, int, float)
        if is_text or kind in (TEXT_DELTA, REFUSAL_DELTA, ARGUMENTS_DELTA):
            text = self.fragment_of(delta) if kind == ARGUMENTS_DELTA else self.text_of(delta)
            self._read_delta(kind, text, index, as_label(value.get("item_id")), events)
            if kind == TEXT_DELTA and value.get("logprobs"):
                self.pass_on(kind, events)
        elif kind == "response.error":
            self.read_other(value, events)
        elif self._read_landmark(kind, index, value, events):
            self.pass_on(kind, events)
            if kind in ENDINGS:
                self.read_ending(value, events)

    def _read_landmark(self, kind: str, index: int | None, event: Json, events: Events) -> bool:
        """Read the start or end of a part, an item or the response; say whether to pass it on."""
        output = self._outputs[-1]
        if kind == CREATED:
            if self.begin(as_object(event.get("response")), events) and self.first.extent() > 1:
                self._outputs.append(Output(self.first, self.keep))
            return False
        if kind == ARGUMENTS_DONE:
            output.end_arguments(index, event, events)
            return False
        if kind == ITEM_ADDED:
            return not output.open_item(index, as_object(event.get("item")), events)
        if kind == _ITEM_DONE:
            output.close_item(index, as_object(event.get("item")), events)
        elif kind in _PARTS_DONE:
            output.unstreamed.read_part(index, event | {"type": _PARTS_DONE[kind]}, events)
        elif kind == _IN_PROGRESS and not self.created:
            response = as_object(event.get("response"))
            self.identify(response.get("id"), response.get("model"), events)
        return True

    def read_ending(self, event: Json, events: Events) -> None:
        response = as_object(event.get("response"))
        self.id = self.id or as_label(response.get("id")) or None
        self.model = as_label(response.get("model")) or self.model
        self.add_usage(response.get("usage"))
        implied, status = ENDINGS[event["type"]], as_label(response.get("status"))
        status = status if implied == "completed" and status else implied
        details = as_object(response.get("incomplete_details"))
        self._incomplete_reason = as_label(details.get("reason"))
        self._outputs[-1].close(as_objects(response.get("output")), events)
        # A gateway that breaks off says `completed` too, but has not ended the call that it was in.
        if status == "completed" and not self._outputs[-1].have_calls_ended():
            self.first.stop = status
        else:
            self.first.set_stop(status)

        reported = find_message(response.get("error") or event.get("error"))
        if reported or status in _FAILURES:
            message = reported or self.error or f"the response ended as {status}"
            self.error = self.error or message
            events.append(ResponseFailed(message))
        self.mark_end(events)

    def given_reason(self, choice: Choice) -> StopReason:
        if choice.stop == "incomplete":
            return self._incomplete_reasons.get(self._incomplete_reason, StopReason.OTHER)
        return super().given_reason(choice)

    def last_event(self) -> ResponseCompleted | ResponseIncomplete:
        if self.first.stop == "incomplete":
            return ResponseIncomplete(self.metadata(self.first))
        return super().last_event()

    def turn(self, choice: Choice) -> list[Json]:
        items = [item for output in self._outputs for item in output.items()]
        text = choice.text.text()
        if text and self.is_marked() and not any(item.get("type") == "message" for item in items):
            # The server streamed a message and never gave its item.
            place = sum(item.get("type") == "reasoning" for item in items)
            items.insert(place, {"type": "message", "role": "assistant", "content": text})
        return items
