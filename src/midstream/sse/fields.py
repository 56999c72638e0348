"""Take the fields out of a frame, by the rules of the WHATWG standard.

A frame may be 64 MiB of tiny lines, each of which takes ten times its size as an object. So lines
are read one at a time, and data is gathered in one buffer: nothing here makes a list of them.
"""

import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Final

from midstream.sse._records import Fields as Fields
from midstream.sse.framing import LF

# No real delay or position is longer, and `int` takes quadratic time or refuses on huge input.
MAX_DIGITS: Final = 100
NUMBER_LIMIT: Final[int] = 10**MAX_DIGITS

_COLON: Final = ord(":")

# From this size on, it pays to take steps that save a copy, or a pass over many comments.
LONG_TEXT: Final = 64 * 1024
_find_next_field: Final = re.compile(b"\n[^:\n]").search

# Finds line ends several times faster than `bytes.split`, and does not copy the text.
_open_lines: Final = BytesIO


def parse_number(digits: str) -> int | None:
    """The value of a run of ASCII digits; `None` for anything else, or for an absurdly long one."""
    if not (digits.isascii() and digits.isdigit()):
        return None
    digits = digits.lstrip("0") or "0"
    return int(digits) if len(digits) <= MAX_DIGITS else None


def parse_frame(frame: bytes) -> Fields:
    """Parse any frame whose lines are joined by LF."""
    data = event = id = error = None
    more_data = bytearray()
    retry = None
    for line in read_lines(frame + b"\n"):
        name, value = split_field(line)
        if name == b"data":
            if data is None:
                data = value
            else:
                more_data += b"\n" + value
        elif name == b"event":
            event = value
        elif name == b"id" and 0 not in value:
            id = value
        elif name == b"retry" and (delay := parse_number(value.decode("latin-1"))) is not None:
            retry = delay
        elif name == b"error":
            error = value
    if data is not None and more_data:
        data = b"".join((data, more_data))
    return Fields(data, event, id, retry, error)


def frame_payload(frame: bytes) -> bytes | None:
    """The frame's data, or `None` if it has no `data` line."""
    if LF not in frame and frame.startswith(b"data: "):
        return frame[6:]
    return parse_frame(frame).data


def read_lines(text: bytes) -> Iterable[bytes]:
    """The lines of text that ends with LF, each with its LF. Comments in a row may come as one."""
    return _open_lines(text) if len(text) < LONG_TEXT else _lines_with_comments_merged(text)


def _lines_with_comments_merged(text: bytes) -> Iterator[bytes]:
    lines = _open_lines(text)
    for line in lines:
        if line[0] == _COLON:
            end = lines.tell()
            field = _find_next_field(text, end - 1)
            comments = text[end - len(line) : lines.seek(field.start() + 1 if field else len(text))]
            yield comments
            if b"\n\n" in comments:
                yield b"\n"
        else:
            yield line


def split_field(line: bytes) -> tuple[bytes, bytes]:
    """The name and value in a line that ends with LF. A comment has neither."""
    # The usual spellings come first, because they need no search and only one copy.
    if line.startswith(b"data: "):
        return b"data", line[6:-1]
    if line.startswith(b"event: "):
        return b"event", line[7:-1]
    if line[0] == _COLON:
        return b"", b""
    name, _, value = line[:-1].partition(b":")
    return name, value.removeprefix(b" ")
