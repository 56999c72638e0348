"""Take the fields out of a frame, by the rules of the WHATWG standard."""

from msgspec import Struct

from midstream.sse.framing import LF

# No real delay or position is longer, and `int` takes quadratic time or refuses on huge input.
MAX_DIGITS = 100
NUMBER_LIMIT: int = 10**MAX_DIGITS


class Fields(Struct, gc=False):
    """What a frame sets, undecoded; `None` for what it does not."""

    data: bytes | None = None
    event: bytes | None = None
    id: bytes | None = None
    retry: int | None = None
    # Not in the standard: llama.cpp and GPUStack report failures in an `error:` line.
    error: bytes | None = None


def parse_number(digits: str) -> int | None:
    """The value of a run of ASCII digits; `None` for anything else, or for an absurdly long one."""
    if not (digits.isascii() and digits.isdigit()):
        return None
    digits = digits.lstrip("0") or "0"
    return int(digits) if len(digits) <= MAX_DIGITS else None


def parse_frame(frame: bytes) -> Fields:
    """Parse any frame whose lines are joined by LF."""
    data = []
    event = id = retry = error = None
    for line in frame.split(b"\n"):
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            data.append(value)
        elif name == b"event":
            event = value
        elif name == b"id":
            if 0 not in value:
                id = value
        elif name == b"retry":
            if (number := parse_number(value.decode("latin-1"))) is not None:
                retry = number
        elif name == b"error":
            error = value
    return Fields(b"\n".join(data) if data else None, event, id, retry, error)


def frame_payload(frame: bytes) -> bytes | None:
    """The frame's data, or `None` if it has no `data` line."""
    if LF not in frame:
        if (data := frame.removeprefix(b"data: ")) != frame:
            return data
    else:
        head, _, line = frame.rpartition(b"\n")
        if (data := line.removeprefix(b"data: ")) != line and head.rfind(b"data") < 0:
            return data
    return parse_frame(frame).data
