"""OpenAI's Chat Completions, and the many servers that follow it more or less closely."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Raw, Struct

from midstream.llm._chat_calls import CallDelta, CallSorter, PlainCallDelta
from midstream.llm._dialect import Dialect, other_event
from midstream.llm._draft import Carried, Choice
from midstream.llm._message import StopReason
from midstream.llm._values import (
    Json,
    as_label,
    as_object,
    as_objects,
    as_text,
    expect_object,
    expect_objects,
    holds_more,
)
from midstream.llm.events import Events, OutputTextDelta
from midstream.sse.payloads import DONE, error_message, find_message, load_json


class _NoLogprobs(Struct, gc=False, forbid_unknown_fields=True):
    content: None = None
    refusal: None = None


class _PlainDelta(Struct, gc=False, forbid_unknown_fields=True):
    content: str | None = None
    role: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Any = None
    tool_calls: tuple[PlainCallDelta, ...] | None = None
    refusal: Literal[""] | None = None
    function_call: None = None
    channel: Any = None
    token_id: Any = None
    index: Any = None


class _PlainChoice(Struct, gc=False):
    delta: _PlainDelta
    index: int = 0
    logprobs: _NoLogprobs | None = None
    finish_reason: Literal[""] | None = None
    usage: None = None
    error: None = None


class _PlainChunk(Struct, gc=False):
    """The chunk that makes up most of any stream. Whatever does not fit is read as a dict."""

    choices: tuple[_PlainChoice]
    usage: Json | None = None
    error: None = None
    x_groq: None = None
    citations: Raw = Raw()


decode_plain = msgspec.json.Decoder(_PlainChunk).decode

_CHUNK_MEMBERS = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "error"}
    | {"system_fingerprint", "service_tier", "obfuscation"}
)
_CHOICE_MEMBERS = frozenset({"index", "delta", "finish_reason", "error"})
_DELTA_MEMBERS = frozenset(_PlainDelta.__struct_fields__)
_CARRIED_MEMBERS = ("extra_content", "reasoning_opaque", "encrypted_content", "thinking_blocks")
_TEXT_PARTS = (None, "text", "output_text")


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
            ("prompt_tokens_details", "cached_tokens"),
            "prompt_cache_hit_tokens",
            "cached_tokens",
            "num_cached_tokens",
            "cache_read_input_tokens",
        ),
        (("completion_tokens_details", "reasoning_tokens"), "reasoning_tokens"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._sorters: dict[Choice, CallSorter] = {}
        self._citations = Raw()
        self._open_details: dict[Choice, Carried] = {}

    @staticmethod
    def recognises(value: Json) -> bool:
        if "choices" in value or as_label(value.get("object")).startswith("chat.completion"):
            return True
        # Other formats count tokens in the same words, and keep their text where chat has none.
        is_bare = not (value.get("object") or value.keys() - _CHUNK_MEMBERS)
        return is_bare and "prompt_tokens" in as_object(value.get("usage"))

    def is_finished(self) -> bool:
        return bool(self.choices) and all(choice.stop for choice in self.choices.values())

    def read(self, payload: bytes, events: Events) -> None:
        try:
            chunk = decode_plain(payload)
            entry = chunk.choices[0]
            choice = self.choices[entry.index]
        except (msgspec.DecodeError, KeyError):
            self._read_any(payload, events)
            return
        # Citations are repeated in every chunk, and only worth passing on when they change.
        if chunk.citations and chunk.citations != self._citations:
            self._citations = chunk.citations.copy()
            self._read_any(payload, events)
            return

        delta = entry.delta
        content, calls = delta.content, delta.tool_calls
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            reasoning = delta.reasoning_content or delta.reasoning
            self._read_reasoning(reasoning, delta.reasoning_details, choice, events)
        elif not (content or calls):
            self._read_any(payload, events)
            return
        if content:
            text = choice.text
            if text.half:
                text.add(content, events)
            else:  # `add` without its checks, since msgspec decodes whole characters only.
                text.buffer.write(content)
                events.append(OutputTextDelta(content, entry.index))
        if calls:
            for call in calls:
                self._sorters[choice].read(call, events)
        if chunk.usage:
            self.add_usage(chunk.usage)

    def _read_any(self, payload: bytes, events: Events) -> None:
        if payload.strip() == DONE:
            self.end(events)
            return
        chunk = load_json(payload)
        if type(chunk) is not dict:
            self.read_other(payload, events)
            return
        extension = as_object(chunk.get("x_groq"))
        self.add_usage(extension.get("usage"))
        if not (extension.get("error") or self.recognises(chunk)):
            self.add_usage(chunk.get("usage"))
            self.read_other(payload, events)
            return
        entries = expect_objects(chunk.get("choices"))
        # Azure opens with a chunk that has neither an id nor choices.
        if entries or chunk.get("id"):
            self.identify(chunk.get("id"), chunk.get("model"), events)
        unmodelled = holds_more(chunk, _CHUNK_MEMBERS)
        failed = extension if extension.get("error") else None
        for entry in entries:
            reason = self._read_choice(entry, events)
            if failed is None and (entry.get("error") or reason.lower() == "error"):
                failed = entry
            unmodelled = unmodelled or _choice_holds_more(entry)
        self.add_usage(chunk.get("usage"))
        if chunk.get("error"):
            self.fail(error_message(payload), events)
        elif failed is not None:
            message = find_message(failed.get("error"))
            self.fail(message or "the provider ended the answer with an error", events)
        elif unmodelled:
            events.append(other_event(payload, chunk.get("type")))

    def _read_choice(self, entry: Json, events: Events) -> str:
        """Return the entry's finish reason."""
        choice = self.choice(entry.get("index"))
        if choice not in self._sorters:
            self._sorters[choice] = CallSorter(choice)
        if entry.get("delta") is None:
            choice.text.add(as_text(entry.get("text")), events)
        elif delta := expect_object(entry["delta"]):
            self._read_delta(delta, choice, events)
        if (reason := as_label(entry.get("finish_reason"))) not in ("", "null"):
            choice.stop = reason
        if "usage" in entry:
            self.add_usage(entry["usage"])
        # Some servers send the whole message at the end, as well as deltas or in their place.
        if choice.stop and "message" in entry and choice.is_empty():
            self._read_delta(as_object(entry["message"]), choice, events)
        return reason

    def _read_delta(self, delta: Json, choice: Choice, events: Events) -> None:
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        if reasoning and type(reasoning) is not str:
            reasoning = "".join(as_text(part.get("text")) for part in _as_parts(reasoning))
        self._read_reasoning(reasoning, delta.get("reasoning_details"), choice, events)
        content = delta.get("content")
        if type(content) is str:
            choice.text.add(content, events)
        elif content is not None:
            for part in _as_parts(content):
                self._read_part(part, choice, events)
        if refusal := delta.get("refusal"):
            choice.refusal.add(as_text(refusal), events)
        calls = expect_objects(delta.get("tool_calls"))
        if not calls and delta.get("function_call"):
            calls = [{"index": 0, "function": delta["function_call"]}]
        for call in calls:
            if call.get("function") or not call.get("custom"):
                self._sorters[choice].read(msgspec.convert(call, CallDelta), events)
        if not _DELTA_MEMBERS.issuperset(delta) and (
            carried := {name: delta[name] for name in _CARRIED_MEMBERS if delta.get(name)}
        ):
            choice.carry(carried)

    def _read_reasoning(self, text: Any, details: Any, choice: Choice, events: Events) -> None:
        """The members for reasoning repeat one another, so only the first with text counts."""
        if details:
            text_of_details = self._keep_details(details, choice)
            text = text or text_of_details
        if text:
            choice.reasoning.add(text, events)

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

    def _read_part(self, part: Json, choice: Choice, events: Events) -> None:
        kind = part.get("type")
        if kind in _TEXT_PARTS:
            choice.text.add(as_text(part.get("text")), events)
        elif kind == "thinking":
            for thought in _as_parts(part.get("thinking")):
                choice.reasoning.add(as_text(thought.get("text")), events)
            if part.get("signature"):
                choice.carry(part)
        elif kind == "refusal":
            choice.refusal.add(as_text(part.get("refusal")), events)


def _as_parts(content: Any) -> list[Json]:
    """Content is a string, a part, or a list of either."""
    if content is None:
        return []
    parts = content if type(content) is list else [content]
    return [part if type(part) is dict else {"text": part} for part in parts]


def _continues(entry: Json, detail: Json) -> bool:
    """Whether a piece of `reasoning_details` belongs to the entry before it."""
    if "data" in detail or (entry.get("signature") and detail.get("text")):
        return False
    return entry.get("type") == detail.get("type") and entry.get("index") == detail.get("index")


def _choice_holds_more(entry: Json) -> bool:
    delta = as_object(entry.get("delta"))
    if holds_more(entry, _CHOICE_MEMBERS) or holds_more(delta, _DELTA_MEMBERS):
        return True
    content = delta.get("content")
    if type(content) in (list, dict):
        return any(part.get("type") not in _TEXT_PARTS for part in _as_parts(content))
    calls = delta.get("tool_calls")
    return bool(calls) and any(call.get("custom") for call in as_objects(calls))
