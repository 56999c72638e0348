"""The two ways to produce a stream: call `Writer.send`, or hand over an async iterable."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from midstream.errors import StreamEnded
from midstream.hub._appender import Appender
from midstream.hub._endings import COMPLETED, SHUT_DOWN, SOURCE_FAILED
from midstream.sse import Event, encode
from midstream.sse.wire import label
from midstream.stores.contract import Ending, State

logger = logging.getLogger("midstream.hub")


class Writer:
    """Writes one stream, named `stream_id`. `Hub.writer` makes it."""

    def __init__(self, appender: Appender) -> None:
        self.stream_id = appender.feed.stream_id
        self._appender = appender
        self._told = False

    async def send(self, data: object, event: str | None = None) -> None:
        """Add an event: a payload as `sse.encode` takes it, or an `Event`.

        It is committed in the background; `send` waits only when the store has fallen behind.
        Raises `StreamEnded` once the stream was cancelled, deleted or failed.
        """
        if type(data) is Event:
            event, data = event or data.event, data.data
        if not self._appender.accepting:
            raise self._refusal()
        if self._appender.add(encode(data, event=event)):
            await self.flush()

    async def flush(self) -> None:
        """Wait until every event sent so far is committed, or raise `StreamEnded`."""
        sent = self._appender.next_seq
        await self._appender.flush()
        if self._appender.feed.head < sent:
            raise self._refusal()

    def _refusal(self) -> StreamEnded:
        self._told = True
        return self._appender.refusal()


@asynccontextmanager
async def writing(appender: Appender) -> AsyncIterator[Writer]:
    """A writer whose stream ends with the block."""
    writer = Writer(appender)
    ending = SOURCE_FAILED
    try:
        yield writer
        ending = COMPLETED
    finally:
        appender.end(ending)
        await appender.flush()
    # A cancellation is somebody's wish. Any other loss must not pass for a whole stream.
    outcome = appender.feed.outcome
    if not writer._told and not (isinstance(outcome, Ending) and outcome.state is not State.FAILED):
        raise appender.refusal()


async def consume(source: AsyncIterable[object], appender: Appender) -> None:
    """Write all of `source`, or stop and close it when the stream is ended from outside."""
    ending = SHUT_DOWN
    task = asyncio.current_task()
    assert task is not None
    consuming = True

    def stop() -> None:
        if asyncio.current_task() is task:
            # The source ended its own stream. If it yields next, this would hit its clean-up.
            task.get_loop().call_soon(stop)
        elif consuming:
            task.cancel()

    appender.on_stop = stop
    add = appender.add
    items = source
    try:
        if appender.accepting:
            items = aiter(source)
            async for item in items:
                if add(
                    encode(item.data, event=item.event) if type(item) is Event else encode(item)
                ):
                    await appender.flush()
            ending = COMPLETED
    except (Exception, asyncio.CancelledError) as error:
        if came_from_outside(error):
            raise
        ending = SOURCE_FAILED
        if appender.accepting:
            logger.exception("The source of stream %s failed", label(appender.feed.stream_id))
    finally:
        consuming = False
        appender.on_stop = None
        appender.end(ending)
        await _close(items, appender.feed.stream_id)
        if items is not source:
            await _close(source, appender.feed.stream_id)


def came_from_outside(error: BaseException) -> bool:
    """Whether the current task is being stopped, which is no failure of the code that it runs."""
    if isinstance(error, asyncio.CancelledError):  # or else it awaited something that was cancelled
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return not isinstance(error, Exception | SystemExit)


async def _close(source: AsyncIterable[object], stream_id: str) -> None:
    try:
        # The model SDKs' streams, which hold a connection, call it `close`.
        close = getattr(source, "aclose", None) or getattr(source, "close", None)
        if close is not None and inspect.isawaitable(closing := close()):
            await closing
    except Exception:
        logger.exception("Closing the source of stream %s failed", label(stream_id))
