"""A2A responses as Server-Sent Events, for any web framework."""

import msgspec

from midstream.sse._encoding import json_text, to_field, to_utf8
from midstream.sse._framing import normalise_newlines


def format_response_as_sse(response: object, event_id: int | str) -> str:
    """A JSON-RPC success or error as the event `data: <JSON>\\nid: <event_id>\\n\\n`.

    `response` is a mapping, a `SuccessResponse` or `ErrorResponse`, or a msgspec or pydantic model.
    Raises `InvalidPayload` if it cannot become JSON, and `InvalidField` for CR, LF or NUL in an id.
    """
    if hasattr(response, "model_dump"):
        # A2A leaves out what is not set, but JSON-RPC wants its own members even when null.
        members = response.model_dump(mode="json", by_alias=True, exclude_none=True)
        members.setdefault("id", None)
        if "error" not in members:
            members.setdefault("result", None)
        response = members
    return _frame(json_text(response), event_id)


def format_json_as_sse(json: str, event_id: int | str) -> str:
    """Like `format_response_as_sse`, for JSON that is already serialized.

    Pretty-printed JSON takes one `data:` line per line.
    """
    return frame(to_utf8(json), event_id).decode()


def frame(json: bytes, event_id: int | str) -> bytes:
    """`format_json_as_sse` from UTF-8 to UTF-8. Raises `InvalidPayload` for other bytes."""
    return _frame(json_text(msgspec.Raw(json)), event_id).encode()


def _frame(json: str, event_id: int | str) -> str:
    if "\n" in json or "\r" in json:
        json = normalise_newlines(json.encode()).decode().replace("\n", "\ndata: ")
    if type(event_id) is not int:
        event_id = to_field("id", event_id)
    return f"data: {json}\nid: {event_id}\n\n"
