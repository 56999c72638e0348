"""Write events so that no value can add a field or a frame."""

from collections.abc import Mapping

import msgspec

from midstream.errors import InvalidField, InvalidPayload, InvalidUtf8
from midstream.sse._fields import MAX_DIGITS, NUMBER_LIMIT
from midstream.sse._framing import CR, LF, normalise_newlines
from midstream.sse._ids import event_id


def encode(
    data: object,
    *,
    event: str | None = None,
    id: str | int | None = None,
    retry: int | None = None,
) -> bytes:
    """One event as bytes, with its fields in the order `id`, `event`, `retry`, `data`.

    A `str`, or UTF-8 `bytes`, is sent as it is, one `data:` line per line. Anything else becomes
    compact JSON: dicts, lists, dataclasses, and msgspec and pydantic models. `retry` is in
    milliseconds. Raises `InvalidField` for CR, LF or NUL in `event` or `id`, `InvalidUtf8` for text
    that is not UTF-8, and `InvalidPayload` for a value that cannot become JSON.
    """
    head = b""
    if id is not None:
        head = _field("id", str(id) if type(id) is int else id)
    if event is not None:
        head += _field("event", event)
    if retry is not None:
        if type(retry) is not int or not 0 <= retry < NUMBER_LIMIT:
            raise InvalidField(
                f"retry must be a non-negative integer of at most {MAX_DIGITS} digits"
            )
        head += b"retry: %d\n" % retry
    if isinstance(data, str):
        payload = to_utf8(data)
    elif isinstance(data, bytes | bytearray | memoryview):
        payload = bytes(data)
        try:
            payload.decode()
        except UnicodeDecodeError as cause:
            raise InvalidUtf8(
                f"data is not valid UTF-8: {cause.reason} at byte {cause.start}"
            ) from None
    else:
        payload = encode_json(data)
    if LF in payload or CR in payload:
        payload = normalise_newlines(payload).replace(b"\n", b"\ndata: ")
    return b"".join((head, b"data: ", payload, b"\n\n"))


def encode_event(task_id: str, event_name: str | None, seq: int, payload: object) -> bytes:
    """`encode` with the id `<task_id>:<seq>`. A string payload is taken as already encoded."""
    return encode(payload, event=event_name, id=event_id(task_id, seq))


def keep_alive(*, blank_line: bool = True) -> bytes:
    """A comment that keeps an idle connection open.

    Use `blank_line=False` on a stream that has ids: after an id, the OpenAI SDK takes a frame
    without data for an event, and crashes on it.
    """
    return b": keep-alive\n\n" if blank_line else b": keep-alive\n"


def encode_json(value: object) -> bytes:
    """Compact JSON, without the characters at which `str.splitlines` would cut a string."""
    try:
        json = _to_json(value)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as cause:
        raise InvalidPayload(f"data cannot become JSON: {cause}") from cause
    if json.isascii():
        return json
    return (
        json.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as cause:
        raise InvalidUtf8(f"text has a lone surrogate at character {cause.start}") from None


def _field(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise InvalidField(f"{name} must be a string, not {type(value).__name__}")
    if "\n" in value or "\r" in value or "\0" in value:
        raise InvalidField(f"{name} cannot hold CR, LF or NUL")
    try:
        return b"%b: %b\n" % (name.encode(), value.encode())
    except UnicodeEncodeError:
        raise InvalidField(f"{name} cannot hold a lone surrogate") from None


def _simplify(value: object) -> object:
    """Stand in for a value that msgspec does not know."""
    if dump_json := getattr(value, "model_dump_json", None):
        return msgspec.Raw(dump_json(by_alias=True))
    if isinstance(value, Mapping):
        return dict(value)
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_to_json = msgspec.json.Encoder(enc_hook=_simplify).encode
