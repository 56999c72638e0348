"""The ways to produce a stream: call `Writer.send`, hand over a source, or record SSE bytes."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from time import time
from typing import Any, TypeAlias

from midstream.errors import MidstreamError, StreamEnded
from midstream.formats import Format, Intake, Judge, format_of
from midstream.hub._appender import Appender, frame_of
from midstream.hub._endings import SHUT_DOWN, ending_for, source_failed
from midstream.hub._keys import key_name
from midstream.hub._readers import Readership
from midstream.hub._recorder import Recorder, end_by_verdict
from midstream.hub._session import Session, keep, resolved
from midstream.hub._stream import Status
from midstream.sse.wire import label
from midstream.stores.contract import Ending, State

logger = logging.getLogger("midstream.hub")

# The stream whose `on_end` the current code runs in.
concluding: ContextVar[str | None] = ContextVar("concluding", default=None)

OnEnd: TypeAlias = Callable[[Status], Awaitable[object] | object]


class Batch(list[bytes]):
    """What `frame_of` or `chunk_of` made of several items, which a source may yield as one."""


def chunk_of(data: object, event: str | None = None) -> bytes:
    if event is not None:
        raise TypeError("encoded SSE names its own events")
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise TypeError(f"encoded SSE is text or bytes, not {type(data).__name__}")
    return data.encode() if isinstance(data, str) else bytes(data)


class Writer:
    """Writes one stream, named `stream_id`. `Hub.writer` makes it."""

    def __init__(
        self, session: Session, appender: Appender, kind: str | None, encoded: bool
    ) -> None:
        self.stream_id = appender.stream_id
        self._appender = appender
        self._told = False
        self._has_dropped = False
        self._encode = chunk_of if encoded else frame_of
        # Takes what `_encode` made, and says whether to `_catch_up` before more.
        self._add: Callable[[bytes], bool] = appender.admit
        self._recorder: Recorder | None = None
        format, check_endings = known_format(appender, kind), session.check_endings
        if encoded:
            limit = session.limits.max_event_bytes
            intake = Intake(format, max_event_bytes=limit, check_endings=check_endings)
            self._recorder = Recorder(intake)
            self._recorder.attach(appender)
            self._add = self._recorder.push
        else:
            self._judge = appender.judge = Judge(format, check_endings=check_endings)

    async def send(self, data: object, event: str | None = None) -> None:
        """Add an event: a payload as `sse.encode` takes it, or an `Event`.

        To an `encoded` writer, `data` is SSE as text or bytes, cut anywhere.

        It is committed in the background; `send` waits only when the store has fallen behind.
        Raises `StreamEnded` once the stream was cancelled, deleted or failed.
        """
        if not self._appender.accepting:
            raise self._refusal()
        if self._add(self._encode(data, event)):
            await self.flush()

    async def flush(self) -> None:
        """Wait until every event sent so far is committed, or raise `StreamEnded`."""
        if self._recorder is not None:
            await self._recorder.drain()
        sent = self._appender.next_seq
        await self._appender.flush()
        if self._has_dropped or self._appender.head.next < sent:
            raise self._refusal()

    async def _add_all(self, batch: Batch) -> None:
        """Take as much as the stream still accepts."""
        appender = self._appender
        for piece in batch:
            if not appender.accepting:
                self._has_dropped = True
                break
            if self._add(piece):
                await self._catch_up()

    def _catch_up(self) -> Awaitable[None]:
        return self._appender.flush() if self._recorder is None else self._recorder.drain()

    def _complete(self) -> None:
        if self._recorder is not None:
            self._recorder.complete()
        else:
            end_by_verdict(self._appender, ending_for(self._judge.fault()))

    def _refusal(self) -> StreamEnded:
        self._told = True
        return self._appender.refusal()


@asynccontextmanager
async def writing(session: Session, writer: Writer, on_end: OnEnd | None) -> AsyncIterator[None]:
    """End the writer's stream with the block, and then wait for `on_end`."""
    appender = writer._appender
    left: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    conclusion = on_end and _conclude_later(session, appender, left, on_end)
    try:
        await mark_unsettled(session, appender, on_end)
        yield
        writer._complete()
    except BaseException as error:
        appender.break_off(source_failed(error))
        raise
    finally:
        left.set_result(None)
        await appender.flush()
        if conclusion:
            await asyncio.shield(conclusion)
    # A cancellation is somebody's wish. Any other loss must not pass for a whole stream.
    outcome = appender.head.outcome
    if not writer._told and not (isinstance(outcome, Ending) and outcome.state is not State.FAILED):
        raise appender.refusal()


@dataclass(frozen=True)
class Production:
    """A source, and how it is to be written. See `Hub.start`."""

    source: AsyncIterable[Any]
    encoded: bool
    kind: str | None
    on_end: OnEnd | None
    abandon_after: float | None

    @property
    def meta(self) -> dict[str, object]:
        """Raises if the arguments are wrong, so that no stream is made for them."""
        if not isinstance(self.source, AsyncIterable):
            raise TypeError(f"source must be an async iterable, not {type(self.source).__name__}")
        return direct_meta(self.kind)

    async def prepare(self, session: Session, appender: Appender) -> None:
        await mark_unsettled(session, appender, self.on_end)

    def start(self, session: Session, appender: Appender) -> None:
        consuming = asyncio.create_task(self._consume(session, appender), name="midstream source")
        keep(session.sources, consuming)
        unread_for = appender.meta.get("abandon_after", self.abandon_after)
        session.abandon_when_unread(appender, unread_for)
        if self.on_end is not None:
            _conclude_later(session, appender, consuming, self.on_end)

    async def _consume(self, session: Session, appender: Appender) -> None:
        """Write all of the source, or stop and close it when the stream is ended from outside."""
        task = asyncio.current_task()

        def cancel() -> None:
            if task is not None:
                task.cancel()

        def stop() -> None:
            if asyncio.current_task() is task:
                # The source ended its own stream. If it yields next, this would hit its clean-up.
                asyncio.get_running_loop().call_soon(cancel)
            else:
                cancel()

        appender.on_stop = stop
        items = self.source
        try:
            if appender.accepting:
                items = aiter(self.source)
                await _write_all(items, Writer(session, appender, self.kind, self.encoded))
        except (Exception, asyncio.CancelledError) as error:
            if came_from_outside(error):
                raise
            if appender.accepting:
                logger.exception("The source of stream %s failed", label(appender.stream_id))
            appender.break_off(source_failed(error))
        finally:
            task = appender.on_stop = None
            appender.break_off(SHUT_DOWN)
            await close_source(items)
            if items is not self.source:
                await close_source(self.source)


def direct_meta(kind: str | None) -> dict[str, object]:
    return {"direct": True, "kind": format_of(kind or "").kind}


def known_format(appender: Appender, kind: str | None) -> Format | None:
    """The format that the writer names, or that whoever reserved the stream did."""
    kind = kind or appender.meta.get("kind")
    return format_of(kind) if kind else None


def unsettled_key(stream_id: str) -> str:
    """Bound for a lease at a time, from a stream's start until its `on_end` has returned."""
    return key_name("unsettled", stream_id)


async def mark_unsettled(session: Session, appender: Appender, on_end: OnEnd | None) -> None:
    """Keep a topic's stream current until its `on_end` has returned."""
    if on_end is not None and appender.topic:
        lease = session.limits.lease
        await session.keys.bind(unsettled_key(appender.stream_id), None, "on_end", lease)


async def _write_all(items: AsyncIterable[object], writer: Writer) -> None:
    appender, encode_item, add = writer._appender, writer._encode, writer._add
    is_checked = encode_item is chunk_of
    async for item in items:
        if type(item) is Batch:
            await writer._add_all(item)
        else:
            if not is_checked:
                is_checked = True
                warn_if_encoded(item)
            if add(encode_item(item)):
                await writer._catch_up()
        if not appender.accepting:
            return
    writer._complete()


def warn_if_encoded(item: object) -> None:
    if isinstance(item, bytes):
        item = item[:6].decode("latin-1") + item[-2:].decode("latin-1")
    if isinstance(item, str) and item.startswith(("data:", "event:")) and item.endswith("\n\n"):
        logger.warning("A source yields SSE, which is sent as data. Pass encoded=True.")


class _Unstoppable(asyncio.Task[None]):
    """Is waited for, not cancelled, by a loop that shuts down. Its own timeouts still work."""

    def cancel(self, msg: object = None) -> bool:
        return self.get_loop().is_running() and super().cancel(msg)


def _conclude_later(
    session: Session, appender: Appender, consuming: asyncio.Future[None], on_end: OnEnd
) -> asyncio.Future[None]:
    return keep(session.duties, _Unstoppable(_conclude(session, appender, consuming, on_end)))


async def _conclude(
    session: Session, appender: Appender, consuming: asyncio.Future[None], on_end: OnEnd
) -> None:
    """Call `on_end` once the ending is committed and the source has cleaned up."""
    stream_id, keys, lease = appender.stream_id, session.keys, session.limits.lease
    unsettled = unsettled_key(stream_id)
    concluding.set(stream_id)
    if appender.topic:
        keys.hold(unsettled, "on_end", lease)
    try:
        if appender.head.outcome is None:
            ended = asyncio.Event()
            appender.head.on_close.append(ended.set)
            await ended.wait()
        await asyncio.wait([consuming], timeout=lease)
        await resolved(on_end(await _last_status(session, appender)))
    except Exception:
        logger.exception("The on_end of stream %s raised", label(stream_id))
    finally:
        if appender.topic:
            keys.let_go(unsettled, "on_end")
            with suppress(MidstreamError):
                await keys.bind(unsettled, "on_end", None)


async def _last_status(session: Session, appender: Appender) -> Status:
    """From the store, or as this loop knows it if the stream is gone or cannot be reached."""
    with suppress(MidstreamError):
        stream = await session.stream(appender.stream_id)
        if stream.record.ending and stream.record.created_at == appender.head.created_at:
            return stream.status(*await session.readers.readerships([stream.id]))
    status = replace(session.stream_of(appender).status(Readership(0, 0, ())), ended_at=time())
    if status.state is State.RUNNING:
        return replace(status, state=State.FAILED, error="The stream is no longer in the store.")
    return status


def came_from_outside(error: BaseException) -> bool:
    """Whether the current task is being stopped, which is no failure of the code that it runs."""
    if isinstance(error, asyncio.CancelledError):  # or else it awaited something that was cancelled
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return not isinstance(error, Exception | SystemExit)


async def close_source(source: object) -> None:
    try:
        # The model SDKs' streams, which hold a connection, call it `close`.
        close = getattr(source, "aclose", None) or getattr(source, "close", None)
        if close is not None:
            await resolved(close())
    except Exception:
        logger.exception("Closing a stream's source failed")
