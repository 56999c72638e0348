"""Answering every request with a recorded stream.

The recording's own bytes are replayed, so that the middleware gives the stream the verdict that
it would give the original: a truncated or failed answer is served, and then fails.
"""

import asyncio
import re
from pathlib import Path
from time import monotonic

from midstream.a2a.detection import Detector
from midstream.a2a.versions import Spelling
from midstream.asgi.delivery import finish, until_disconnect
from midstream.asgi.exchange import FORMAT
from midstream.asgi.messages import Receive, Scope, Send
from midstream.formats import Format, Intake, a2a_format
from midstream.formats.agents import dump
from midstream.server.settings import CannotServe, Recording
from midstream.sse.payloads import explain_body

# An answer of SmolLM2-135M-Instruct, as `transformers serve` sent it.
SAMPLE = Path(__file__).with_name("sample.sse")
SAMPLE_RATE = 25.0

# More than the line that an event's id adds to it.
_ID_BYTES = 64
_AFTER_BLANK_LINE = re.compile(rb"(?<=\n\n|\r\r)|(?<=\n\r\n)")


def load_recording(path: Path, max_event_bytes: int) -> Recording:
    """Raises `CannotServe` for a file that holds no stream, or one that cannot be served whole."""
    try:
        return _cut_at_events(path.read_bytes(), max(1, max_event_bytes - _ID_BYTES))
    except (OSError, ValueError) as error:
        problem = error.strerror if isinstance(error, OSError) else error
        raise CannotServe(f"cannot replay {str(path)!r}: {problem}") from None


def _cut_at_events(body: bytes, max_event_bytes: int) -> Recording:
    parts = _AFTER_BLANK_LINE.split(body)
    format = _agents_format(parts)
    intake = Intake(format, max_event_bytes=max_event_bytes)
    pieces: list[tuple[int, bytes]] = []
    events = 0
    for piece in (*parts, None):
        frames = intake.finish() if piece is None else intake.push(piece)
        pieces.append((events, piece or b""))
        for frame in frames:
            events += 1
            try:
                frame.decode()
            except UnicodeDecodeError:
                raise ValueError(f"event {events} is not valid UTF-8") from None
        if piece is not None and intake.fault is not None and intake.fault.type == "stream_failed":
            raise ValueError(f"event {events + 1} cannot be served: {intake.fault.cause}")
    if not events:
        raise ValueError(f"it is not an event stream: {explain_body(body)}")
    return Recording(tuple(pieces), events, format)


def _agents_format(parts: list[bytes]) -> Format | None:
    """An agent's stream is otherwise known by its call, which a recording lacks."""
    detector = Detector()
    if not any(map(detector.push, parts)):
        detector.finish()
    if not detector.is_agent:
        return None
    match detector.first:
        case {"result": {"kind": _}}:
            spelling = Spelling.V03_JSONRPC
        case _:
            spelling = Spelling.V1
    is_jsonrpc = "jsonrpc" in detector.first
    return a2a_format(spelling, dump(detector.first.get("id")).decode() if is_jsonrpc else None)


class Replay:
    """An ASGI app that sends `rate` of the events a second, or all at once."""

    def __init__(self, recording: Recording, rate: float | None) -> None:
        self._recording = recording
        self._interval = 1 / rate if rate else 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that is cut off while it still sends a body would lose its stream.
        while (await receive()).get("more_body"):
            pass
        scope[FORMAT] = self._recording.format
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with until_disconnect(receive) as interrupt:
            if scope["method"] not in ("HEAD", "OPTIONS"):
                await self._play(send)
        if not interrupt.fired:
            await finish(send)

    async def _play(self, send: Send) -> None:
        began_at, last = monotonic(), self._recording.events - 1
        for events_before, piece in self._recording.pieces:
            # By the clock, so that late wake-ups do not add up.
            if (delay := began_at + min(events_before, last) * self._interval - monotonic()) > 0:
                await asyncio.sleep(delay)
            await send({"type": "http.response.body", "body": piece, "more_body": True})
