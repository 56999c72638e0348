"""A2A responses as Server-Sent Events, for any web framework."""

import msgspec

from midstream.sse._encoding import encode_json, to_field, to_utf8
from midstream.sse._framing import CR, LF, normalise_newlines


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
    return frame(encode_json(response), event_id).decode()


def format_json_as_sse(json: str, event_id: int | str) -> str:
    """Like `format_response_as_sse`, for JSON that is already serialized.

    Pretty-printed JSON takes one `data:` line per line.
    """
    return frame(encode_json(msgspec.Raw(to_utf8(json))), event_id).decode()


def frame(json: bytes, event_id: int | str) -> bytes:
    """The formatters' frame, for JSON in UTF-8."""
    if LF in json or CR in json:
        json = normalise_newlines(json).replace(b"\n", b"\ndata: ")
    if type(event_id) is int:
        return b"data: %b\nid: %d\n\n" % (json, event_id)
    return b"data: %b\nid: %b\n\n" % (json, to_field("id", event_id).encode())
