"""Anthropic's Messages API."""

from collections.abc import Mapping
from io import StringIO
from typing import ClassVar, Final

import msgspec

from midstream.llm._arguments import to_object
from midstream.llm._calls import CallState
from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice, GrowingText, Piece
from midstream.llm._message import StopReason
from midstream.llm._shapes import decode_block_delta
from midstream.llm._stencil import Sink
from midstream.llm._values import (
    Json,
    as_arguments,
    as_integer,
    as_label,
    as_object,
    as_objects,
    expect_object,
    holds_more,
)
from midstream.llm.events import Events
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import error_message, has_error

_BLOCK_DELTA: Final = "content_block_delta"
_EMPTY_BLOCKS: Final = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}
_KINDS: Final = (
    *("content_block_start", _BLOCK_DELTA, "content_block_stop"),
    *("message_start", "message_delta", "message_stop"),
)
_EVENT_MEMBERS: Final = frozenset({"type", "delta", "usage"})
_DELTA_MEMBERS: Final = frozenset({"stop_reason"})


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

    def __init__(self, keep: bool = True) -> None:
        super().__init__(keep)
        # A block stays here after its stop, since some gateways send its deltas later.
        self._blocks: dict[int | None, Piece] = {}

    @staticmethod
    def recognises(value: Json) -> bool:
        return value.get("type") in _KINDS

    @staticmethod
    def has_signature(value: Json) -> bool:
        return value.get("type") == "message_start" and type(value.get("message")) is dict

    def read(self, payload: bytes, events: Events) -> None:
        try:
            event = decode_block_delta(payload)
        except msgspec.DecodeError:
            self.read_any(payload, events)
            return
        delta = event.delta
        if delta is None or event.type != _BLOCK_DELTA:
            self.read_any(payload, events)
        elif delta.type == "text_delta":
            self._add_plain(self._sink_at(event.index, "text"), delta.text, events)
        elif delta.type == "thinking_delta":
            self._add_plain(self._sink_at(event.index, "thinking"), delta.thinking, events)
        elif delta.partial_json is not None:
            self.hold(payload)
            self._add_input(event.index, delta.partial_json, events)
            if delta.partial_json and (block := self._blocks.get(event.index)):
                self.sink = self.first.calls.sink_for(block.call)
        else:
            self.read_any(payload, events)

    def _add_plain(self, sink: Sink, text: str | None, events: Events) -> None:
        sink.add(text or "", events)
        self.sink = sink if text else None

    def read_own(self, value: Json, events: Events) -> None:
        kind, index = value["type"], as_integer(value.get("index"))
        if kind == _BLOCK_DELTA:
            unmodelled = self._read_delta(index, expect_object(value.get("delta")), events)
        elif kind == "content_block_start":
            unmodelled = self._open(index, as_object(value.get("content_block")), events)
        elif kind == "content_block_stop":
            unmodelled = bool(value.get("incomplete"))
            self._close(index, unmodelled, events)
        elif kind == "message_start":
            unmodelled = self._start(as_object(value.get("message")), events)
        else:
            delta = as_object(value.get("delta"))
            if reason := as_label(delta.get("stop_reason")):
                self.first.set_stop(reason)
            self.add_usage(value.get("usage"))
            unmodelled = holds_more(value, _EVENT_MEMBERS) or holds_more(delta, _DELTA_MEMBERS)
        if has_error(value):
            self.fail(error_message(self.payload), events)
        elif unmodelled:
            self.pass_on(kind, events)
        if kind == "message_stop":
            self.mark_end(events)

    def _start(self, message: Json, events: Events) -> bool:
        """Return whether the message holds anything that no event gives."""
        if self.begin(message, events):
            self._blocks.clear()
        self.add_usage(message.get("usage"))
        self.first.stop = as_label(message.get("stop_reason")) or None
        unmodelled = bool(message.get("container"))
        for index, block in enumerate(as_objects(message.get("content"))):
            unmodelled |= self._open(index, block, events)
        return unmodelled

    def _open(self, index: int | None, block: Json, events: Events) -> bool:
        """Return whether the block holds anything that no event gives."""
        choice, kind = self.first, block.get("type")
        if not block:
            return False
        if (last := choice.calls.latest) and last.ended and last.empty_is_meant is None:
            last.empty_is_meant = True
        choice.grow()
        if kind == "tool_use":
            self._open_call(index, block, events)
            return as_object(block.get("caller")).get("type") not in (None, "direct")
        self._close(index, False, events)
        if kind == "text":
            self._blocks[index] = choice.add_piece(block | {"text": ""})
            self._sink_at(index, "text").add(self.text_of(block.get("text")), events)
            return bool(block.get("citations"))
        self._blocks[index] = piece = choice.add_piece(block)
        choice.carry(piece)
        if kind == "thinking":
            piece.set("thinking", "")
            self._sink_at(index, "thinking").add(self.text_of(block.get("thinking")), events)
        elif kind == "fallback":
            self.model = as_label(as_object(block.get("to")).get("model")) or self.model
        return kind != "thinking"

    def _open_call(self, index: int | None, block: Json, events: Events) -> None:
        calls, earlier = self.first.calls, self._blocks.get(index)
        call_id, name = as_label(block.get("id")), as_label(block.get("name"))
        if earlier and earlier.call and not earlier.call.name.size and earlier.call.is_pending():
            # Its deltas came first.
            call = earlier.call
            call.id = call_id
            call.name.replace(name)
        else:
            self._close(index, False, events)
            call = calls.begin(call_id, name)
        call.namespace = as_label(block.get("toolset_name"))
        call.initial = as_arguments(block.get("input")) or "{}"
        calls.announce(call, events)
        self._blocks[index] = self.first.add_piece(block, call)

    def _close(self, index: int | None, is_withdrawn: bool, events: Events) -> None:
        block = self._blocks.get(index)
        if block is None:
            return
        if is_withdrawn:
            self.first.withdraw(block)
            if block.call:
                self.first.calls.give_up(block.call, CallState.WITHDRAWN)
        elif block.call:
            self.first.calls.end(block.call, events)
        elif text := block.take("partial_json"):
            block.set("input", to_object(text))

    def _read_delta(self, index: int | None, delta: Json, events: Events) -> bool:
        """Return whether the delta holds anything that no event gives."""
        kind = delta.get("type")
        if kind == "text_delta" or (kind is None and "text" in delta):
            self._sink_at(index, "text").add(self.text_of(delta.get("text")), events)
        elif kind == "thinking_delta":
            self._sink_at(index, "thinking").add(self.text_of(delta.get("thinking")), events)
        elif delta.get("partial_json") is not None:
            self._add_input(index, self.fragment_of(delta["partial_json"]), events)
        else:
            if block := self._blocks.get(index):
                _update(block, delta)
            return bool(delta) and kind != "signature_delta"
        return False

    def _sink_at(self, index: int | None, kind: str) -> Sink:
        """Where a delta of `kind`, which is "text" or "thinking", goes."""
        whole = self.first.text if kind == "text" else self.first.reasoning
        if not self.keep:
            return whole
        block = self._blocks.get(index)
        if block is None or block.kind != kind:
            block = self._unannounced(kind)
        return _BlockText(whole, block.buffer(kind))

    def _unannounced(self, kind: str) -> Piece:
        """The block for a delta whose index names none of its kind."""
        last = next(reversed(self.first.pieces), None)
        return last if last and last.kind == kind else self.first.add_piece(_EMPTY_BLOCKS[kind])

    def _add_input(self, index: int | None, fragment: str, events: Events) -> None:
        calls, block = self.first.calls, self._blocks.get(index)
        if block and not block.call and block.kind not in ("text", "thinking"):
            # The input of a tool that the provider runs.
            block.write("partial_json", fragment)
            self.pass_on(_BLOCK_DELTA, events)
            return
        if block and block.call:
            call = calls.meant(block.call, fragment)
        elif not fragment.strip():
            return
        else:
            call = calls.unplaced()
            if not call.name.size and block is None:
                self._blocks[index] = Piece({}, False, call)
        calls.extend(call, fragment, events)

    def turn(self, choice: Choice) -> list[Json]:
        blocks = []
        for piece in choice.turn_pieces():
            block = piece.snapshot()
            if piece.call:
                block["input"] = to_object(piece.call.arguments.text() or piece.call.initial)
            elif type(text := block.pop("partial_json", None)) is str and text:
                block["input"] = to_object(text)
            blocks.append(block)
        return [{"role": "assistant", "content": blocks}]


@mypyc_attr(serializable=True)
class _BlockText(Sink):
    """Adds to the answer's text, and to that of one block for the next turn."""

    def __init__(self, whole: GrowingText, block: StringIO) -> None:
        self._whole = whole
        self._block = block

    def add(self, delta: str, events: Events) -> None:
        self._whole.add(delta, events)
        self._block.write(delta)


def _update(block: Piece, delta: Json) -> None:
    """Apply a delta that is neither text nor input."""
    if delta.get("type") == "citations_delta":
        block.append("citations", [delta.get("citation")] if delta.get("citation") else [])
        return
    for name, value in delta.items():
        if name != "type" and value is not None:
            block.set(name, value)
