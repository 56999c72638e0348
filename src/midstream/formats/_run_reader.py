"""Read the two formats for user interfaces, the AI SDK's UI messages and AG-UI, as an answer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Final

from midstream import llm
from midstream.formats._answer_sources import Edit, Facts, Role, as_object, as_text
from midstream.formats._checks import check_for
from midstream.formats._kinds import format_of
from midstream.sse.payload_parser import PayloadParser
from midstream.sse.payloads import DONE, error_message, has_error, is_json, load_json, mend_text

_TEXTS: Final = {
    **dict.fromkeys(["text-delta", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_CHUNK"], Role.TEXT),
    **dict.fromkeys(
        [
            *("reasoning-delta", "REASONING_MESSAGE_CONTENT", "REASONING_MESSAGE_CHUNK"),
            "THINKING_TEXT_MESSAGE_CONTENT",
        ],
        Role.REASONING,
    ),
}
_CALL_PREFIXES: Final = ("tool-input-", "TOOL_CALL_")
_CALL_ENDS: Final = ("tool-input-available", "TOOL_CALL_END")
_AI_SDK_PREFIXES: Final = ("start-step", "text-", "reasoning-", "tool-input-", "tool-output-")
_AI_SDK_START_MEMBERS: Final = frozenset({"type", "messageId", "messageMetadata"})
_STOP_REASONS: Final = {
    "stop": llm.StopReason.STOP,
    "length": llm.StopReason.LENGTH,
    "tool-calls": llm.StopReason.TOOL_USE,
    "content-filter": llm.StopReason.CONTENT_FILTER,
    "error": llm.StopReason.ERROR,
}


def run_kind(first: dict[str, Any]) -> str | None:
    """The format that a stream with this first event may have."""
    kind = str(first.get("type"))
    if kind in ("RUN_STARTED", "RUN_ERROR"):
        return "ag-ui"
    is_start = kind == "start" and _AI_SDK_START_MEMBERS.issuperset(first)
    return "ai-sdk" if is_start or kind.startswith("data-") or _is_ai_sdks_own(first) else None


def _is_ai_sdks_own(event: dict[str, Any]) -> bool:
    """Whether an event is more than a `start` or a `data-` part, which any app might send."""
    kind = str(event.get("type"))
    return kind.startswith(_AI_SDK_PREFIXES) or kind in ("finish", "abort") or "errorText" in event


@dataclass
class _RunCall:
    id: str
    name: str
    role: Role
    position: int
    arguments: StringIO = field(default_factory=StringIO)
    # One that comes in AG-UI's chunks has no event of its own to end it.
    ends_with_run: bool = False
    ended: bool = False


class RunSource(PayloadParser[Edit]):
    """Reads a run into edits. Whether it is whole is for the format's own check to say."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind
        self._check = check_for(format_of(kind))
        self._error: str | None = None
        self._abort: str | None = None
        self._texts = {Role.TEXT: StringIO(), Role.REASONING: StringIO()}
        self._calls: dict[str, _RunCall] = {}
        self._id: str | None = None
        self._finish_reason: str | None = None
        self._usage: dict[str, Any] = {}
        # AG-UI also streams the messages of other roles, such as the user's.
        self._is_assistants = True

    @property
    def reader(self) -> "RunSource":
        return self

    @property
    def marked(self) -> bool:
        return self._check.over

    def edits(self, event: Edit) -> Iterator[Edit]:
        yield event

    def kind(self) -> str | None:
        return self._kind if self._began else None

    def facts(self) -> Facts:
        reason = (
            _STOP_REASONS.get(self._finish_reason, llm.StopReason.OTHER)
            if self._finish_reason
            else None
        )
        names = ("inputTokens", "outputTokens", "cachedInputTokens", "reasoningTokens")
        counts = [n if type(n := self._usage.get(name)) is int else None for name in names]
        model = _label(self._usage.get("model")) or None
        return Facts(
            self._kind, llm.InferenceMetadata(self._id, model, reason, self._finish_reason, *counts)
        )

    def messages(self) -> list[llm.Message]:
        message = llm.Message(
            text=mend_text(self._texts[Role.TEXT].getvalue()),
            reasoning=mend_text(self._texts[Role.REASONING].getvalue()),
            tool_calls=[self._as_call(c) for c in self._calls.values() if c.role is Role.CALL],
            metadata=self.facts().metadata,
            error=self._reported_error(),
            usage=self._usage,
        )
        return [message]

    def failure(self) -> str | None:
        return self._abort

    def _reported_error(self) -> str | None:
        return self._error or self._check.error

    def _fail(self, message: str, payload: bytes, events: list[Edit]) -> None:
        self._error = self._reported_error() or message

    def _has_ended(self) -> bool:
        return self._began and self._check.over

    def _read(self, payload: bytes, events: list[Edit]) -> None:
        event = None if payload.strip() == DONE else load_json(payload)
        if event is not None and not isinstance(event, dict):
            raise ValueError("expected an object")
        self._check.see(b"data: " + payload.replace(b"\n", b" "))
        if event is None:
            return
        kind = _label(event.get("type"))
        self._began = self._began or self._kind == "ag-ui" or _is_ai_sdks_own(event)
        if kind.startswith("TEXT_MESSAGE_") and (event.get("role") or kind.endswith("START")):
            self._is_assistants = event.get("role") in (None, "assistant")
        if kind in _TEXTS:
            role, text = _TEXTS[kind], _piece(event.get("delta"))
            if text and (self._is_assistants or role is Role.REASONING):
                self._texts[role].write(text)
                events.append(Edit(role, text))
        elif kind.startswith(_CALL_PREFIXES) and kind != "TOOL_CALL_RESULT":
            self._read_call(kind, event, events)
        elif kind == "abort":
            reason = _label(event.get("reason"))
            self._abort = f"the run was aborted{reason and ': '}{reason}"
        elif kind in ("start", "RUN_STARTED"):
            self._id = _label(event.get("runId") or event.get("messageId")) or self._id
        elif kind in ("finish", "RUN_FINISHED"):
            self._finish_reason = _label(event.get("finishReason")) or None
            usage = event.get("usage")
            self._usage = as_object(usage[0]) if type(usage) is list and len(usage) == 1 else {}
        elif not kind and has_error(event):
            self._fail(error_message(payload), payload, events)

    def _read_call(self, kind: str, event: dict[str, Any], events: list[Edit]) -> None:
        call_id = _label(event.get("toolCallId")) or next(reversed(self._calls), "")
        if call_id not in self._calls:
            name = _label(event.get("toolName") or event.get("toolCallName"))
            role = Role.HOSTED_CALL if event.get("providerExecuted") else Role.CALL
            self._calls[call_id] = _RunCall(call_id, name, role, len(self._calls))
            events.append(Edit(role, "", len(self._calls) - 1, name))
        call = self._calls[call_id]
        call.ends_with_run = kind == "TOOL_CALL_CHUNK"
        call.ended = kind in _CALL_ENDS
        if is_whole := kind == "tool-input-available":
            call.arguments = StringIO()
            text = json.dumps(event.get("input"), ensure_ascii=False, separators=(",", ":"))
        else:
            text = _piece(event.get("inputTextDelta", event.get("delta")))
        if text:
            call.arguments.write(text)
            events.append(Edit(call.role, text, call.position, replace=is_whole))

    def _as_call(self, call: _RunCall) -> llm.ToolCall:
        arguments = mend_text(call.arguments.getvalue())
        has_ended = call.ended or (call.ends_with_run and self._check.whole)
        done = has_ended and bool(call.name) and (not arguments or is_json(arguments))
        return llm.ToolCall(call.id, call.name, arguments, done)


def _label(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _piece(value: Any) -> str:
    return "" if value is None else as_text(value)
