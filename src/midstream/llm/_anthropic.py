"""Anthropic's Messages API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from midstream.errors import InvalidPayload
from midstream.llm._dialect import Dialect, other_event
from midstream.llm._draft import Call, Carried
from midstream.llm._message import StopReason
from midstream.llm._values import (
    Json,
    as_arguments,
    as_integer,
    as_label,
    as_object,
    as_objects,
    as_text,
    holds_more,
    mend,
)
from midstream.llm.events import Events
from midstream.sse.payloads import error_message, load_json


class _Delta(Struct, gc=False):
    type: Any = None
    text: Any = None
    thinking: Any = None
    partial_json: Any = None


class _Event(Struct, gc=False):
    type: Any = None
    index: Any = None
    # An event of a new type may have any `delta`.
    delta: _Delta | list[Any] | str | float | bool | None = None


_decode = msgspec.json.Decoder(_Event).decode

_LANDMARKS = (
    "content_block_start",
    "content_block_stop",
    "message_start",
    "message_delta",
    "message_stop",
)
_EVENT_MEMBERS = frozenset({"type", "delta", "usage"})
_DELTA_MEMBERS = frozenset({"stop_reason"})


class Anthropic(Dialect):
    stop_reasons: ClassVar[Mapping[str, StopReason]] = {
        "end_turn": StopReason.STOP,
        "stop_sequence": StopReason.STOP,
        "max_tokens": StopReason.LENGTH,
        "model_context_window_exceeded": StopReason.LENGTH,
        "tool_use": StopReason.TOOL_USE,
        "refusal": StopReason.CONTENT_FILTER,
        "schema_enforcement_failed": StopReason.ERROR,
        "error": StopReason.ERROR,
        "server_timeout": StopReason.ERROR,
    }
    counts = (
        ("input_tokens",),
        ("output_tokens",),
        ("cache_read_input_tokens",),
        (("output_tokens_details", "thinking_tokens"),),
    )

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int | None, Call | Carried] = {}
        # The calls that are still open, each with the input that it has if no delta brings one.
        self._initial_inputs: dict[Call, str] = {}
        self._message_id = ""
        # Whether that message has opened a block.
        self._under_way = False

    @staticmethod
    def recognises(value: Json) -> bool:
        return value.get("type") in (*_LANDMARKS, "content_block_delta")

    def read(self, payload: bytes, events: Events) -> None:
        try:
            event = _decode(payload)
        except msgspec.DecodeError:
            if (decoded := self.decode_again(payload, _Event, events)) is None:
                return
            event = decoded

        if event.type != "content_block_delta":
            if event.type in _LANDMARKS:
                self._read_landmark(payload, events)
            else:
                self.read_other(payload, events)
            return
        delta = event.delta
        if type(delta) is not _Delta:
            if delta:
                raise msgspec.ValidationError("expected `delta` to be an object")
            return
        if delta.type == "text_delta":
            text = delta.text
            self.first.text.add(text if type(text) is str else as_text(text), events)
            return
        index = event.index
        block = self._blocks.get(index if type(index) is int else as_integer(index))
        if type(block) is Call and delta.partial_json is not None:
            text = delta.partial_json
            block.arguments.add(text if type(text) is str else as_arguments(text), events)
        elif delta.type == "thinking_delta":
            text = as_text(delta.thinking)
            self.first.reasoning.add(text, events)
            if type(block) is Carried:
                block.growing["thinking"].write(text)
        elif delta.type is None and delta.text:
            self.first.text.add(as_text(delta.text), events)
        else:
            if type(block) is Carried and delta.partial_json is not None:
                block.growing["partial_json"].write(as_arguments(delta.partial_json))
            elif type(block) is Carried:
                _update(block, load_json(payload)["delta"])
            if delta.type != "signature_delta":
                events.append(other_event(payload, event.type))

    def _read_landmark(self, payload: bytes, events: Events) -> None:
        event = load_json(payload)
        kind, index = event["type"], as_integer(event.get("index"))
        if kind == "content_block_start":
            unmodelled = self._open(index, as_object(event.get("content_block")), events)
        elif kind == "content_block_stop":
            unmodelled = bool(event.get("incomplete"))
            self._close(index, events, withdrawn=unmodelled)
        elif kind == "message_start":
            unmodelled = self._start(as_object(event.get("message")), events)
        else:
            delta = as_object(event.get("delta"))
            self.first.stop = as_label(delta.get("stop_reason")) or self.first.stop
            self.add_usage(event.get("usage"))
            unmodelled = holds_more(event, _EVENT_MEMBERS) or holds_more(delta, _DELTA_MEMBERS)
        if event.get("error"):
            self.fail(error_message(payload), events)
        elif unmodelled:
            events.append(other_event(payload, kind))
        if kind == "message_stop":
            self.end(events)

    def _start(self, message: Json, events: Events) -> bool:
        """Return whether the message holds anything that no event gives."""
        message_id = as_label(message.get("id"))
        if self._under_way and not self.ended and message_id != self._message_id:
            # A gateway that retries in mid-answer. To read on would join two answers into one.
            raise InvalidPayload("another answer began before this one had ended")
        self._message_id = message_id
        self._under_way &= not self.ended
        self.ended = False
        self.identify(message.get("id"), message.get("model"), events)
        self.add_usage(message.get("usage"))
        self.first.stop = as_label(message.get("stop_reason")) or None
        unmodelled = bool(message.get("container"))
        for index, block in enumerate(as_objects(message.get("content"))):
            unmodelled |= self._open(index, block, events)
        return unmodelled

    def _open(self, index: int | None, block: Json, events: Events) -> bool:
        """Return whether the block holds anything that no event gives."""
        self._under_way = True
        self._close(index, events)
        kind = block.get("type")
        if kind == "text":
            self.first.text.add(as_text(block.get("text")), events)
            return bool(block.get("citations"))
        if kind == "tool_use":
            call = self.first.new_call(as_label(block.get("id")), as_label(block.get("name")))
            call.announce(events)
            self._blocks[index] = call
            self._initial_inputs[call] = as_arguments(block.get("input")) or "{}"
            return as_object(block.get("caller")).get("type") not in (None, "direct")
        if not block:
            return False
        self._blocks[index] = carried = self.first.carry(block)
        if kind == "thinking":
            thinking = as_text(block.get("thinking"))
            self.first.reasoning.add(thinking, events)
            carried.growing["thinking"].write(thinking)
        elif kind == "fallback":
            self.model = as_label(as_object(block.get("to")).get("model")) or self.model
        return kind != "thinking"

    def _close(self, index: int | None, events: Events, withdrawn: bool = False) -> None:
        block = self._blocks.pop(index, None)
        if isinstance(block, Call):
            initial_input = self._initial_inputs.pop(block)
            if not block.arguments:
                block.arguments.add(initial_input, events)
            if not withdrawn:
                block.close(events)
        elif block is not None and withdrawn:
            del self.first.carried[block]
        elif block is not None and "partial_json" in block.growing:
            with suppress(InvalidPayload):
                text = mend(block.growing.pop("partial_json").getvalue())
                block.data["input"] = load_json(text.encode())

    def close_calls(self, events: Events) -> None:
        for index in list(self._blocks):
            self._close(index, events)


def _update(block: Carried, delta: Json) -> None:
    """Apply a delta to a block that is kept for the next turn."""
    for name, value in delta.items():
        if name != "type" and value is not None:
            block.data[name] = value
