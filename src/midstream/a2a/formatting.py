"""A2A responses as Server-Sent Events, for any web framework."""

from typing import Any

import msgspec

from midstream.errors import InvalidPayload
from midstream.sse.encoding import json_text, to_field, to_utf8
from midstream.sse.framing import normalise_newlines


def format_response_as_sse(response: object, event_id: int | str) -> str:
    """A JSON-RPC success or error as the event `data: <JSON>\\nid: <event_id>\\n\\n`.

    `response` is a mapping, a `SuccessResponse` or `ErrorResponse`, or a msgspec or pydantic model.
    Raises `InvalidPayload` if it cannot become JSON, and `InvalidField` for CR, LF or NUL in an id.
    """
    if hasattr(response, "model_dump"):
        response = _members(response)
    return _frame(json_text(response), event_id)


def format_json_as_sse(json: str | bytes, event_id: int | str) -> str:
    """Like `format_response_as_sse`, for JSON that is already serialized, as text or UTF-8.

    Pretty-printed JSON takes one `data:` line per line.
    """
    if not isinstance(json, (str, bytes)):
        raise InvalidPayload(f"serialized JSON is a string or bytes, not {type(json).__name__}")
    utf8 = to_utf8(json) if isinstance(json, str) else json
    return _frame(json_text(msgspec.Raw(utf8)), event_id)


def frame(json: bytes, event_id: int | str) -> bytes:
    """`format_json_as_sse` from UTF-8 to UTF-8. Raises `InvalidPayload` for other bytes."""
    return format_json_as_sse(json, event_id).encode()


def _members(model: Any) -> dict[str, object]:
    """A2A leaves out what is not set, but JSON-RPC wants its own members even when null."""
    try:
        members: dict[str, object] = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    except ValueError as cause:
        raise InvalidPayload(f"the response cannot become JSON: {cause}") from cause
    members.setdefault("id", None)
    if "error" not in members:
        members.setdefault("result", None)
    return members


def _frame(json: str, event_id: int | str) -> str:
    if "\n" in json or "\r" in json:
        json = normalise_newlines(json.encode()).decode().replace("\n", "\ndata: ")
    if type(event_id) is not int:
        event_id = to_field("id", event_id)
    return f"data: {json}\nid: {event_id}\n\n"
