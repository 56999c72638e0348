"""Helpers for text that is already in memory, where no size limit applies."""

import sys

from midstream.errors import InvalidPayload, NoData
from midstream.sse._decoding import decode
from midstream.sse._records import Event
from midstream.sse.encoding import to_utf8
from midstream.sse.fields import frame_payload
from midstream.sse.framing import Framer, normalise_newlines


def split_frames(text: str) -> tuple[list[str], str]:
    """Split text into its complete frames, as `FrameDecoder` gives them, and the unfinished rest.

    Put the rest before the text that comes next.
    """
    framer = Framer(sys.maxsize)
    frames = [frame.decode() for frame in framer.push(to_utf8(text))]
    rest = framer.tail.decode()
    if rest and text.endswith("\r"):
        # It may be the first half of a CRLF, which as LF would make a blank line.
        rest = rest[:-1] + "\r"
    return frames, rest


def frame_data(frame: str) -> str:
    """The values of a frame's `data` lines, joined by LF; `""` if it has none."""
    return (
        frame_payload(normalise_newlines(to_utf8(frame.removeprefix("\ufeff")))) or b""
    ).decode()


def decode_event(block: str | bytes) -> Event:
    """Decode one event's block, with or without its closing blank line.

    Raises `NoData` if it has no `data` line, and `InvalidPayload` if it holds several events.
    """
    raw = to_utf8(block) if isinstance(block, str) else block
    events = list(decode([raw], max_event_bytes=sys.maxsize))
    if not events:
        raise NoData("the block has no data line")
    if len(events) > 1:
        raise InvalidPayload(f"the block holds {len(events)} events; read it with decode()")
    return events[0]
