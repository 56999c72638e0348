"""The kinds of stream, by the names that are stored with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Final, Protocol

from midstream.formats import _errors
from midstream.formats._audience import Audience
from midstream.formats.agents import parse_kind

_AI_SDK_HEADER: Final = "x-vercel-ai-ui-message-stream"

# AG-UI's clients begin their request with these, and the AI SDK's end theirs with the other.
_AG_UI_REQUEST: Final = re.compile(rb'\s*\{\s*"threadId":\s*"[^"]*",\s*"runId":\s*"')
_AI_SDK_REQUEST: Final = re.compile(rb'"trigger":\s*"(?:submit|regenerate)-message"')
_AI_SDK_OPENING: Final = re.compile(rb'"type":\s*"(?:start|start-step|\w+-start|data-[^"]+)"')


class Format(Protocol):
    """A kind of stream, and how one of that kind is ended in its clients' own words."""

    @property
    def kind(self) -> str:
        """The name that is kept with a stream, and that `format_of` takes."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The response headers that announce this kind."""

    def error_event(self, type: str, message: str, id: str | None, audience: Audience) -> bytes:
        """The complete bytes of a failure, or of a cancellation for `stream_cancelled`.

        The `id:` line comes last. An agent session's reader gets two frames.
        """


@dataclass(frozen=True, slots=True, eq=False)
class _FixedFormat:
    """A format that is the same for every request."""

    kind: str
    form: _errors.ErrorForm = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=lambda: MappingProxyType({}), repr=False)

    def error_event(self, type: str, message: str, id: str | None, audience: Audience) -> bytes:
        return _errors.write_error(self.form, type, message, id, audience)


PLAIN: Final[Format] = _FixedFormat("", _errors.plain)

_FORMATS: Final[dict[str, Format]] = {
    format.kind: format
    for format in (
        PLAIN,
        _FixedFormat("chat", _errors.plain),
        _FixedFormat("responses", _errors.responses),
        _FixedFormat("agent-session", _errors.agent_session),
        _FixedFormat("anthropic", _errors.anthropic),
        _FixedFormat("gemini", _errors.gemini),
        _FixedFormat("interactions", _errors.interactions),
        _FixedFormat("ai-sdk", _errors.ai_sdk, MappingProxyType({_AI_SDK_HEADER: "v1"})),
        _FixedFormat("ag-ui", _errors.ag_ui),
    )
}


def format_of(kind: str) -> Format:
    """The format with this `kind`. Raises `ValueError` if there is none."""
    if format := _FORMATS.get(kind) or parse_kind(kind):
        return format
    raise ValueError(f"a format must be one of {', '.join(filter(None, _FORMATS))}, not {kind!r}")


def announced_format(headers: Mapping[str, str]) -> Format | None:
    """The format that a response's headers name, if any."""
    return _FORMATS["ai-sdk"] if _AI_SDK_HEADER in map(str.lower, headers) else None


def expected_format(request_body: bytes, first_event: bytes | None) -> Format:
    """The format that a request's sender expects, unless the answer's first event belies it.

    It only chooses the form of an error, for a stream that has not shown its kind. Both ends of the
    request's body are enough.
    """
    if first_event is None and _AG_UI_REQUEST.match(request_body):
        return _FORMATS["ag-ui"]
    fits_ai_sdk = first_event is None or _AI_SDK_OPENING.search(first_event)
    return _FORMATS["ai-sdk"] if fits_ai_sdk and _AI_SDK_REQUEST.search(request_body) else PLAIN
