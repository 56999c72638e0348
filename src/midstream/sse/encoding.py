"""Write events so that no value can add a field or a frame.

These are the public faces of `_writing`. They are never compiled, so that they keep their
docstrings and annotations.
"""

from midstream.errors import InvalidUtf8
from midstream.sse._writing import field_bytes, write_numbered
from midstream.sse._writing import json_text as json_text
from midstream.sse._writing import write_event as write_event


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
    return write_event(data, event, id, retry)


def encode_event(task_id: str, event_name: str | None, seq: int, payload: object) -> bytes:
    """`encode` with the id `<task_id>:<seq>`. A string payload is taken as already encoded."""
    return write_numbered(task_id, event_name, seq, payload)


def keep_alive(*, blank_line: bool = True) -> bytes:
    """A comment that keeps an idle connection open.

    Use `blank_line=False` on a stream that has ids: after an id, the OpenAI SDK takes a frame
    without data for an event, and crashes on it.
    """
    return b": keep-alive\n\n" if blank_line else b": keep-alive\n"


def encode_json(value: object) -> bytes:
    """`json_text` as UTF-8."""
    return json_text(value).encode()


def to_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as cause:
        raise InvalidUtf8(f"text has a lone surrogate at character {cause.start}") from None


def to_field(name: str, value: object) -> str:
    """`value` as plain text that is safe on one line. Raises `InvalidField`."""
    return field_bytes(name, value).decode()
