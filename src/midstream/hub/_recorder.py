"""Write a source's own SSE bytes to a stream, and end a stream as its events call for."""

import asyncio
import logging
from collections import deque
from typing import Any

from midstream.errors import EventTooLarge
from midstream.formats import Intake
from midstream.hub._appender import Appender
from midstream.hub._endings import TOO_LARGE, ending_for
from midstream.sse.compiling import Wait
from midstream.sse.wire import label
from midstream.stores.contract import Ending, State
from midstream.stores.limits import CHUNK_BYTES

logger = logging.getLogger("midstream.hub")


def end_by_verdict(appender: Appender, ending: Ending) -> None:
    """End a stream as its events call for, and log a failure that no exception shows."""
    if appender.accepting and ending.state is State.FAILED:
        # Any other message holds the source's own words.
        words = ending.message if ending.type == "stream_failed" and not ending.logged else ""
        logger.error(
            "Stream %s failed. %s", label(appender.stream_id), words or "It reported an error."
        )
    appender.end(ending)


class Recorder:
    """Writes SSE bytes, cut anywhere, to a stream.

    `push` takes a chunk, and says when `drain` must be awaited: the store has fallen behind, or so
    much has come that other tasks need a turn. What is not written yet waits in queues, so a caller
    that is cancelled loses nothing. Before there is a stream, `peek` reads up to the first event.
    """

    appender: Appender

    def __init__(self, intake: Intake) -> None:
        self.intake = intake
        self._frames: list[bytes] = []  # the last first. No chunk is read while there are any.
        self._chunks: deque[memoryview] = deque()
        self._since_pause = 0
        self._is_full = False
        self._is_drained = False

    @property
    def next_frame(self) -> bytes | None:
        """The first that was read and is not written yet."""
        return self._frames[-1] if self._frames else None

    def attach(self, appender: Appender) -> None:
        self.appender = appender
        self._is_drained = not (self._frames or self._chunks)
        appender.judge, appender.add_waiting = self.intake.judge, self._write_all

    async def peek(self, chunk: Any) -> None:
        self._chunks.append(memoryview(chunk))
        while self._chunks and not self._frames and self.intake.fault is None:
            await self._read_or_pause()

    def push(self, chunk: Any) -> bool:
        self._since_pause += len(chunk)
        if self._is_drained and self._since_pause <= CHUNK_BYTES:
            self._is_drained = not self._write(self.intake.push(chunk))
        else:
            self._chunks.append(memoryview(chunk))
            self._is_drained = False
        return not self._is_drained

    async def drain(self) -> None:
        while self.appender.accepting:
            if self._is_full or self._write_waiting():
                await self.appender.flush()
                self._is_full = False
            elif self._chunks:
                await self._read_or_pause()
            else:
                self._is_drained = True
                break

    def complete(self) -> None:
        """The source has ended cleanly."""
        self._write_all()
        if self.appender.accepting:
            self._write(self.intake.finish())
            self._write_all()
            end_by_verdict(self.appender, ending_for(self.intake.fault))

    def _write_all(self) -> None:
        while self.appender.accepting:
            if not self._write_waiting():
                if not self._chunks:
                    break
                self._read_piece()

    async def _read_or_pause(self) -> None:
        self._read_piece()
        if self._since_pause > CHUNK_BYTES:
            self._since_pause = 0
            await Wait(asyncio.sleep(0))

    def _read_piece(self) -> None:
        chunk = self._chunks.popleft()
        if len(chunk) > CHUNK_BYTES:
            self._chunks.appendleft(chunk[CHUNK_BYTES:])
        self._frames = self.intake.push(bytes(chunk[:CHUNK_BYTES]))
        self._frames.reverse()
        self._since_pause += len(chunk)

    def _write(self, frames: list[bytes]) -> bool:
        frames.reverse()
        self._frames = frames
        return self._write_waiting()

    def _write_waiting(self) -> bool:
        """Hand the frames to the appender, or return true where it must be flushed first."""
        appender, frames = self.appender, self._frames
        try:
            while frames and appender.accepting:
                if appender.add(frames.pop()):
                    self._since_pause, self._is_full = 0, True
                    return True
        except EventTooLarge:
            end_by_verdict(appender, TOO_LARGE)
        if self.intake.fault is not None:
            end_by_verdict(appender, ending_for(self.intake.fault))
        return False
