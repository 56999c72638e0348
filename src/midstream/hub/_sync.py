"""The hub for code that blocks. Each call is a `Hub`'s, run on the process's background loop."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Mapping,
)
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from midstream.hub._background import (
    Background,
    Caller,
    background,
    before_each_call,
    in_new_thread,
    off_the_loop,
)
from midstream.hub._handover import Handover, Source, as_source
from midstream.hub._hub import Hub
from midstream.hub._producing import Writer
from midstream.hub._reply import Reply
from midstream.hub._stream import Status
from midstream.hub._topic import ABANDON_AFTER, RESERVE_TIMEOUT, Topic
from midstream.sse import Event
from midstream.stores.contract import State

_ID_LINE_BYTES = 32  # at most, without the stream's id


@dataclass(frozen=True, slots=True)
class SyncReply:
    """A `Reply` whose `body` blocks. Closing or dropping the body releases its reader."""

    status: int
    headers: dict[str, str]
    body: Generator[bytes, None, None]


class SyncWriter:
    """Writes one stream, named `stream_id`. `SyncHub.writer` makes it."""

    def __init__(self, writer: Writer, handover: Handover, max_event_bytes: int) -> None:
        self.stream_id = writer.stream_id
        self._writer = writer
        self._handover = handover
        self._background = background()
        self._surely_fits = max_event_bytes - len(self.stream_id.encode()) - _ID_LINE_BYTES

    def send(self, data: object, event: str | None = None) -> None:
        """As `Writer.send`."""
        writer = self._writer
        piece = writer._encode(data, event)
        if (
            len(piece) <= self._surely_fits
            and writer._appender.accepting
            and not self._background.is_inherited
        ):
            self._handover.put(piece)
        else:  # it may be refused, and the error belongs to this call
            self._catch_up()
            Caller().run(writer.send(data, event))

    def flush(self) -> None:
        """As `Writer.flush`."""
        self._catch_up()
        Caller().run(self._writer.flush())

    def _catch_up(self) -> None:
        self._background.check()
        self._handover.wait()


class SyncHub:
    """A `Hub` whose calls block, for any number of threads. It takes the same arguments.

    It may be made at import time and used after a fork. `with` closes it, and so does the
    interpreter's exit. An `observer` is called on the background loop.
    """

    def __init__(self, url: str = "memory://", **options: Any) -> None:
        self._new_hub = partial(Hub, url, **options)
        self._limits = self._new_hub()._limits  # and wrong arguments are refused here
        self._hubs: dict[Background, Hub] = {}

    def __enter__(self) -> Self:
        Caller().run(self._hub().__aenter__())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self, *, grace: float = 0) -> None:
        """As `Hub.close`."""
        Caller().run(self._hub().close(grace=grace))

    def topic(self, name: str) -> "SyncTopic":
        """As `Hub.topic`."""
        return SyncTopic(Topic(name, lambda: self._hub()._session(), self._limits))

    def start(
        self,
        source: Source,
        *,
        stream_id: str | None = None,
        on_end: Callable[[Status], object] | None = None,
        encoded: bool = False,
        kind: str | None = None,
    ) -> str:
        """As `Hub.start`. A plain iterable and a plain `on_end` each run in a thread of their own.

        A source that must stop is closed when it next yields.
        """
        hub = self._hub()
        starting = hub.start(
            as_source(source, encoded),
            stream_id=stream_id,
            on_end=off_the_loop(on_end, in_new_thread),
            encoded=encoded,
            kind=kind,
        )
        return Caller().run(starting, undo=hub.cancel)

    @contextmanager
    def writer(
        self,
        stream_id: str | None = None,
        *,
        on_end: Callable[[Status], object] | None = None,
        encoded: bool = False,
        kind: str | None = None,
    ) -> Generator[SyncWriter, None, None]:
        """As `Hub.writer`, for a `with` block. `on_end` runs in its thread, as it is left."""
        caller = Caller()
        writing = self._hub().writer(
            stream_id, on_end=off_the_loop(on_end, caller.call), encoded=encoded, kind=kind
        )
        with (
            caller.entered(_fed_by_threads(writing, self._limits.max_event_bytes)) as writer,
            before_each_call(writer._handover.hurry),
        ):
            yield writer

    def reserve(
        self,
        stream_id: str | None = None,
        *,
        timeout: float = RESERVE_TIMEOUT,
        kind: str | None = None,
    ) -> str:
        """As `Hub.reserve`."""
        hub = self._hub()
        return Caller().run(hub.reserve(stream_id, timeout=timeout, kind=kind), undo=hub.delete)

    def events(self, stream_id: str, after: int | None = None) -> Generator[Event, None, None]:
        """As `Hub.events`. Closing or dropping the iterator releases its reader."""
        with closing(Caller().iterate(self._hub()._batches(stream_id, after))) as batches:
            for batch in batches:
                yield from batch

    def reply(
        self,
        stream_id: str,
        last_event_id: str | None = None,
        *,
        browser: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> SyncReply:
        """As `Hub.reply`."""
        replying = self._hub().reply(stream_id, last_event_id, browser=browser, headers=headers)
        return _blocking(Caller().run(replying))

    def cancel(self, stream_id: str) -> None:
        """As `Hub.cancel`."""
        Caller().run(self._hub().cancel(stream_id))

    def delete(self, stream_id: str) -> None:
        """As `Hub.delete`."""
        Caller().run(self._hub().delete(stream_id))

    def status(self, stream_id: str) -> Status:
        """As `Hub.status`."""
        return Caller().run(self._hub().status(stream_id))

    def streams(
        self,
        limit: int = 100,
        *,
        before: Status | tuple[float, str] | None = None,
        state: State | str | None = None,
        topic: str | None = None,
        id_prefix: str = "",
    ) -> list[Status]:
        """As `Hub.streams`."""
        hub = self._hub()
        listing = hub.streams(limit, before=before, state=state, topic=topic, id_prefix=id_prefix)
        return Caller().run(listing)

    def _hub(self) -> Hub:
        """This process's own: a child must not meet a lock that a thread of its parent held."""
        here = background()
        return self._hubs.get(here) or self._hubs.setdefault(here, self._new_hub())


class SyncTopic:
    """A `Topic` whose calls block. `SyncHub.topic` makes it."""

    def __init__(self, topic: Topic) -> None:
        self.name = topic.name
        self._topic = topic

    def start(
        self,
        source: Source,
        *,
        idempotency_key: str | None = None,
        on_start: Callable[[str], object] | None = None,
        on_end: Callable[[Status], object] | None = None,
        replace: bool = False,
        encoded: bool = False,
        kind: str | None = None,
        abandon_after: float | None = ABANDON_AFTER,
    ) -> str:
        """As `Topic.start`, with the threads of `SyncHub.start`. `on_start` runs in this one."""
        caller = Caller()
        starting = self._topic.start(
            as_source(source, encoded),
            idempotency_key=idempotency_key,
            on_start=off_the_loop(on_start, caller.call),
            on_end=off_the_loop(on_end, in_new_thread),
            replace=replace,
            encoded=encoded,
            kind=kind,
            abandon_after=abandon_after,
        )
        # With a key the stream may be an earlier call's, and a repeat finds it again.
        return caller.run(starting, undo=None if idempotency_key else self._topic.cancel)

    def reserve(
        self,
        *,
        timeout: float = RESERVE_TIMEOUT,
        idempotency_key: str | None = None,
        replace: bool = False,
        kind: str | None = None,
        abandon_after: float | None = ABANDON_AFTER,
        enqueue: Callable[[str], object] | None = None,
    ) -> str:
        """As `Topic.reserve`. `enqueue` runs in this thread."""
        caller = Caller()
        reserving = self._topic.reserve(
            timeout=timeout,
            idempotency_key=idempotency_key,
            replace=replace,
            kind=kind,
            abandon_after=abandon_after,
            enqueue=off_the_loop(enqueue, caller.call),
        )
        return caller.run(reserving, undo=None if idempotency_key else self._topic.cancel)

    def current(self) -> str | None:
        """As `Topic.current`."""
        return Caller().run(self._topic.current())

    def reply(
        self,
        last_event_id: str | None = None,
        *,
        stream_id: str | None = None,
        idempotency_key: str | None = None,
        age: float | None = None,
        browser: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> SyncReply:
        """As `Topic.reply`."""
        replying = self._topic.reply(
            last_event_id,
            stream_id=stream_id,
            idempotency_key=idempotency_key,
            age=age,
            browser=browser,
            headers=headers,
        )
        return _blocking(Caller().run(replying))

    def cancel(self, stream_id: str | None = None, *, idempotency_key: str | None = None) -> None:
        """As `Topic.cancel`."""
        Caller().run(self._topic.cancel(stream_id, idempotency_key=idempotency_key))


def topic_of(topic: SyncTopic) -> Topic:
    """The topic behind the front, which may be awaited on the background loop only."""
    return topic._topic


def _blocking(reply: Reply) -> SyncReply:
    return SyncReply(reply.status, reply.headers, Caller().iterate(reply.body))


@asynccontextmanager
async def _fed_by_threads(
    writing: AbstractAsyncContextManager[Writer], max_event_bytes: int
) -> AsyncIterator[SyncWriter]:
    handover = Handover()

    async def write_all(writer: Writer) -> None:
        with closing(handover):
            async for batch in handover.batches():
                await writer._add_all(batch)

    async with writing as writer:
        writing_all = asyncio.create_task(write_all(writer))
        try:
            yield SyncWriter(writer, handover, max_event_bytes)
        finally:
            handover.finish()
            await writing_all
