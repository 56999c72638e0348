"""The work behind `encode`: values of any type become the lines of an event, or are refused.

Arguments from users are annotated `object` and checked here. Compiled code checks any other
annotation itself, and would raise a `TypeError` in place of the documented error.
"""

import reprlib
from collections.abc import Mapping
from typing import Final, TypeGuard

import msgspec

from midstream.errors import InvalidEventId, InvalidField, InvalidPayload, InvalidUtf8
from midstream.sse.fields import MAX_DIGITS, NUMBER_LIMIT
from midstream.sse.framing import CR, LF, normalise_newlines

_A_NUMBER: Final = f"a non-negative integer of at most {MAX_DIGITS} digits"

# A program has few names for its events, so each is checked and encoded once.
_name_lines: Final[dict[str, bytes]] = {}
_KEPT_NAMES: Final = 256
_KEPT_NAME_BYTES: Final = 128


def write_event(
    data: object, event: object, id: object, retry: object, end: bytes = b"\n\n"
) -> bytes:
    lines, head = _data_lines(data), _name_line(event)
    if retry is not None:
        if not _is_number(retry):
            raise InvalidField(f"retry must be {_A_NUMBER}")
        head = b"%bretry: %d\n" % (head, retry)
    if id is None:
        return b"%bdata: %b%b" % (head, lines, end)
    id_bytes = field_bytes("id", str(id) if type(id) is int else id)
    return b"id: %b\n%bdata: %b%b" % (id_bytes, head, lines, end)


def write_numbered(task_id: object, event: object, seq: object, data: object) -> bytes:
    name, number = _task_name(task_id), _seq_number(seq)
    lines, head = _data_lines(data), _name_line(event)
    return b"id: %b:%d\n%bdata: %b\n\n" % (field_bytes("id", name), number, head, lines)


def write_id(task_id: object, seq: object) -> str:
    return f"{_task_name(task_id)}:{_seq_number(seq)}"


def field_bytes(name: str, value: object) -> bytes:
    """`value` as UTF-8 that is safe on one line. Raises `InvalidField`."""
    if not isinstance(value, str):
        raise InvalidField(f"{name} must be a string, not {type(value).__name__}")
    try:
        utf8 = _plain(value).encode()
    except UnicodeEncodeError:
        raise InvalidField(f"{name} cannot hold a lone surrogate") from None
    if LF in utf8 or CR in utf8 or 0 in utf8:
        raise InvalidField(f"{name} cannot hold CR, LF or NUL")
    return utf8


def json_text(value: object) -> str:
    """Compact JSON, without the characters at which `str.splitlines` would cut a string."""
    try:
        json = _to_json(value).decode()
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as cause:
        raise InvalidPayload(f"data cannot become JSON: {cause}") from cause
    if json.isascii() or not ("\x85" in json or "\u2028" in json or "\u2029" in json):
        return json
    return json.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def _task_name(task_id: object) -> str:
    if not isinstance(task_id, str) or not task_id:
        raise InvalidEventId(f"task_id must be a non-empty string, not {reprlib.repr(task_id)}")
    return _plain(task_id)


def _seq_number(seq: object) -> int:
    if not _is_number(seq):
        raise InvalidEventId(f"seq must be {_A_NUMBER}")
    return seq


def _name_line(event: object) -> bytes:
    if event is None:
        return b""
    if type(event) is str and (known := _name_lines.get(event)) is not None:
        return known
    line = b"event: %b\n" % field_bytes("event", event)
    if type(event) is str and len(line) < _KEPT_NAME_BYTES and len(_name_lines) < _KEPT_NAMES:
        _name_lines[event] = line
    return line


def _data_lines(data: object) -> bytes:
    """What follows the first `data: `."""
    lines = _data_bytes(data)
    if CR in lines:
        lines = normalise_newlines(lines)
    return lines.replace(b"\n", b"\ndata: ") if LF in lines else lines


def _data_bytes(data: object) -> bytes:
    if isinstance(data, str):
        try:
            return _plain(data).encode()
        except UnicodeEncodeError:
            raise InvalidUtf8("data has a lone surrogate, so it cannot become UTF-8") from None
    if isinstance(data, (bytes, bytearray, memoryview)):
        utf8 = data if type(data) is bytes else bytes(memoryview(data))
        try:
            utf8.decode()
        except UnicodeDecodeError as cause:
            raise InvalidUtf8(f"data is not valid UTF-8 at byte {cause.start}") from None
        return utf8
    return json_text(data).encode()


def _is_number(value: object) -> TypeGuard[int]:
    # Compiled code compares small integers many times faster than large ones.
    return type(value) is int and value >= 0 and (value < 1_000_000_000 or value < NUMBER_LIMIT)


def _plain(text: str) -> str:
    """The characters of a subclass of `str`, which may format as something else: enums do."""
    return text if type(text) is str else str.__str__(text)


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


_to_json: Final = msgspec.json.Encoder(enc_hook=_simplify).encode
