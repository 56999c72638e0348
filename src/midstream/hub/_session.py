"""A hub at work on one event loop: its store connection, writers and readers."""

import asyncio
import inspect
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from midstream.errors import InvalidField, InvalidStore, StoreUnavailable, StreamExists
from midstream.hub._appender import Appender
from midstream.hub._committer import Committer
from midstream.hub._cursor import Cursor
from midstream.hub._endings import ABANDONED, SHUT_DOWN, SOURCE_FAILED, STORE_LOST
from midstream.hub._head import Head, Meta, decode_meta, encode_meta, unknown
from midstream.hub._keys import KeyKeeper
from midstream.hub._observer import Observer
from midstream.hub._readers import ReaderCounter
from midstream.hub._stream import Stream
from midstream.hub._tracker import Tracker
from midstream.sse.wire import MAX_ID_LENGTH, is_valid, label
from midstream.stores.contract import NO_WRITER, Creation, Ending, Record, State, Store
from midstream.stores.limits import Limits

T = TypeVar("T")

logger = logging.getLogger("midstream.hub")

# How long a look-up waits for this loop's queued events, so that a caller sees what it has sent.
_FLUSH_WAIT = 2.0
# How long closing waits for the last commit, and then for readers and sources to finish.
_CLOSE_COMMIT_WAIT = 5.0
_CLOSE_DRAIN_WAIT = 1.0
_RESTART_DELAY = 1.0
_DEEPEST_CLEAN_UP = 10

_sessions: "WeakKeyDictionary[asyncio.AbstractEventLoop, WeakSet[Session]]" = WeakKeyDictionary()


class Session:
    """Joins the parts, and runs their background work until it is closed or its loop ends."""

    def __init__(
        self, store: Store, limits: Limits, observer: Observer, check_endings: bool
    ) -> None:
        self.store = store
        self.limits = limits
        self.observer = observer
        self.check_endings = check_endings
        self.tracker = Tracker(store, limits.lease, observer)
        self.keys = KeyKeeper(store, limits)
        self.readers = ReaderCounter(store, limits)
        # Closing waits briefly for the tasks that feed streams, and longer for those that tidy up.
        self.sources: set[asyncio.Future[Any]] = set()
        self.duties: set[asyncio.Future[Any]] = set()
        self._committer = Committer(store, observer)
        self._appenders: dict[str, Appender] = {}
        self._cursors = 0
        self._closing = asyncio.Event()
        self._grace = 0.0
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A fresh context, or the first caller's would be kept for as long as the hub is open.
        self.task = asyncio.create_task(self._run(), name="midstream hub", context=Context())
        _sessions.setdefault(asyncio.get_running_loop(), WeakSet()).add(self)

    async def begin(self, stream_id: str, meta: Meta, topic: str = "") -> Appender:
        """Create a stream, or take one that is reserved, and become its writer."""
        creation = Creation(stream_id, secrets.token_hex(8), encode_meta(meta), topic)
        record = await self._create(creation)
        head = self.tracker.head_to_write(stream_id, record)
        committer = self._committer
        appender = Appender(
            head, record, self.limits, self.observer, committer.enqueue, committer.hurry
        )
        self._appenders[stream_id] = appender
        head.on_close.append(lambda: self._retire(appender))
        for name in appender.meta.get("keys", ()):
            self.keys.hold(name, stream_id)
        return appender

    async def reserve(self, stream_id: str, meta: Meta, timeout: float, topic: str = "") -> None:
        """Create a stream that waits `timeout` seconds for its writer."""
        if not 0 < timeout < float("inf"):
            raise ValueError("timeout must be a finite number above 0")
        # The random value tells this reservation from another's of the same id.
        text = encode_meta({**meta, "reserved": secrets.token_hex(8)})
        await self._create(Creation(stream_id, NO_WRITER, text, topic, timeout))

    async def find(self, stream_id: str | None) -> Stream | None:
        if stream_id is None or not is_valid(stream_id):
            return None
        if (appender := self._appenders.get(stream_id)) is not None and not appender.is_flushed:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_WAIT):
                    await appender.flush()
        (page,) = await self.tracker.read([(stream_id, 0)], 0)
        if page is None or page.record.lapsed or page.record.ending is not None:
            self.tracker.notice(stream_id)
        return None if page is None else Stream(self, stream_id, page.record)

    async def stream(self, stream_id: str) -> Stream:
        """As `find`, or `UnknownStream`."""
        if (stream := await self.find(stream_id)) is None:
            raise unknown(stream_id)
        return stream

    def stream_of(self, appender: Appender) -> Stream:
        """A stream that is written here, as far as this loop knows it, without asking the store."""
        head = appender.head
        ending = head.outcome if isinstance(head.outcome, Ending) else None
        meta, topic = encode_meta(appender.meta), appender.topic
        record = Record(appender.token, meta, head.created_at, 0, head.next, ending, topic=topic)
        return Stream(self, head.stream_id, record, head)

    def head_of(self, stream_id: str, record: Record) -> Head:
        is_at_hand = record.ending is not None or stream_id in self._appenders
        if self.tracker.closed or (self._closing.is_set() and not is_at_hand):
            head = Head(stream_id, record)
            head.close(StoreUnavailable("the hub was closed"))
            return head
        return self.tracker.head_to_read(stream_id, record)

    def follow(self, head: Head, seq: int) -> Cursor:
        stream_id = head.stream_id

        def leave() -> None:
            self._cursors -= 1
            self.tracker.release(head)
            self.readers.leave(stream_id)
            self.observer.reader_left()

        self._cursors += 1
        self.readers.join(stream_id, seq - 1 if seq else None)
        self.observer.reader_joined(resumed=seq > 0)
        return Cursor(head, seq, self.tracker, leave)

    async def delete(self, stream_id: str) -> None:
        if is_valid(stream_id):
            await self.store.delete(stream_id)
            await self.tracker.refresh(stream_id)

    async def discard(self, stream_id: str) -> None:
        """Remove a stream that was made here and is not needed after all. It counts as none."""
        if (appender := self._appenders.get(stream_id)) is not None:
            appender.describe(hidden=True)
            appender.head.close(unknown(stream_id))
        with suppress(StoreUnavailable, InvalidStore):
            await asyncio.shield(keep(self.duties, self.store.delete(stream_id)))

    def abandon_when_unread(self, appender: Appender, seconds: float | None) -> None:
        """Cancel the stream once it has had no reader, in any process, for `seconds`."""
        if seconds is not None and appender.accepting:
            watch = asyncio.create_task(self._abandon(appender, seconds))
            appender.head.on_close.append(watch.cancel)

    async def close(self, grace: float) -> None:
        self._grace = grace
        self._closing.set()
        await asyncio.wait([self.task])

    def dispose(self) -> None:
        """Unwind the tasks of a loop that was closed without cancelling them, and close the store.

        Left to the garbage collector, each would be reported as an error, and would run its
        `finally` blocks on whichever loop was running at the time. A new thread has none.
        """
        loop = self.task.get_loop()
        ours = {
            task for task in asyncio.all_tasks(loop) if _module_of(task).startswith("midstream.")
        }
        report = loop.get_exception_handler() or type(loop).default_exception_handler
        loop.set_exception_handler(lambda at, why: why.get("task") in ours or report(at, why))

        def unwind() -> None:
            for task in ours:
                # Once for each `finally` that awaits.
                for _ in range(_DEEPEST_CLEAN_UP):
                    with suppress(Exception):  # much of what they do to clean up needs the loop
                        task.get_coro().close()
            with suppress(Exception):
                asyncio.run(asyncio.wait_for(self.store.close(), _CLOSE_DRAIN_WAIT))

        thread = threading.Thread(target=unwind)
        thread.start()
        thread.join()

    async def _create(self, creation: Creation) -> Record:
        """The store may apply a call whose caller is cancelled, so the call is seen through."""
        if not is_valid(creation.stream_id):
            raise InvalidField(
                f"a stream id has 1 to {MAX_ID_LENGTH} characters, and no CR, LF or NUL"
            )
        self._refuse_if_closing()
        creating = keep(self.duties, self._create_once(creation))
        try:
            record = await asyncio.shield(creating)
            self._refuse_if_closing()
        except BaseException:
            await asyncio.shield(keep(self.duties, self._undo(creation.stream_id, creating)))
            raise
        return record

    async def _create_once(self, creation: Creation) -> Record:
        started_at = monotonic()
        try:
            record = await self.store.create(creation)
        except StoreUnavailable:
            # A quick failure may be a lost answer, which would leave the id taken by nobody.
            if monotonic() - started_at > 1:
                raise
            record = await self.store.create(creation)
        if record.token != creation.token or (creation.wait and record.meta != creation.meta):
            raise StreamExists(f"stream {label(creation.stream_id)} exists")
        return record

    async def _undo(self, stream_id: str, creating: asyncio.Future[Record]) -> None:
        with suppress(Exception):
            record = await creating
            if record.token != NO_WRITER and "reserved" in decode_meta(record.meta):
                await Stream(self, stream_id, record).end(SOURCE_FAILED)  # readers wait for it
            else:
                await self.store.delete(stream_id)

    def _refuse_if_closing(self) -> None:
        if self._closing.is_set():
            raise StoreUnavailable("the hub is closing")

    def _retire(self, appender: Appender) -> None:
        del self._appenders[appender.stream_id]
        for name in appender.meta.get("keys", ()):
            self.keys.let_go(name, appender.stream_id)
        outcome = appender.head.outcome
        ending = outcome if isinstance(outcome, Ending) else Ending(State.FAILED)
        # A lapsed lease is counted by whoever wrote the ending.
        if not appender.meta.get("hidden") and (appender.wrote_ending or not ending.lapsed):
            self.observer.stream_ended(ending.state)

    async def _abandon(self, appender: Appender, seconds: float) -> None:
        remaining = seconds
        while remaining > 0:
            await asyncio.sleep(remaining)
            try:
                (readership,) = await self.readers.readerships([appender.stream_id])
            except (StoreUnavailable, InvalidStore):
                remaining = self.limits.lease
            else:
                remaining = seconds - readership.idle
        appender.end(ABANDONED)

    async def _run(self) -> None:
        try:
            try:
                await self.store.open(self.tracker.notice)
                await self._work()
            finally:
                if not self.opened.get_loop().is_closed():  # else `dispose` does it
                    await self.store.close()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.opened.cancel()

    async def _work(self) -> None:
        parts = self._committer.run, self.tracker.run, self.readers.run, self.keys.run
        jobs = [
            asyncio.create_task(_keep_running(job)) for job in (*parts, self._tick, self._sweep)
        ]
        self.opened.set_result(None)
        try:
            await self._closing.wait()
            await wait_until(lambda: not self._appenders, self._grace)
        except asyncio.CancelledError:
            # The loop is ending and has cancelled every task, but the endings must be written.
            jobs.append(asyncio.create_task(self._committer.run()))
            raise
        finally:
            try:
                await self._wind_down()
            finally:
                for job in jobs:
                    job.cancel()
                await asyncio.wait(jobs)

    async def _wind_down(self) -> None:
        self._closing.set()
        self.tracker.cut_off()
        for appender in list(self._appenders.values()):
            appender.break_off(SHUT_DOWN)
            self._committer.enqueue(appender)
        await wait_until(lambda: not self._appenders, _CLOSE_COMMIT_WAIT)
        for appender in list(self._appenders.values()):
            appender.head.close(STORE_LOST)
        await wait_until(lambda: not self._cursors and not self.sources, _CLOSE_DRAIN_WAIT)
        await wait_until(lambda: not self.duties, self.limits.lease)
        self.tracker.closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_DRAIN_WAIT):
                await self.readers.announce()

    async def _tick(self) -> None:
        period = self.limits.lease / 4
        while True:
            await asyncio.sleep(period)
            due = monotonic() - period / 2
            for appender in self._appenders.values():
                if appender.renewed_at < due:
                    self._committer.enqueue(appender)
            self.tracker.notice_all()
            self.readers.renew()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(self.limits.retention, self.limits.lease) / 4)
            with suppress(StoreUnavailable):
                await self.store.sweep()


async def close_sessions() -> None:
    """Close every hub on this loop."""
    sessions = list(_sessions.get(asyncio.get_running_loop(), ()))
    await asyncio.gather(*(session.close(0) for session in sessions))


async def resolved(result: Awaitable[T] | T) -> T:
    """The result of a user's function, which may be plain or async."""
    return await result if inspect.isawaitable(result) else result


def keep(tasks: set[asyncio.Future[Any]], work: Awaitable[T]) -> asyncio.Future[T]:
    """Run a coroutine or task, and hold it in `tasks` until it is done."""
    task = asyncio.ensure_future(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


def _module_of(task: asyncio.Task[Any]) -> str:
    """Where a task's coroutine was written, or nothing once that has ended."""
    frame = getattr(task.get_coro(), "cr_frame", None)
    return str(frame.f_globals.get("__name__")) if frame else ""


async def _keep_running(job: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Without any one of a session's jobs, streams would hang, or be taken for abandoned."""
    while True:
        try:
            await job()
        except Exception:
            logger.exception("The hub's %s failed, and starts again", job.__qualname__)
        await asyncio.sleep(_RESTART_DELAY)


async def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.005)
