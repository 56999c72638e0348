"""OpenAI's Responses API, and the servers that follow it."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypedDict

import msgspec
from msgspec import Struct

from midstream.llm._dialect import Dialect, other_event
from midstream.llm._draft import Call, Choice
from midstream.llm._message import StopReason
from midstream.llm._responses_unstreamed import UnstreamedText
from midstream.llm._values import (
    Json,
    as_arguments,
    as_integer,
    as_label,
    as_object,
    as_objects,
    as_text,
    mend,
)
from midstream.llm.events import Events, ResponseCompleted, ResponseFailed, ResponseIncomplete
from midstream.sse.payloads import find_message, load_json


class _Event(Struct, gc=False):
    type: Any = None
    delta: Any = None
    output_index: Any = None
    logprobs: Any = None


class _Response(TypedDict, total=False):
    """What is read of a response. The rest repeats the request, and can be most of the stream."""

    id: Any
    model: Any
    status: Any
    incomplete_details: Any
    output: Any
    usage: Any
    error: Any


class _ResponseEvent(TypedDict, total=False):
    type: Any
    response: _Response
    error: Any


_decode = msgspec.json.Decoder(_Event).decode
_decode_response_event = msgspec.json.Decoder(_ResponseEvent).decode

TEXT_DELTA = "response.output_text.delta"
REFUSAL_DELTA = "response.refusal.delta"
REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
ARGUMENTS_DELTA = "response.function_call_arguments.delta"
ARGUMENTS_DONE = "response.function_call_arguments.done"
ITEM_ADDED = "response.output_item.added"
CREATED = "response.created"
# The status that each terminal event implies.
ENDINGS = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}
_ITEM_DONE = "response.output_item.done"
_PARTS_DONE = {
    "response.output_text.done": "output_text",
    "response.refusal.done": "refusal",
    "response.reasoning_text.done": "reasoning_text",
    "response.reasoning_summary_text.done": "summary_text",
}
_FAILURES = ("failed", "cancelled")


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

    def __init__(self) -> None:
        super().__init__()
        # By output index, by item id, and under `None` the latest.
        self._calls: dict[int | str | None, Call] = {}
        self._unstreamed = UnstreamedText(self.first)
        self._closed: set[Call] = set()
        self._kinds_closed: set[str] = set()
        self._incomplete_reason = ""

    @staticmethod
    def recognises(value: Json) -> bool:
        return as_label(value.get("type")).startswith("response.")

    def read(self, payload: bytes, events: Events) -> None:
        try:
            event = _decode(payload)
        except msgspec.DecodeError:
            if (decoded := self.decode_again(payload, _Event, events)) is None:
                return
            event = decoded

        kind, delta = event.type, event.delta
        if kind == TEXT_DELTA:
            self.first.text.add(delta if type(delta) is str else as_text(delta), events)
            if event.logprobs:
                events.append(other_event(payload, kind))
        elif kind == ARGUMENTS_DELTA:
            index = event.output_index
            call = self._calls.get(index) if type(index) is int else None
            call = call or self._call(load_json(payload), events)
            call.arguments.add(delta if type(delta) is str else as_arguments(delta), events)
        elif kind in REASONING_DELTAS and type(delta) is str:
            self.first.reasoning.add(delta, events)
        elif kind == REFUSAL_DELTA:
            self.first.refusal.add(as_text(delta), events)
        elif type(kind) is str and kind.startswith("response.") and kind != "response.error":
            self._read_landmark(kind, payload, events)
        else:
            self.read_other(payload, events)

    def _read_landmark(self, kind: str, payload: bytes, events: Events) -> None:
        """Read an event that marks the start or end of a part, an item or the response."""
        if kind == ARGUMENTS_DONE:
            event = load_json(payload)
            self._settle(self._call(event, events), event.get("arguments"), events)
            return
        if kind == CREATED or (kind == "response.in_progress" and not self.created):
            response = as_object(load_json(payload, _decode_response_event).get("response"))
            self.identify(response.get("id"), response.get("model"), events)
            self.ended = False
            if kind == CREATED:
                return
        elif kind == ITEM_ADDED:
            if self._open_item(load_json(payload), events):
                return
        elif kind == _ITEM_DONE:
            self._close_item(load_json(payload), events)
        elif kind in _PARTS_DONE:
            event = load_json(payload)
            index = as_integer(event.get("output_index"))
            self._unstreamed.read_part(index, event | {"type": _PARTS_DONE[kind]}, events)
        events.append(other_event(payload, kind))
        if kind in ENDINGS:
            self.read_ending(load_json(payload, _decode_response_event), events)

    def read_ending(self, event: Json, events: Events) -> None:
        response = as_object(event.get("response"))
        self.id = self.id or as_label(response.get("id")) or None
        self.model = as_label(response.get("model")) or self.model
        self.add_usage(response.get("usage"))
        implied, status = ENDINGS[event["type"]], as_label(response.get("status"))
        self.first.stop = status if implied == "completed" and status else implied
        self._incomplete_reason = as_label(
            as_object(response.get("incomplete_details")).get("reason")
        )
        # Some servers give items only here, while others leave out those that they have streamed.
        streamed = frozenset(self._kinds_closed)
        for index, item in enumerate(as_objects(response.get("output"))):
            if as_label(item.get("type")) not in streamed:
                self._close_item({"output_index": index, "item": item}, events)

        error = response.get("error") or event.get("error")
        reported = find_message(error)
        if reported or self.first.stop in _FAILURES:
            message = reported or self.error or f"the response ended as {self.first.stop}"
            self.error = self.error or message
            events.append(ResponseFailed(message))
        self.end(events)

    def _open_item(self, event: Json, events: Events) -> bool:
        """Return whether the item is a function call."""
        item = as_object(event.get("item"))
        if item.get("type") != "function_call":
            self._unstreamed.open_item(as_integer(event.get("output_index")))
            return False
        known = self._calls.get(as_integer(event.get("output_index")))
        if known is None or known.done or known.id != item.get("call_id"):
            self._new_call(event, events)
        return True

    def _close_item(self, event: Json, events: Events) -> None:
        item = as_object(event.get("item"))
        self._kinds_closed.add(as_label(item.get("type")))
        if item.get("type") == "function_call":
            call = self._call(event, events)
            call_id = as_label(item.get("call_id"))
            if call in self._closed and call_id != call.id:
                call = self._new_call(event, events)
            self._closed.add(call)
            call.id = call_id or call.id
            call.name = as_label(item.get("name")) or call.name
            self._settle(call, item.get("arguments"), events)
            return
        if item.get("type") in ("message", "reasoning"):
            self._unstreamed.close_item(as_integer(event.get("output_index")), item, events)
        if item and item.get("type") != "message":
            self.first.carry(item)

    def _call(self, event: Json, events: Events) -> Call:
        """The call that an event is about, which is new if it was never announced."""
        for key in _call_keys(event) or [None]:
            if key in self._calls:
                return self._calls[key]
        return self._new_call(event, events)

    def _new_call(self, event: Json, events: Events) -> Call:
        item = as_object(event.get("item")) or event
        call = self.first.new_call(as_label(item.get("call_id")), as_label(item.get("name")))
        self._calls.update(dict.fromkeys([*_call_keys(event), None], call))
        call.announce(events)
        return call

    @staticmethod
    def _settle(call: Call, arguments: Any, events: Events) -> None:
        """End a call with its arguments as the provider states them in full."""
        whole, streamed = mend(as_arguments(arguments)), str(call.arguments)
        if whole.startswith(streamed) and not call.done:
            call.arguments.add(whole[len(streamed) :], events)
        elif whole:
            call.arguments.replace(whole)
        call.close(events)

    def stop_reason(self, choice: Choice) -> StopReason | None:
        if choice.stop == "incomplete" and self.error is None:
            return self._incomplete_reasons.get(self._incomplete_reason, StopReason.OTHER)
        return super().stop_reason(choice)

    def last_event(self) -> ResponseCompleted | ResponseIncomplete:
        event = ResponseIncomplete if self.first.stop == "incomplete" else ResponseCompleted
        return event(self.metadata(self.first))


def _call_keys(event: Json) -> list[int | str | None]:
    """The index comes first, since some servers change an item's id from event to event."""
    item = as_object(event.get("item"))
    index = as_integer(event.get("output_index"))
    item_id = as_label(event.get("item_id") or item.get("id"))
    return [key for key in (index, item_id or None) if key is not None]
