"""Write events so that no value can add a field or a frame."""

from collections.abc import Mapping

import msgspec

from midstream.errors import InvalidField, InvalidPayload, InvalidUtf8
from midstream.sse._ids import event_id
from midstream.sse.fields import MAX_DIGITS, NUMBER_LIMIT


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
    if type(data) is not str:
        data = _to_text(data)
    if "\n" in data or "\r" in data:
        data = data.replace("\r\n", "\n").replace("\r", "\n").replace("\n", "\ndata: ")
    if event is not None and (
        type(event) is not str or "\n" in event or "\r" in event or "\0" in event
    ):
        event = to_field("event", event)
    if id is not None and (type(id) is not str or "\n" in id or "\r" in id or "\0" in id):
        id = to_field("id", str(id) if type(id) is int else id)

    data_name = "data: " if retry is None else _retry_line(retry) + "data: "
    try:
        if id is None:
            if event is None:
                return f"{data_name}{data}\n\n".encode()
            return f"event: {event}\n{data_name}{data}\n\n".encode()
        if event is None:
            return f"id: {id}\n{data_name}{data}\n\n".encode()
        return f"id: {id}\nevent: {event}\n{data_name}{data}\n\n".encode()
    except UnicodeEncodeError:
        to_field("event", event or "")
        to_field("id", id or "")
        raise InvalidUtf8("data has a lone surrogate, so it cannot become UTF-8") from None


def encode_event(task_id: str, event_name: str | None, seq: int, payload: object) -> bytes:
    """`encode` with the id `<task_id>:<seq>`. A string payload is taken as already encoded."""
    if type(payload) is not str:
        payload = _to_text(payload)
    # What needs no repair and breaks no rule is written at once, which takes half the time.
    if (
        type(task_id) is str
        and type(event_name) is str
        and type(seq) is int
        and task_id
        and 0 <= seq < NUMBER_LIMIT
        and not ("\n" in task_id or "\r" in task_id or "\0" in task_id)
        and not ("\n" in event_name or "\r" in event_name or "\0" in event_name)
        and not ("\n" in payload or "\r" in payload)
    ):
        try:
            return f"id: {task_id}:{seq}\nevent: {event_name}\ndata: {payload}\n\n".encode()
        except UnicodeEncodeError:
            pass
    return encode(payload, event=event_name, id=event_id(task_id, seq))


def keep_alive(*, blank_line: bool = True) -> bytes:
    """A comment that keeps an idle connection open.

    Use `blank_line=False` on a stream that has ids: after an id, the OpenAI SDK takes a frame
    without data for an event, and crashes on it.
    """
    return b": keep-alive\n\n" if blank_line else b": keep-alive\n"


def encode_json(value: object) -> bytes:
    """Compact JSON, without the characters at which `str.splitlines` would cut a string."""
    return json_text(value).encode()


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as cause:
        raise InvalidUtf8(f"text has a lone surrogate at character {cause.start}") from None


def _to_text(data: object) -> str:
    if type(data) is not bytes:
        if type(data) is dict or not isinstance(data, (str, bytes, bytearray, memoryview)):
            return json_text(data)
        if isinstance(data, str):
            return _plain(data)
        data = bytes(data)
    try:
        return data.decode()
    except UnicodeDecodeError as cause:
        raise InvalidUtf8(f"data is not valid UTF-8 at byte {cause.start}") from None


def to_field(name: str, value: object) -> str:
    """`value` as plain text that is safe on one line. Raises `InvalidField`."""
    if not isinstance(value, str):
        raise InvalidField(f"{name} must be a string, not {type(value).__name__}")
    text = _plain(value)
    if "\n" in text or "\r" in text or "\0" in text:
        raise InvalidField(f"{name} cannot hold CR, LF or NUL")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidField(f"{name} cannot hold a lone surrogate") from None
    return text


def _plain(text: str) -> str:
    """The characters of a subclass of `str`, which may format as something else: enums do."""
    return str.__str__(text)


def _retry_line(retry: object) -> str:
    if type(retry) is not int or not 0 <= retry < NUMBER_LIMIT:
        raise InvalidField(f"retry must be a non-negative integer of at most {MAX_DIGITS} digits")
    return f"retry: {retry}\n"


def json_text(value: object) -> str:
    try:
        json = _to_json(value).decode()
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as cause:
        raise InvalidPayload(f"data cannot become JSON: {cause}") from cause
    if json.isascii() or not ("\x85" in json or "\u2028" in json or "\u2029" in json):
        return json
    return json.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def _simplify(value: object) -> object:
    """Stand in for a value that msgspec does not know."""
    if dump_json := getattr(value, "model_dump_json", None):
        return msgspec.Raw(dump_json(by_alias=True))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return _plain(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


_to_json = msgspec.json.Encoder(enc_hook=_simplify).encode
