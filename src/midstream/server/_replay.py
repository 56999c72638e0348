"""Answering every request with a recorded stream."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic

from midstream.asgi.delivery import until_disconnect
from midstream.asgi.messages import Receive, Scope, Send
from midstream.errors import EventTooLarge
from midstream.server.settings import CannotServe
from midstream.sse.fields import parse_frame
from midstream.sse.framing import Framer
from midstream.stores.limits import CHUNK_BYTES

# An answer of SmolLM2-135M-Instruct, as `transformers serve` sent it.
SAMPLE = Path(__file__).with_name("sample.sse")
SAMPLE_RATE = 25.0

# More than the line that an event's id adds to it.
_ID_BYTES = 64


def load_recording(path: Path, max_event_bytes: int) -> tuple[bytes, ...]:
    """The file's frames, one for each event. Raises `CannotServe`."""
    recording = []
    retry = b""
    try:
        for frame in _frames(path, max(1, max_event_bytes - _ID_BYTES)):
            fields = parse_frame(frame)
            if fields.data is not None or fields.error is not None:
                frame.decode()
                recording.append(retry + frame + b"\n\n")
                retry = b""
            elif fields.retry is not None:
                retry = b"retry: %d\n" % fields.retry
    except OSError as error:
        problem = error.strerror
    except UnicodeDecodeError:
        problem = f"event {len(recording) + 1} is not valid UTF-8"
    except EventTooLarge:
        problem = f"an event is too large for the limit of {max_event_bytes} bytes"
    else:
        if recording:
            return tuple(recording)
        problem = "it is not an event stream, since no line begins with 'data:'"
    raise CannotServe(f"cannot replay {str(path)!r}: {problem}")


def _frames(path: Path, max_event_bytes: int) -> Iterator[bytes]:
    framer = Framer(max_event_bytes)
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield from framer.push(chunk)
    yield from framer.finish()


class Replay:
    """An ASGI app that sends `rate` of the frames a second, or all at once."""

    def __init__(self, frames: Sequence[bytes], rate: float | None) -> None:
        self._frames = frames
        self._interval = 1 / rate if rate else 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that is cut off while it still sends a body would lose its stream.
        while (await receive()).get("more_body"):
            pass
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with until_disconnect(receive):
            if scope["method"] not in ("HEAD", "OPTIONS"):
                await self._play(send)
            await send({"type": "http.response.body"})

    async def _play(self, send: Send) -> None:
        began_at = monotonic()
        for index, frame in enumerate(self._frames):
            # By the clock, so that late wake-ups do not add up.
            if (delay := began_at + index * self._interval - monotonic()) > 0:
                await asyncio.sleep(delay)
            await send({"type": "http.response.body", "body": frame, "more_body": True})
