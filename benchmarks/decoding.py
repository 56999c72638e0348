"""Bytes to events, beside launchdarkly-eventsource, httpx-sse and the OpenAI SDK."""

import asyncio
import re
from collections.abc import Iterator
from functools import partial

import httpx
import httpx_sse
from ld_eventsource import actions
from ld_eventsource.async_reader import _AsyncBufferedLineReader, _AsyncSSEReader
from ld_eventsource.reader import _BufferedLineReader, _SSEReader
from openai._streaming import SSEDecoder

from benchmarks.harness import Contender, Options, Row, best_times, compare, geometric_mean
from benchmarks.sse_inputs import SHAPES, cut, frames, recordings
from midstream import sse

LAUNCHDARKLY = "launchdarkly-eventsource"


def names_and_data(events) -> list[tuple[str, str]]:
    # The peers also yield comments, or events without data after a ping.
    return [
        (event.event or "message", event.data)
        for event in events
        if not isinstance(event, actions.Comment) and event.data
    ]


def pushed(chunks, decoder_type=sse.Decoder) -> list:
    decoder = decoder_type()
    results = []
    for chunk in chunks:
        results += decoder.push(chunk)
    return results + decoder.finish()


def decoded(chunks) -> list:
    return list(sse.decode(chunks))


def launchdarkly(chunks) -> list:
    return list(_SSEReader(_BufferedLineReader.lines_from(chunks)).events_and_comments())


def with_httpx_sse(chunks) -> list:
    headers = {"content-type": "text/event-stream"}
    response = httpx.Response(200, headers=headers, content=iter(chunks))
    return list(httpx_sse.EventSource(response).iter_sse())


def with_openai(chunks) -> list:
    return list(SSEDecoder().iter_bytes(iter(chunks)))


PEERS = {LAUNCHDARKLY: launchdarkly, "httpx-sse": with_httpx_sse, "openai": with_openai}


def in_loop(read, chunks) -> list:
    async def source():
        for chunk in chunks:
            yield chunk

    async def collect():
        # Not returned: asyncio.run would spend longer on the result's repr than on the work.
        events.extend([event async for event in read(source())])

    events = []
    asyncio.run(collect())
    return events


def launchdarkly_async(source):
    return _AsyncSSEReader(_AsyncBufferedLineReader.lines_from(source)).events_and_comments()


ASYNC_PEERS = {
    LAUNCHDARKLY: partial(in_loop, launchdarkly_async),
    "openai": partial(in_loop, lambda source: SSEDecoder().aiter_bytes(source)),
}


def race(options, work, case, chunks, goal, read=decoded, peers=PEERS, answer=names_and_data):
    return compare(
        options,
        work,
        case,
        Contender("midstream", partial(read, chunks), answer),
        [Contender(name, partial(peer, chunks), names_and_data) for name, peer in peers.items()],
        amount=len(decoded(chunks)),
        goal=goal,
    )


def cuttings(stream_frames: list[bytes]) -> dict[str, list[bytes]]:
    stream = b"".join(stream_frames)
    return {
        "one frame a chunk": stream_frames,
        "1400-byte chunks": cut(stream, 1400),
        "16 KiB chunks": cut(stream, 16384),
    }


def usual_streams(options: Options) -> Iterator[Row]:
    cases = {
        f"{shape}, {cutting}": chunks
        for shape, template in SHAPES.items()
        for cutting, chunks in cuttings(frames(template, options.size(5000))).items()
    }
    for work, read in (("decode", decoded), ("Decoder.push", pushed)):
        rows = []
        for case, chunks in cases.items():
            rows.append(race(options, work, case, chunks, 1.2, read))
            yield rows[-1]
        yield geometric_mean(rows, goal=2)


def other_streams(options: Options) -> Iterator[Row]:
    count = options.size(5000)
    plain = frames(SHAPES["event"], count)
    yield race(options, "decode", "7-byte chunks", cut(b"".join(plain[: count // 5]), 7), 1)
    for case, ping in (("ping frames", b": ping\n\n"), ("heartbeat lines", b": keep-alive\n")):
        yield race(options, "decode", case, [c for frame in plain for c in (ping, frame)], 1)
    large = b"data: " + b"iVBORw0K" * options.size(1_000_000) + b"\n\n"
    # The OpenAI SDK is left out: it takes quadratic time here.
    peers = {LAUNCHDARKLY: launchdarkly}
    yield race(options, "decode", "one 8 MB event", cut(large, 16384), 1, peers=peers)

    def parsed(texts):
        return names_and_data(map(sse.decode_event, texts))

    read_frames = partial(pushed, decoder_type=sse.FrameDecoder)
    read_async = partial(in_loop, sse.adecode)
    for case, chunks in cuttings(plain).items():
        yield race(options, "FrameDecoder", case, chunks, 1, read_frames, answer=parsed)
        yield race(options, "adecode", case, chunks, 1, read_async, ASYNC_PEERS)


def real_streams(options: Options) -> Iterator[Row]:
    for folder in ("chat", "responses", "anthropic", "gemini", "a2a"):
        if stream := b"".join(recordings(folder)):
            stream_frames = re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", stream)[:-1]
            for cutting, chunks in cuttings(stream_frames).items():
                yield race(options, "decode", f"{folder} recordings, {cutting}", chunks, 1)


def growth(options: Options) -> Iterator[Row]:
    """Ten times the input should take about ten times as long; quadratic work takes a hundred."""
    cases = {
        "60 MB event in 1 KiB chunks": (6_000_000, lambda n: b"data: " + b"x" * n + b"\n\n"),
        "event of 100,000 lines": (10_000, lambda n: b"data: a line\n" * n + b"\n"),
        "100,000 heartbeats, then an event": (10_000, lambda n: b": hi\n" * n + b"data: x\n\n"),
    }
    for case, (tenth, build) in cases.items():
        streams = (build(options.size(size)) for size in (tenth, 10 * tenth))
        runs = [partial(decoded_without_limit, cut(stream, 1024)) for stream in streams]
        small, large = best_times(options, runs)
        unit = "times the time of a tenth"
        yield Row("decode", case, large / small, unit, goal=25, lower_is_better=True)


def decoded_without_limit(chunks) -> list:
    return list(sse.decode(chunks, max_event_bytes=2**40))


def run(options: Options) -> Iterator[Row]:
    for rows in (usual_streams, other_streams, real_streams, growth):
        yield from rows(options)
