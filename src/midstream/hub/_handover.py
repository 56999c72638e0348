"""Events on their way from a thread to an event loop.

To wait for the loop at each event would cost many times what the event does. So the thread encodes
it, appends it to a queue and goes on. The first event after a silence wakes the loop, which then
comes back for more every millisecond until it finds none. After each `CHUNK_BYTES` the thread waits
until the loop has written them, which bounds the queue and passes the store's pace on.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from contextvars import copy_context
from typing import Any, TypeAlias

from midstream.hub._appender import frame_of
from midstream.hub._background import Around, Errand, before_each_call, for_the_loop
from midstream.hub._producing import Batch, chunk_of, warn_if_encoded
from midstream.stores.limits import CHUNK_BYTES

logger = logging.getLogger("midstream.hub")

Source: TypeAlias = Iterable[Any] | AsyncIterable[Any]

_LINGER = 0.001
_PIECE_OVERHEAD = 16  # so that empty pieces fill the queue too


class Handover:
    """Made on the loop, which reads `batches`. Any thread may `put`, `wait` and `finish`."""

    def __init__(self) -> None:
        self.is_closed = False
        self._loop = asyncio.get_running_loop()
        self._pieces: deque[bytes] = deque()
        self._waiters: deque[threading.Lock] = deque()
        self._woken = asyncio.Event()
        self._size = 0
        self._is_idle = False
        self._is_finished = False

    def put(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece) + _PIECE_OVERHEAD
        if self._size > CHUNK_BYTES:
            self.wait()
        elif self._is_idle:
            self._is_idle = False
            self._wake()

    def wait(self) -> None:
        """Return once the loop has dealt with all that was put, or takes no more."""
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        self._size = 0
        self._wake()
        if not self.is_closed:
            waiter.acquire()

    def hurry(self) -> None:
        """Have the loop take what was put, so that the thread's next call does not overtake it."""
        if self._pieces:
            self._wake()

    def finish(self) -> None:
        self._is_finished = True
        self._wake()

    def close(self) -> None:
        """Take no more, and let every thread go."""
        self.is_closed = True
        while self._waiters:
            self._waiters.popleft().release()

    async def batches(self) -> AsyncGenerator[Batch, None]:
        """All that is put before `finish`. A batch is dealt with when the next is asked for."""
        pieces, waiters = self._pieces, self._waiters
        while True:
            self._woken.clear()
            # In this order, so that the pieces include all that came before either.
            is_last, waiting = self._is_finished, len(waiters)
            if batch := Batch([pieces.popleft() for _ in range(len(pieces))]):
                yield batch
            for _ in range(waiting):
                waiters.popleft().release()
            if is_last:
                return
            self._is_idle = not batch
            if batch or pieces:
                self._loop.call_later(_LINGER, self._woken.set)
            await self._woken.wait()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._woken.set)


class ThreadSource:
    """A plain iterable as a source for `Hub.start`, on any loop.

    One thread of its own reads and closes it, with the context variables of whoever made this. A
    thread cannot be interrupted, so a source that must stop is closed when it next yields.
    """

    def __init__(self, source: Iterable[Any], encoded: bool, around: Around) -> None:
        if isinstance(source, str | bytes) or not isinstance(source, Iterable):
            raise TypeError(f"source must be an iterable of events, not {type(source).__name__}")
        self._source = source
        self._encode = chunk_of if encoded else frame_of
        self._around = around
        self._context = copy_context()
        self._thread: Errand[None] | None = None
        self._error: Exception | None = None

    async def __aiter__(self) -> AsyncGenerator[Batch, None]:
        handover = Handover()
        self._thread = self._spawn(lambda: self._feed(handover))
        try:
            async for batch in handover.batches():
                yield batch
        finally:
            handover.close()
        if self._error is not None:
            raise self._error

    async def aclose(self) -> None:
        """Wait until the source has cleaned up."""
        thread = self._thread or self._spawn(lambda: _close(self._source))
        await asyncio.shield(thread.result())

    def _spawn(self, function: Callable[[], None]) -> Errand[None]:
        return self._context.run(Errand, function).spawn()

    def _feed(self, handover: Handover) -> None:
        # The stream ends without waiting for the clean-up, which is left to the stack.
        with ExitStack() as stack:
            try:
                stack.enter_context(before_each_call(handover.hurry))
                stack.enter_context(self._around())
                stack.callback(_close, self._source)
                if (items := iter(self._source)) is not self._source:
                    stack.callback(_close, items)
                self._put_all(items, handover)
            except BaseException as error:
                self._error = for_the_loop(error)
            handover.finish()

    def _put_all(self, items: Iterable[object], handover: Handover) -> None:
        encode, is_checked = self._encode, self._encode is chunk_of
        for item in items:
            if not is_checked:
                is_checked = True
                warn_if_encoded(item)
            handover.put(encode(item))
            if handover.is_closed:
                break


def as_source(source: Source, encoded: bool, around: Around = nullcontext) -> AsyncIterable[Any]:
    return source if isinstance(source, AsyncIterable) else ThreadSource(source, encoded, around)


def _close(source: object) -> None:
    try:
        if (close := getattr(source, "close", None)) is not None:
            close()
    except Exception:
        logger.exception("Closing a stream's source failed")
