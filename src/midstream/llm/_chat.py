"""OpenAI's Chat Completions, and the many servers that follow it more or less closely."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from midstream.llm._chat_calls import CallDelta, CallSorter, FunctionDelta
from midstream.llm._dialect import Dialect, other_event, reports_error
from midstream.llm._draft import Carried, Choice
from midstream.llm._events import Events
from midstream.llm._message import StopReason
from midstream.llm._values import Json, as_label, as_object, as_objects, as_text, decode_leniently
from midstream.sse._payloads import DONE, error_message, find_message, load_json


class _Delta(Struct, gc=False):
    content: str | list[Any] | Json | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    tool_calls: list[CallDelta | None] | None = None
    function_call: FunctionDelta | None = None
    extra_content: Any = None
    annotations: Any = None


class _ChoiceDelta(Struct, gc=False):
    index: Any = 0
    delta: _Delta | None = None
    finish_reason: Any = None
    logprobs: Any = None
    error: Any = None


class _Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_ChoiceDelta | None] | None = None
    usage: Any = None
    error: Any = None
    citations: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode

_CHUNK_MEMBERS = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "error"}
    | {"system_fingerprint", "service_tier", "obfuscation"}
)
_CHOICE_MEMBERS = frozenset({"index", "delta", "finish_reason", "error"})
_DELTA_MEMBERS = frozenset(_Delta.__struct_fields__) - {"annotations"} | {"role"}
_SEALED_REASONING = ("reasoning_opaque", "encrypted_content", "thinking_blocks")


class Chat(Dialect):
    stop_reasons: ClassVar[Mapping[str, StopReason]] = {
        **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence"], StopReason.STOP),
        **dict.fromkeys(["length", "model_length", "max_tokens"], StopReason.LENGTH),
        **dict.fromkeys(["tool_calls", "function_call", "tool_use"], StopReason.TOOL_USE),
        **dict.fromkeys(["content_filter", "sensitive", "refusal"], StopReason.CONTENT_FILTER),
        **dict.fromkeys(
            ["error", "abort", "network_error", "insufficient_system_resource"], StopReason.ERROR
        ),
    }
    counts = (
        ("prompt_tokens", "input_tokens"),
        ("completion_tokens", "output_tokens"),
        (
            "prompt_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
            "cached_tokens",
            "num_cached_tokens",
            "cache_read_input_tokens",
        ),
        ("completion_tokens_details.reasoning_tokens", "reasoning_tokens"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._sorters: dict[Choice, CallSorter] = {}
        self._open_details: dict[Choice, Carried] = {}

    @staticmethod
    def recognises(value: Json) -> bool:
        return (
            "choices" in value
            or as_label(value.get("object")).startswith("chat.completion")
            or "prompt_tokens" in as_object(value.get("usage"))
        )

    def is_finished(self) -> bool:
        return bool(self.choices) and all(choice.stop for choice in self.choices.values())

    def read(self, payload: bytes, events: Events) -> None:
        try:
            chunk = _decode(payload)
        except msgspec.DecodeError:
            if payload.strip() == DONE:
                self.end(events)
                return
            chunk = decode_leniently(payload, _Chunk)

        # Azure opens with a chunk that has neither an id nor choices.
        if (chunk.model != self.model or not self.id) and (chunk.id or chunk.choices):
            self.identify(chunk.id, chunk.model, events)
        before = len(events)
        unusual = chunk.citations or chunk.error
        for entry in chunk.choices or ():
            if entry is None:
                continue
            index = entry.index
            choice = self.first if index == 0 and 0 in self.choices else self.choice(index)
            if (delta := entry.delta) is not None:
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                    self._read_reasoning(delta, choice, events)
                if content := delta.content:
                    if type(content) is str:
                        choice.text.add(content, events)
                    elif not self._read_parts(content, choice, events):
                        unusual = True
                if delta.tool_calls or delta.function_call:
                    unusual = not self._read_calls(delta, choice, events) or unusual
                if delta.refusal:
                    choice.refusal.add(as_text(delta.refusal), events)
                if delta.extra_content:
                    choice.carry({"extra_content": delta.extra_content})
                if delta.annotations:
                    unusual = True
            if entry.finish_reason:
                choice.stop = as_label(entry.finish_reason) or choice.stop
                unusual = True
            if entry.logprobs or entry.error:
                unusual = True
        if chunk.usage:
            self.add_usage(chunk.usage)
        if unusual or len(events) == before:
            self._read_rest(payload, events)

    def _read_rest(self, payload: bytes, events: Events) -> None:
        """Look at every member of a chunk that is more, or less, than a plain delta."""
        chunk = load_json(payload)
        entries = as_objects(chunk.get("choices"))
        if not chunk.get("usage"):
            self.add_usage(as_object(chunk.get("x_groq")).get("usage"))
        unmodelled = _has_more(chunk, _CHUNK_MEMBERS)
        for entry in entries:
            unmodelled |= self._read_rest_of_choice(entry, events)
            if not chunk.get("usage"):
                self.add_usage(entry.get("usage"))
        if chunk.get("error") or (not entries and not chunk.get("usage") and reports_error(chunk)):
            self.fail(error_message(payload), events)
        elif (message := _find_choice_error(entries)) is not None:
            self.fail(message, events)
        elif unmodelled:
            events.append(other_event(payload, chunk.get("type")))

    def _read_rest_of_choice(self, entry: Json, events: Events) -> bool:
        """Return whether the entry holds anything that no event gives."""
        choice = self.choice(entry.get("index"))
        delta = as_object(entry.get("delta"))
        if sealed := {name: delta[name] for name in _SEALED_REASONING if delta.get(name)}:
            choice.carry(sealed)
        if not delta and type(text := entry.get("text")) is str:
            choice.text.add(text, events)
        elif choice.stop and (message := as_object(entry.get("message"))):
            self._read_whole_message(message, choice, events)
        return (
            _has_more(entry, _CHOICE_MEMBERS)
            or _has_more(delta, _DELTA_MEMBERS)
            or any(part.get("type") not in _PARTS for part in as_objects(delta.get("content")))
            or any(call.get("custom") for call in as_objects(delta.get("tool_calls")))
        )

    def _read_whole_message(self, message: Json, choice: Choice, events: Events) -> None:
        """Some servers send the whole `message` at the end, as well as deltas or in their place."""
        whole = msgspec.convert(message, _Delta)
        if not (choice.text or choice.calls or choice.refusal):
            if not choice.reasoning:
                self._read_reasoning(whole, choice, events)
            self._read_parts(whole.content, choice, events)
            choice.refusal.add(as_text(whole.refusal), events)
            self._read_calls(whole, choice, events)

    def _read_reasoning(self, delta: _Delta, choice: Choice, events: Events) -> None:
        """The three members repeat one another, so only the first that has text counts."""
        details = delta.reasoning_details and self._keep_details(delta.reasoning_details, choice)
        text = delta.reasoning_content or delta.reasoning or details
        if type(text) is dict:
            text = text.get("text") or text.get("content") or details
        if text:
            choice.reasoning.add(as_text(text), events)

    def _keep_details(self, details: Any, choice: Choice) -> str:
        """Merge pieces of `reasoning_details` into the entries to send back; return their text."""
        texts = ""
        for detail in as_objects(details):
            carried = self._open_details.get(choice)
            if carried is None or not _continues(carried.data, detail):
                carried = self._open_details[choice] = choice.carry({})
            for name, value in detail.items():
                if name in ("text", "summary") and type(value) is str:
                    carried.growing[name].write(value)
                    texts += value
                elif value or name not in carried.data:
                    carried.data[name] = value
        return texts

    def _read_parts(self, content: Any, choice: Choice, events: Events) -> bool:
        """Read content that is a list of parts. Return whether all were of known kinds."""
        known = True
        for part in _as_parts(content):
            kind = part.get("type")
            if kind not in _PARTS:
                known = False
            elif kind == "thinking":
                for thought in _as_parts(part.get("thinking")):
                    choice.reasoning.add(as_text(thought.get("text")), events)
                if part.get("signature"):
                    choice.carry(part)
            elif kind == "refusal":
                choice.refusal.add(as_text(part.get("refusal")), events)
            else:
                choice.text.add(as_text(part.get("text")), events)
        return known

    def _read_calls(self, delta: _Delta, choice: Choice, events: Events) -> bool:
        """Return whether all the entries were function calls."""
        sorter = self._sorters.get(choice) or self._sorters.setdefault(choice, CallSorter(choice))
        known = True
        if delta.tool_calls:
            for entry in delta.tool_calls:
                if entry is None:
                    continue
                if entry.custom and not entry.function:
                    known = False
                else:
                    sorter.read(entry, events)
        elif delta.function_call:
            sorter.read(CallDelta(index=0, function=delta.function_call), events)
        return known


_PARTS = (None, "text", "output_text", "thinking", "refusal")


def _as_parts(content: Any) -> list[Json]:
    parts = content if type(content) is list else [content]
    return [part if type(part) is dict else {"text": part} for part in parts]


def _continues(entry: Json, detail: Json) -> bool:
    """Whether a piece of `reasoning_details` belongs to the entry before it."""
    if "data" in detail or (entry.get("signature") and detail.get("text")):
        return False
    return entry.get("type") == detail.get("type") and entry.get("index") == detail.get("index")


def _has_more(value: Json, known: frozenset[str]) -> bool:
    return any(value[name] for name in value.keys() - known)


def _find_choice_error(entries: list[Json]) -> str | None:
    for entry in entries:
        if entry.get("error") or entry.get("finish_reason") == "error":
            return find_message(entry.get("error")) or "the provider ended the answer with an error"
    return None
