"""Read a delta by comparing it with the one before, and not by parsing it.

Most frames of an answer differ from the last in their text alone, and perhaps in a counter or some
padding. So once a dialect has read a plain delta, its frame can be cut into a *stencil*: the bytes
that stay, with gaps between them. A frame that has the same bytes, and in each gap only what JSON
allows there, means the same to the dialect. Its text goes straight to where the first one's went.
Any other frame is parsed as usual, and ends the stencil's use.
"""

import re
from typing import Final

import msgspec

from midstream.llm.events import Events
from midstream.sse.compiling import mypyc_attr

# A longer frame is parsed faster than its text is stepped through.
_LONGEST_FRAME: Final = 1024
_BACKSLASH: Final = 0x5C
_ZERO: Final = ord("0")

# Within a string a quote has a backslash before it, so these only match the names of members.
_find_gaps: Final = re.compile(
    rb"""[{,]\s*"(?:
           (?:content|text|delta|thinking|reasoning|reasoning_content|arguments|partial_json)
             "\s*:\s*" (?P<text>(?:[^"\\]++|\\.)++)
         | obfuscation"\s*:\s*" (?P<padding>[\w-]*+)
         | sequence_number"\s*:\s* (?P<count>\d++) )
       | \} (?P<spaces>\ ++) (?=\}$)
       | \n id:(?:.*\D)? (?P<id>\d++)$""",
    re.VERBOSE | re.MULTILINE,
).finditer


def _table(pattern: bytes) -> bytes:
    """For each byte, whether it matches."""
    return bytes([re.match(pattern, bytes([byte])) is not None for byte in range(256)])


_FILLINGS: Final = {
    "text": _table(rb'[^"\0-\x1f]'),
    "padding": _table(rb"[\w-]"),
    "count": _table(rb"\d"),
    "spaces": _table(rb" "),
    "id": _table(rb"\d"),
}

_decode_string: Final = msgspec.json.Decoder(str).decode


@mypyc_attr(serializable=True)
class Sink:
    """Where a dialect puts the text of a delta, whatever that text is."""

    def add(self, delta: str, events: Events) -> None:
        raise NotImplementedError


@mypyc_attr(serializable=True)
class Gap:
    """The bytes that lead up to a gap, and a table of those that may fill it."""

    def __init__(self, lead: bytes, kind: str) -> None:
        self.lead = lead
        self.filling = _FILLINGS[kind]
        self.is_text = kind == "text"
        self.is_count = kind == "count"


@mypyc_attr(serializable=True)
class Stencil:
    """`uses` counts the frames that it has read."""

    def __init__(self, gaps: list[Gap], rest: bytes, sink: Sink) -> None:
        self.uses = 0
        self._gaps = gaps
        self._rest = rest
        self._closed_rest = rest + b"\n\n"
        self._sink = sink

    def read(self, frame: bytes, end: int, events: Events) -> bool:
        """Read `frame[:end]` if it fits, and say whether it did. Only a blank line may follow."""
        rest = self._rest if end == len(frame) else self._closed_rest
        if end > _LONGEST_FRAME or not frame.endswith(rest):
            return False
        text, at = b"", 0
        for gap in self._gaps:
            start = at + len(gap.lead)
            if not (frame[at:start] == gap.lead if at else frame.startswith(gap.lead)):
                return False
            at, filling = start, gap.filling
            while at < end and filling[byte := frame[at]]:
                at += 2 if byte == _BACKSLASH else 1
            if gap.is_text:
                text = frame[start:at]
            elif gap.is_count and (at == start or frame[start] == _ZERO):
                return False
        if not text or at + len(rest) != len(frame):
            return False
        try:
            delta: str = _decode_string(b'"%b"' % text) if _BACKSLASH in text else text.decode()
        except (UnicodeDecodeError, msgspec.DecodeError):
            return False
        self.uses += 1
        self._sink.add(delta, events)
        return True


def cut_stencil(frame: bytes, sink: Sink) -> Stencil | None:
    """The stencil of a plain delta whose text went to `sink`, if it is sure where that text is."""
    if len(frame) > _LONGEST_FRAME:
        return None
    gaps, at = [], 0
    for match in _find_gaps(b"\n" + frame):
        kind = match.lastgroup or ""
        gaps.append(Gap(frame[at : match.start(kind) - 1], kind))
        at = match.end(kind) - 1
    rest = frame[at:]
    # With an escape, the name of the text's member could be hidden, and another taken for it.
    has_escape = _BACKSLASH in rest or any(_BACKSLASH in gap.lead for gap in gaps)
    if has_escape or sum(gap.is_text for gap in gaps) != 1:
        return None
    return Stencil(gaps, rest, sink)
