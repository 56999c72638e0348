"""The standard's algorithm, a line at a time on a whole stream, sharing no code with midstream.

The tests and the fuzzer hold the decoder to it.
"""

import re
from dataclasses import dataclass, field

from midstream import EventTooLarge, InvalidUtf8, MidstreamError
from midstream.sse import Decoder, Event


@dataclass
class Outcome:
    events: list = field(default_factory=list)
    last_event_id: str = ""
    retry: int | None = None
    error: type | None = None


def frames_of(stream):
    """Every frame, including a last one without its blank line."""
    frames = [[]]
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf")):
        if line:
            frames[-1].append(line)
        else:
            frames.append([])
    return [b"\n".join(lines) for lines in frames if lines]


def expected(stream, errors="strict", max_event_bytes=2**30):
    outcome = Outcome()
    for frame in frames_of(stream):
        if len(frame) > max_event_bytes:
            outcome.error = EventTooLarge
            break
        try:
            text = frame.decode("utf-8", errors)
        except UnicodeDecodeError:
            outcome.error = InvalidUtf8
            break
        data, name, id = [], None, None
        for line in text.split("\n"):
            key, value = re.fullmatch("([^:]*)(?:: ?)?(.*)", line).groups()
            if key == "data":
                data.append(value)
            elif key == "event":
                name = value
            elif key == "id" and "\0" not in value:
                outcome.last_event_id = id = value
            elif key == "retry" and (number := re.fullmatch("0*([0-9]{1,100})", value)):
                outcome.retry = int(number[1])
        if data:
            outcome.events.append(Event("\n".join(data), name, id))
    return outcome


def feed(decoder, chunks):
    """What a decoder returns for a whole stream, and the error that stopped it, if any."""
    results = []
    try:
        for chunk in chunks:
            results += decoder.push(chunk)
        results += decoder.finish()
    except MidstreamError as error:
        return results + error.events, error
    return results, None


def actual(chunks, **options):
    decoder = Decoder(**options)
    events, error = feed(decoder, chunks)
    return Outcome(events, decoder.last_event_id, decoder.retry, error and type(error))


def cut_at(stream, offsets):
    offsets = sorted(offsets)
    return [stream[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


def cut_every(stream, size):
    return cut_at(stream, range(size, len(stream), size))
