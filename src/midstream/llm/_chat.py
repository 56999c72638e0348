"""OpenAI's Chat Completions, and the many servers that follow it more or less closely."""

from collections.abc import Mapping
from typing import Any, ClassVar, Final

import msgspec

from midstream.errors import InvalidPayload
from midstream.llm._chat_choice import ChoiceReader
from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice
from midstream.llm._message import StopReason
from midstream.llm._shapes import decode_chat_chunk
from midstream.llm._values import (
    Json,
    as_label,
    as_object,
    as_objects,
    expect_object,
    expect_objects,
    holds_more,
)
from midstream.llm.events import Events
from midstream.sse.payloads import error_message, find_message, has_error

_CHUNK_MEMBERS: Final = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "error"}
    | {"system_fingerprint", "service_tier", "obfuscation"}
)
_CHOICE_MEMBERS: Final = frozenset({"index", "delta", "finish_reason", "error"})
_CONTENT_MEMBERS: Final = (
    *("content", "refusal", "tool_calls", "function_call", "audio"),
    *("reasoning", "reasoning_content", "reasoning_details"),
)
_NATIVE_LIMITS: Final = ("length", "max_tokens", "max_output_tokens")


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

    def __init__(self, keep: bool = True) -> None:
        super().__init__(keep)
        self._readers: dict[int, ChoiceReader] = {}
        self._citations = msgspec.Raw()
        # For each choice, its extent when a finish reason last came.
        self._reason_at: dict[int, int] = {}
        self._saw_another_format = False

    @staticmethod
    def recognises(value: Json) -> bool:
        if "choices" in value or as_label(value.get("object")).startswith("chat.completion"):
            return True
        # Other formats count tokens in the same words, and keep their text where chat has none.
        is_bare = not (value.get("object") or value.keys() - _CHUNK_MEMBERS)
        return is_bare and "prompt_tokens" in as_object(value.get("usage"))

    @staticmethod
    def has_signature(value: Json) -> bool:
        # An empty chunk shows nothing: gateways send one ahead of other dialects too.
        return any(
            entry.get("finish_reason")
            or any(entry["delta"].get(name) not in (None, "", []) for name in _CONTENT_MEMBERS)
            for entry in as_objects(value.get("choices"))
            if type(entry.get("delta")) is dict
        )

    def is_certain(self) -> bool:
        return bool(self._reason_at or self.extent())

    def read(self, payload: bytes, events: Events) -> None:
        try:
            chunk = decode_chat_chunk(payload)
        except msgspec.DecodeError:
            self.read_any(payload, events)
            return
        entry = chunk.choices[0]
        reader = self._readers.get(entry.index)
        # Citations are repeated in every chunk, and only worth passing on when they change.
        if chunk.citations and chunk.citations != self._citations:
            self._citations, reader = chunk.citations.copy(), None
        if reader is None or not reader.read_plain(entry.delta, events):
            self.read_any(payload, events)
        elif chunk.usage:
            self.add_usage(chunk.usage)
        elif not chunk.citations:
            self.sink = reader.sink_for(entry.delta)

    def read_done(self, events: Events) -> None:
        self.saw_end_mark = True
        if self.is_certain() or not self._saw_another_format:
            self.mark_end(events)

    def read_other(self, value: Any, events: Events) -> None:
        chunk = as_object(value)
        extension = as_object(chunk.get("x_groq"))
        if extension.get("error"):
            self.read_own(chunk, events)
            return
        self.add_usage(extension.get("usage"))
        self.add_usage(chunk.get("usage"))
        self._saw_another_format |= "usage" not in chunk and chunk.get("type") != "ping"
        super().read_other(value, events)

    def read_own(self, value: Json, events: Events) -> None:
        extension = as_object(value.get("x_groq"))
        self.add_usage(extension.get("usage"))
        entries = expect_objects(value.get("choices"))
        # Azure opens with a chunk that has neither an id nor choices.
        if entries or value.get("id"):
            self.identify(value.get("id"), value.get("model"), events)
        is_another = value.get("id") != self.id and self.is_marked()
        unmodelled = holds_more(value, _CHUNK_MEMBERS)
        failed = extension if extension.get("error") else None
        for entry in entries:
            reason = as_label(entry.get("finish_reason"))
            unmodelled |= self._read_choice(entry, reason, is_another, events)
            if failed is None and (entry.get("error") or reason.lower() == "error"):
                failed = entry
        self.add_usage(value.get("usage"))
        if has_error(value):
            self.fail(error_message(self.payload), events)
        elif failed is not None:
            message = find_message(failed.get("error"))
            self.fail(message or "the provider ended the answer with an error", events)
        elif unmodelled:
            self.pass_on(value.get("type"), events)

    def _read_choice(self, entry: Json, reason: str, is_another: bool, events: Events) -> bool:
        """Return whether the entry holds anything that no event gives."""
        choice = self.choice(entry.get("index"))
        if choice.index not in self._readers:
            self._readers[choice.index] = ChoiceReader(choice, self.keep)
        reader, before = self._readers[choice.index], choice.extent()
        unmodelled = holds_more(entry, _CHOICE_MEMBERS)
        if entry.get("delta") is None:
            choice.text.add(self.text_of(entry.get("text")), events)
        elif delta := expect_object(entry["delta"]):
            unmodelled |= reader.read(delta, self, events)
            if is_another and delta.get("role"):
                choice.grow()
        self.add_usage(entry.get("usage"))
        has_reason = reason not in ("", "null")
        if choice.is_empty() and ("message" in entry or has_reason):
            is_last = has_reason or bool(choice.stop)
            self._read_message(as_object(entry.get("message")), is_last, reader, events)
        if has_reason:
            reader.native_stop = as_label(entry.get("native_finish_reason")).lower()
            # A server that gives a reason with every piece of content says nothing by it.
            if self._reason_at.get(choice.index) == before != choice.extent():
                choice.stop = reason
            else:
                choice.set_stop(reason)
            self._reason_at[choice.index] = choice.extent()
        return unmodelled

    def _read_message(
        self, message: Json, is_last: bool, reader: ChoiceReader, events: Events
    ) -> None:
        """Some servers send the whole message at the end, as well as deltas or in their place.

        Earlier ones are skipped, which is only right if the last has all of their text.
        """
        text = as_label(message.get("content"))
        if (text or is_last) and not text.startswith(reader.skipped_text):
            raise InvalidPayload("the pieces of the answer come as a 'message', not as a 'delta'")
        if is_last:
            reader.read(message, self, events)
        elif text:
            reader.skipped_text, self._saw_another_format = text, True

    def given_reason(self, choice: Choice) -> StopReason:
        reason = super().given_reason(choice)
        # OpenRouter says `tool_calls` of a call that the token limit cut off.
        reader = self._readers.get(choice.index)
        if reader and reader.native_stop in _NATIVE_LIMITS and reason is StopReason.TOOL_USE:
            return StopReason.LENGTH
        return reason

    def turn(self, choice: Choice) -> list[Json]:
        reader = self._readers.get(choice.index) or ChoiceReader(choice, self.keep)
        return [reader.message()]
