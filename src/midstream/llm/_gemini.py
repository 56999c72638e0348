"""Google's Gemini API, on AI Studio and Vertex AI."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from midstream.llm._dialect import Dialect, other_event
from midstream.llm._draft import Call, Choice
from midstream.llm._gemini_arguments import StreamedArguments
from midstream.llm._message import Message, StopReason
from midstream.llm._values import (
    Json,
    as_arguments,
    as_label,
    as_object,
    as_objects,
    as_text,
    holds_more,
)
from midstream.llm.events import Events
from midstream.sse.payloads import error_message


class _Content(Struct, gc=False):
    parts: list[Json | None] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    index: Any = 0
    content: _Content | None = None
    finish_reason: Any = None
    citation_metadata: Any = None
    grounding_metadata: Any = None
    url_context_metadata: Any = None
    logprobs_result: Any = None
    safety_ratings: Any = None
    finish_message: Any = None
    continuation_token: Any = None


class _Chunk(Struct, gc=False, rename="camel"):
    candidates: list[_Candidate | None] | None = None
    usage_metadata: Any = None
    prompt_feedback: Any = None
    response_id: Any = None
    model_version: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode

_MARKS = frozenset({"candidates", "promptFeedback", "usageMetadata"})
_SIGNATURE = "thoughtSignature"
_PART_MEMBERS = frozenset({"text", "thought", "functionCall", _SIGNATURE})
_FILTERS = (
    *("safety", "recitation", "language", "blocklist", "prohibited_content", "spii"),
    *("image_safety", "image_prohibited_content", "image_recitation", "model_armor"),
)
_FAULTS = (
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

    def __init__(self) -> None:
        super().__init__()
        self._streaming: dict[Choice, tuple[Call, StreamedArguments]] = {}
        # A finish reason can come in mid-answer, so it only holds until more content does.
        self._finished: dict[Choice, bool] = {}
        self._blocked = False

    @staticmethod
    def recognises(value: Json) -> bool:
        return "choices" not in value and not _MARKS.isdisjoint(value)

    def is_finished(self) -> bool:
        return bool(self._finished) and all(self._finished.values())

    def read(self, payload: bytes, events: Events) -> None:
        try:
            chunk = _decode(payload)
        except msgspec.DecodeError:
            if (decoded := self.decode_again(payload, _Chunk, events)) is None:
                return
            chunk = decoded

        if not (chunk.candidates or chunk.usage_metadata or chunk.prompt_feedback):
            self.read_other(payload, events)
            return
        if chunk.model_version != self.model or not self.id:
            self.identify(chunk.response_id, chunk.model_version, events)
        self.add_usage(chunk.usage_metadata)
        unmodelled = bool(chunk.prompt_feedback)
        for candidate in chunk.candidates or ():
            if candidate is not None:
                unmodelled |= self._read_candidate(candidate, events)
        if unmodelled:
            if reason := as_label(as_object(chunk.prompt_feedback).get("blockReason")):
                self._blocked = True
                self._finish(self.choice(0), reason)
            events.append(other_event(payload))
        if chunk.error:
            self.fail(error_message(payload), events)

    def _read_candidate(self, candidate: _Candidate, events: Events) -> bool:
        """Return whether the candidate holds anything that no event gives."""
        choice = self.choice(candidate.index)
        unmodelled = False
        before = len(events)
        part = None
        for part in (candidate.content and candidate.content.parts) or ():
            if part:
                unmodelled |= self._read_part(part, choice, events)
        if unmodelled or len(events) > before or choice not in self._finished:
            self._finished[choice] = False
        if candidate.finish_reason:
            self._finish(choice, as_label(candidate.finish_reason))
            if choice.stop == "STOP" and part and part.get("executableCode"):
                # The model has stopped only to let the provider run that code.
                self._finished[choice] = False
        return unmodelled or bool(
            candidate.citation_metadata
            or candidate.grounding_metadata
            or candidate.url_context_metadata
            or candidate.logprobs_result
            or candidate.safety_ratings
            or candidate.finish_message
            or candidate.continuation_token
        )

    def _finish(self, choice: Choice, reason: str) -> None:
        if reason and not reason.endswith("_UNSPECIFIED"):
            choice.stop = reason
            self._finished[choice] = True

    def _read_part(self, part: Json, choice: Choice, events: Events) -> bool:
        """Return whether the part holds anything that no event gives."""
        unmodelled = holds_more(part, _PART_MEMBERS)
        function_call = part.get("functionCall")
        if function_call is None:
            if unmodelled or part.get(_SIGNATURE):
                choice.carry(part)
        elif type(function_call) is dict:
            self._read_call(function_call, choice, events)
            if part.get(_SIGNATURE) and choice.calls:
                choice.carry({_SIGNATURE: part[_SIGNATURE]}, on=choice.calls[-1])
            unmodelled = unmodelled or "partialArgs" in function_call
        else:
            raise msgspec.ValidationError("expected `functionCall` to be an object")
        text = choice.reasoning if part.get("thought") else choice.text
        text.add(as_text(part.get("text")), events)
        return unmodelled

    def _read_call(self, function_call: Json, choice: Choice, events: Events) -> None:
        name, arguments = as_label(function_call.get("name")), function_call.get("args")
        pieces = as_objects(function_call.get("partialArgs"))
        goes_on = function_call.get("willContinue")
        if name or ((pieces or arguments) and choice not in self._streaming):
            self._close_streaming(choice, events)
            call = choice.new_call(as_label(function_call.get("id")), name)
            call.announce(events)
            if not (pieces or goes_on):
                call.arguments.add(as_arguments(arguments) or "{}", events)
                call.close(events)
                return
            self._streaming[choice] = call, StreamedArguments()
        if choice in self._streaming:
            self._streaming[choice][1].update(as_object(arguments), pieces)
            if not (pieces or goes_on):
                self._close_streaming(choice, events)

    def _close_streaming(self, choice: Choice, events: Events, whole: bool = True) -> None:
        """Pieces may come in any order, so the JSON text only exists once all have come."""
        if choice in self._streaming:
            call, arguments = self._streaming.pop(choice)
            call.arguments.add(str(arguments), events)
            if whole:
                call.close(events)

    def close_calls(self, events: Events) -> None:
        # A call that a limit cut off still has valid JSON here, so only `done` can show it.
        for choice in list(self._streaming):
            self._close_streaming(choice, events, self.stop_reason(choice) is StopReason.TOOL_USE)

    def stop_reason(self, choice: Choice) -> StopReason | None:
        if self._blocked and self.error is None:
            return StopReason.CONTENT_FILTER
        return super().stop_reason(choice)

    def message(self, choice: Choice) -> Message:
        message = super().message(choice)
        if choice in self._streaming:
            calls, so_far = message.tool_calls, str(self._streaming[choice][1])
            calls[-1] = msgspec.structs.replace(calls[-1], arguments=so_far)
        return message
