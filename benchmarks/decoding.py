"""Bytes to events, beside launchdarkly-eventsource, httpx-sse and the OpenAI SDK."""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import httpx
import httpx_sse
from ld_eventsource import actions
from ld_eventsource.async_reader import _AsyncBufferedLineReader, _AsyncSSEReader
from ld_eventsource.reader import _BufferedLineReader, _SSEReader
from openai._streaming import SSEDecoder

from benchmarks.harness import (
    BUILD,
    Contender,
    Options,
    Row,
    Spoiled,
    best_times,
    compare,
    geometric_mean,
    in_parts,
)
from benchmarks.sse_inputs import OTHER_SHAPES, SHAPES, cut, frames, recordings
from midstream import sse
from midstream.sse.framing import Framer

LAUNCHDARKLY = "launchdarkly-eventsource"

# For usual streams, for their mean, and for shapes that few streams have.
GOAL, MEAN_GOAL, ODD_GOAL = {"compiled": (2, 3, 1.2), "interpreted": (None, 1.1, None)}[BUILD]


def names_and_data(events) -> list[tuple[str, str]]:
    events = (sse.decode_event(each) if isinstance(each, str | bytes) else each for each in events)
    # The peers also yield comments, or events without data after a ping.
    return [
        (event.event or "message", event.data)
        for event in events
        if not isinstance(event, actions.Comment) and event.data
    ]


def pushed(decoder_type, chunks, handle) -> None:
    decoder = decoder_type()
    for chunk in chunks:
        for event in decoder.push(chunk):
            handle(event)
    for event in decoder.finish():
        handle(event)


def iterated(read, chunks, handle) -> None:
    for event in read(chunks):
        handle(event)


def awaited(read, chunks, handle) -> None:
    async def source():
        for chunk in chunks:
            yield chunk

    async def consume():
        async for event in read(source()):
            handle(event)

    asyncio.run(consume())


def launchdarkly(chunks):
    return _SSEReader(_BufferedLineReader.lines_from(chunks)).events_and_comments()


def launchdarkly_async(source):
    return _AsyncSSEReader(_AsyncBufferedLineReader.lines_from(source)).events_and_comments()


def with_httpx_sse(chunks):
    headers = {"content-type": "text/event-stream"}
    response = httpx.Response(200, headers=headers, content=iter(chunks))
    return httpx_sse.EventSource(response).iter_sse()


DECODE = partial(iterated, partial(sse.decode, max_event_bytes=2**40))
PEERS = {
    LAUNCHDARKLY: partial(iterated, launchdarkly),
    "httpx-sse": partial(iterated, with_httpx_sse),
    "openai": partial(iterated, lambda chunks: SSEDecoder().iter_bytes(iter(chunks))),
}
ASYNC_PEERS = {
    LAUNCHDARKLY: partial(awaited, launchdarkly_async),
    "openai": partial(awaited, lambda source: SSEDecoder().aiter_bytes(source)),
}


def contender(name, read, chunks) -> Contender:
    """Timed, it lets each event go, as a program does: keeping them would time the collector."""

    def answer(_):
        events = []
        read(chunks, events.append)
        return names_and_data(events)

    return Contender(name, partial(read, chunks, deque(maxlen=0).append), answer)


def race(options, work, case, chunks, goal, read=DECODE, peers=PEERS) -> Row | Spoiled:
    ours = contender("midstream", read, chunks)
    others = [contender(name, peer, chunks) for name, peer in peers.items()]
    return compare(options, work, case, ours, others, goal=goal)


def cuttings(stream_frames: list[bytes]) -> dict[str, list[bytes]]:
    stream = b"".join(stream_frames)
    return {
        "one frame a chunk": stream_frames,
        "1400-byte chunks": cut(stream, 1400),
        "16 KiB chunks": cut(stream, 16384),
    }


def usual_streams(options: Options) -> Iterator[Row | Spoiled]:
    cases = {
        f"{shape}, {cutting}": chunks
        for shape, template in SHAPES.items()
        for cutting, chunks in cuttings(frames(template, options.size(5000))).items()
    }
    for work, read in (("decode", DECODE), ("Decoder.push", partial(pushed, sse.Decoder))):
        rows = []
        for case, chunks in cases.items():
            rows.append(race(options, work, case, chunks, GOAL, read))
            yield rows[-1]
        yield geometric_mean(rows, goal=MEAN_GOAL)


def other_streams(options: Options) -> Iterator[Row | Spoiled]:
    count = options.size(5000)
    plain = frames(SHAPES["event"], count)
    yield race(options, "decode", "7-byte chunks", cut(b"".join(plain[: count // 5]), 7), ODD_GOAL)
    for case, ping in (("ping frames", b": ping\n\n"), ("heartbeat lines", b": keep-alive\n")):
        yield race(options, "decode", case, [c for frame in plain for c in (ping, frame)], ODD_GOAL)
    large = b"data: " + b"iVBORw0K" * options.size(1_000_000) + b"\n\n"
    # The OpenAI SDK is left out: it takes quadratic time here.
    peers = {LAUNCHDARKLY: PEERS[LAUNCHDARKLY]}
    yield race(options, "decode", "one 8 MB event", cut(large, 16384), ODD_GOAL, peers=peers)

    for case, template in OTHER_SHAPES.items():
        yield race(options, "decode", case, frames(template, count), ODD_GOAL)

    read_frames = partial(pushed, sse.FrameDecoder)
    read_async = partial(awaited, sse.adecode)
    for case, chunks in cuttings(plain).items():
        yield race(options, "FrameDecoder", case, chunks, GOAL, read_frames)
        yield race(options, "Framer.push", case, chunks, GOAL, partial(pushed, Framer))
        yield race(options, "adecode", case, chunks, GOAL, read_async, ASYNC_PEERS)


def real_streams(options: Options) -> Iterator[Row | Spoiled]:
    for folder in ("chat", "responses", "anthropic", "gemini", "a2a"):
        # Each is cut by itself, so that no chunk mixes two servers' line endings.
        cases, events = defaultdict(list), 0
        for stream in recordings(folder):
            stream_frames = re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", stream)[:-1]
            events += len(stream_frames)
            for cutting, chunks in cuttings(stream_frames).items():
                cases[f"{folder} recordings, {cutting}"] += chunks
        # A few dozen events are over so soon that the clock and the start would be what is timed.
        repeats = max(1, options.size(5000) // max(1, events))
        for case, chunks in cases.items():
            yield race(options, "decode", case, chunks * repeats, GOAL)


def growth(options: Options) -> Iterator[Row | Spoiled]:
    """Twice the input should take twice as long; quadratic work takes four times.

    The sizes are fixed. Below 32 MB the allocator reuses pages, which a larger run cannot.
    """
    cases = {
        "60 MB event in 1 KiB chunks": (b"data: ", b"x" * 600, b"\n\n"),
        "event of 100,000 lines": (b"", b"data: a line\n", b"\n"),
        "100,000 heartbeats, then an event": (b"", b": keep-alive\n", b"data: x\n\n"),
    }
    for case, (start, part, end) in cases.items():
        streams = (cut(start + part * count + end, 1024) for count in (100_000, 200_000))
        runs = [contender("midstream", DECODE, chunks).run for chunks in streams]
        single, double = best_times(options, runs)
        unit = "times as long when doubled"
        yield Row("decode", case, double / single, unit, goal=3, lower_is_better=True)


def run(options: Options) -> Iterator[Row | Spoiled]:
    return in_parts(options, usual_streams, other_streams, real_streams, growth)
