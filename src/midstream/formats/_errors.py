"""An error event, in the form that each family of clients understands.

A form is a function from an error's type and message to a frame. Wherever a client's schema allows
it, the data holds `{"error": {"type": ..., "message": ...}}`, so that one check serves every kind.

The reader may need another form than the stream's kind has, since a stream can fail before its kind
is known. `write_error` decides that.
"""

import json
from collections.abc import Callable
from typing import Final, TypeAlias

from midstream.errors import InvalidPayload
from midstream.formats._audience import Audience
from midstream.sse import wire
from midstream.sse.encoding import encode_json, to_field

ErrorForm: TypeAlias = Callable[[str, str], bytes]

_CANCELLED: Final = "stream_cancelled"
_ERROR_NAME: Final = b"event: error\n"

# By an error's type, the HTTP status and the name of the google.rpc code.
_GOOGLE_CODES: Final = {_CANCELLED: (499, "CANCELLED"), wire.READER_DROPPED: (503, "UNAVAILABLE")}


def write_error(
    form: ErrorForm, type: str, message: str, id: str | None, audience: Audience
) -> bytes:
    """The complete bytes of an error for one reader of a stream whose kind has `form`."""
    if audience.google or audience.data_only:
        form = form if form in (gemini, interactions) else _either_google_api
    elif audience.agent_session:
        form = _raising_in_a_session
    frame = form(type, message)
    if audience.data_only:
        return frame.removeprefix(_ERROR_NAME) + b"\n\n"
    return close_frame(frame, id)


def close_frame(frame: bytes, id: str | None) -> bytes:
    if id is None:
        return frame + b"\n\n"
    return b"%b\nid: %b\n\n" % (frame, to_field("id", id).encode())


def dump(value: object) -> bytes:
    """Compact JSON on one line, whatever text it holds."""
    try:
        return encode_json(value)
    except InvalidPayload:
        return json.dumps(value).encode()  # It keeps the lone surrogates that msgspec refuses.


def plain(type: str, message: str) -> bytes:
    return _named({"error": {"type": type, "message": message}})


def responses(type: str, message: str) -> bytes:
    # The SDKs raise on `error`. The API's own schema has the members beside it.
    error = {"type": type, "message": message}
    return _named({"error": error, "type": "error", "code": type, "message": message})


def anthropic(type: str, message: str) -> bytes:
    return _named({"type": "error", "error": {"type": type, "message": message}})


def gemini(type: str, message: str) -> bytes:
    return _named({"error": _google_error(type, message)})


def interactions(type: str, message: str) -> bytes:
    error = {"type": type, "message": message, "code": type}
    return _named({"error": error, "event_type": "error"})


def ai_sdk(type: str, message: str) -> bytes:
    # Older versions refuse a part with any other member.
    if type == _CANCELLED:
        return b'data: {"type":"abort"}'
    text = f"{message} ({type})" if type == wire.READER_DROPPED else message
    return b"data: " + dump({"type": "error", "errorText": text})


def ag_ui(type: str, message: str) -> bytes:
    return b"data: " + dump({"type": "RUN_ERROR", "message": message, "code": type})


def agent_session(type: str, message: str) -> bytes:
    error = {"type": type, "message": message, "code": type}
    return _named({"error": error, "type": "error", "event_id": type, "session_id": ""})


def _raising_in_a_session(type: str, message: str) -> bytes:
    """The session's own error event, and then a frame that is not JSON.

    The SDKs hand the first to the caller's loop like any other event, and a loop that looks only
    for text would take the stream for whole. The second is the only thing that they raise on.
    """
    error = dump({"type": type, "message": message})
    return b"%b\n\ndata: error %b" % (agent_session(type, message), error)


def _either_google_api(type: str, message: str) -> bytes:
    return _named({"error": _google_error(type, message), "event_type": "error"})


def _google_error(type: str, message: str) -> dict[str, object]:
    # The JavaScript SDK raises only on a code from 400 to 599.
    code, status = _GOOGLE_CODES.get(type, (500, "INTERNAL"))
    return {"type": type, "message": message, "code": code, "status": status}


def _named(data: object) -> bytes:
    return _ERROR_NAME + b"data: " + dump(data)
