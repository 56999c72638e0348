"""Google's Gemini API, on AI Studio and Vertex AI."""

from collections.abc import Mapping
from typing import ClassVar, Final

import msgspec

from midstream.llm._arguments import to_object
from midstream.llm._calls import CallState, DraftCall
from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice, Piece
from midstream.llm._gemini_arguments import StreamedArguments
from midstream.llm._message import Message, StopReason
from midstream.llm._shapes import GeminiChunk, decode_counted_gemini_chunk, decode_gemini_chunk
from midstream.llm._values import (
    Json,
    as_arguments,
    as_label,
    as_object,
    as_objects,
    expect_object,
    expect_objects,
    holds_more,
)
from midstream.llm.events import Events
from midstream.sse.payloads import error_message, has_error

_MARKS: Final = ("candidates", "promptFeedback", "usageMetadata")
_SIGNATURE: Final = "thoughtSignature"
_PART_MEMBERS: Final = frozenset({"text", "thought", "functionCall", _SIGNATURE})
_STREAMING_MEMBERS: Final = ("partialArgs", "willContinue")
_UNMODELLED_MEMBERS: Final = (
    *("citationMetadata", "groundingMetadata", "urlContextMetadata", "logprobsResult"),
    *("safetyRatings", "finishMessage", "continuationToken"),
)
_FILTERS: Final = (
    *("safety", "recitation", "language", "blocklist", "prohibited_content", "spii"),
    *("image_safety", "image_prohibited_content", "image_recitation", "model_armor"),
    *("escalation", "pup_limited_disabled"),
)
_FAULTS: Final = (
    *("malformed_function_call", "malformed_response", "unexpected_tool_call"),
    *("too_many_tool_calls", "missing_thought_signature"),
)


class Gemini(Dialect):
    stop_reasons: ClassVar[Mapping[str, StopReason]] = {
        "stop": StopReason.STOP,
        "max_tokens": StopReason.LENGTH,
        "continuation": StopReason.LENGTH,
        **dict.fromkeys(_FILTERS, StopReason.CONTENT_FILTER),
        **dict.fromkeys(_FAULTS, StopReason.ERROR),
    }
    counts = (
        ("promptTokenCount",),
        ("candidatesTokenCount",),
        ("cachedContentTokenCount",),
        ("thoughtsTokenCount",),
    )

    def __init__(self, keep: bool = True) -> None:
        super().__init__(keep)
        self._streaming: dict[Choice, tuple[DraftCall, StreamedArguments]] = {}
        # The part of each choice's turn that unsigned text is joining, if that came last.
        self._open_text: dict[Choice, Piece] = {}
        self._blocked = False

    @staticmethod
    def recognises(value: Json) -> bool:
        return "choices" not in value and any(mark in value for mark in _MARKS)

    @staticmethod
    def has_signature(value: Json) -> bool:
        contents = [
            as_object(entry.get("content")) for entry in as_objects(value.get("candidates"))
        ]
        return any(type(c.get("parts")) is list or c.get("role") == "model" for c in contents)

    def is_certain(self) -> bool:
        return bool(self.choices)

    def read(self, payload: bytes, events: Events) -> None:
        chunk: GeminiChunk
        try:
            if self.keep:
                chunk = counted = decode_counted_gemini_chunk(payload)
                self.add_usage(counted.usage_metadata)
            else:
                chunk = decode_gemini_chunk(payload)
        except msgspec.DecodeError:
            self.read_any(payload, events)
            return
        if chunk.model_version != self.model or not self.id:
            self.identify(chunk.response_id, chunk.model_version, events)
        candidate = chunk.candidates[0]
        part = candidate.content.parts[0]
        choice = self.choices.get(candidate.index) or self.choice(candidate.index)
        self._add_text(choice, part.text, part.thought, events)

    def read_own(self, value: Json, events: Events) -> None:
        if not any(value.get(mark) for mark in _MARKS):
            self.read_other(value, events)
            return
        self.identify(value.get("responseId"), value.get("modelVersion"), events)
        self.add_usage(value.get("usageMetadata"))
        unmodelled = bool(value.get("promptFeedback"))
        for candidate in expect_objects(value.get("candidates")):
            unmodelled |= self._read_candidate(candidate, events)
        if reason := _as_reason(as_object(value.get("promptFeedback")).get("blockReason")):
            self._blocked = True
            self.choice(0).set_stop(reason)
        if unmodelled:
            self.pass_on(None, events)
        if has_error(value):
            self.fail(error_message(self.payload), events)

    def _read_candidate(self, candidate: Json, events: Events) -> bool:
        """Return whether the candidate holds anything that no event gives."""
        choice = self.choice(candidate.get("index"))
        parts = expect_objects(expect_object(candidate.get("content")).get("parts"))
        unmodelled = any(candidate.get(name) for name in _UNMODELLED_MEMBERS)
        for part in parts:
            unmodelled |= self._read_part(part, choice, events)
        if reason := _as_reason(candidate.get("finishReason")):
            choice.set_stop(reason)
            if reason == "STOP" and parts and parts[-1].get("executableCode"):
                # The model has stopped only to let the provider run that code.
                choice.grow()
        return unmodelled

    def _read_part(self, part: Json, choice: Choice, events: Events) -> bool:
        """Return whether the part holds anything that no event gives."""
        unmodelled = holds_more(part, _PART_MEMBERS)
        text, is_thought = self.text_of(part.get("text")), bool(part.get("thought"))
        if unmodelled:
            choice.grow()
        if part.get("functionCall") is not None:
            self._read_call(part, choice, events)
            self._add_text(choice, text, is_thought, events)
            return unmodelled or "partialArgs" in part["functionCall"]
        if unmodelled or part.get(_SIGNATURE):
            # A signature covers its own part, which therefore stays as it came.
            self._open_text.pop(choice, None)
            choice.carry(choice.add_piece(part | {"text": text} if text else part))
            (choice.reasoning if is_thought else choice.text).add(text, events)
        else:
            self._add_text(choice, text, is_thought, events)
        return unmodelled

    def _add_text(self, choice: Choice, text: str, is_thought: bool, events: Events) -> None:
        (choice.reasoning if is_thought else choice.text).add(text, events)
        if text and self.keep:
            piece = self._open_text.get(choice)
            if piece is None or bool(piece.get("thought")) != is_thought:
                empty = {"text": "", "thought": True} if is_thought else {"text": ""}
                piece = self._open_text[choice] = choice.add_piece(empty)
            piece.write("text", text)

    def _read_call(self, part: Json, choice: Choice, events: Events) -> None:
        function = part["functionCall"]
        if type(function) is not dict:
            raise msgspec.ValidationError("expected `functionCall` to be an object")
        arguments, pieces = function.get("args"), as_objects(function.get("partialArgs"))
        goes_on = bool(pieces or function.get("willContinue"))
        if function.get("name") or ((pieces or arguments) and choice not in self._streaming):
            call = self._open_call(function, choice, events)
            if goes_on:
                self._streaming[choice] = call, StreamedArguments()
            else:
                call.empty_is_meant = True
                choice.calls.extend(call, as_arguments(arguments) or "{}", events)
                choice.calls.end(call, events)
        if choice in self._streaming:
            choice.grow()
            self._streaming[choice][1].update(as_object(arguments), pieces)
            if not goes_on:
                self._close_streaming(choice, True, events)
        if (latest := choice.calls.latest) and self.keep:
            members = {k: v for k, v in part.items() if v and k not in ("functionCall", "text")}
            latest.standing().members.update(members)
            if part.get(_SIGNATURE):
                choice.carry(Piece({_SIGNATURE: part[_SIGNATURE]}, True, latest))

    def _open_call(self, function: Json, choice: Choice, events: Events) -> DraftCall:
        if choice in self._streaming:
            self._close_streaming(choice, not self._streaming[choice][1].is_in_string(), events)
        name, latest = as_label(function.get("name")), choice.calls.latest
        if not name and latest and latest.is_pending() and latest.arguments.is_placeholder():
            return latest
        call = choice.calls.begin(as_label(function.get("id")), name)
        choice.calls.announce(call, events)
        self._open_text.pop(choice, None)
        choice.add_piece({k: v for k, v in function.items() if k not in _STREAMING_MEMBERS}, call)
        return call

    def _close_streaming(self, choice: Choice, is_whole: bool, events: Events) -> None:
        """Pieces may come in any order, so the JSON text only exists once all have come."""
        call, arguments = self._streaming.pop(choice)
        choice.calls.extend(call, arguments.text(), events)
        if is_whole:
            choice.calls.end(call, events)
        else:
            # Its JSON is valid all the same, so only `done` can show it.
            choice.calls.give_up(call, CallState.BROKEN)

    def conclude(self, events: Events) -> None:
        for choice, (_, arguments) in list(self._streaming.items()):
            is_whole = self.stop_reason(choice) is StopReason.TOOL_USE
            self._close_streaming(choice, is_whole and not arguments.is_in_string(), events)
            choice.set_stop(choice.stop or "")
        super().conclude(events)

    def given_reason(self, choice: Choice) -> StopReason:
        return StopReason.CONTENT_FILTER if self._blocked else super().given_reason(choice)

    def message(self, choice: Choice) -> Message:
        message = super().message(choice)
        if choice in self._streaming:
            call, arguments = self._streaming[choice]
            if (position := call.position) >= 0:
                calls = message.tool_calls
                calls[position] = msgspec.structs.replace(
                    calls[position], arguments=arguments.text()
                )
        return message

    def turn(self, choice: Choice) -> list[Json]:
        parts = []
        for piece in choice.turn_pieces():
            part = piece.snapshot()
            if piece.call:
                arguments = to_object(piece.call.arguments.text())
                function = part | {"args": arguments} if arguments or "args" in part else part
                part = {"functionCall": function, **piece.call.members}
            parts.append(part)
        return [{"role": "model", "parts": parts}]


def _as_reason(value: object) -> str:
    reason = as_label(value) if value else ""
    return "" if reason.endswith("_UNSPECIFIED") else reason
