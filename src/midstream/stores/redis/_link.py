"""One connection to one server, shared by any number of callers.

redis-py connects, authenticates and parses. Its pools give each caller a connection and a round
trip of its own, which costs several times the CPU of one pipeline for all who are waiting.
"""

import asyncio
import re
import ssl
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence, Sized
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Context
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ConnectionError, RedisError, ResponseError

from midstream.stores.redis._url import Address, RedisUrl

TIMEOUT = 3.0  # for connecting, and for each reply
_TICK = 0.5
_NEVER = 1e9
_SLOWEST_UPLOAD = 5_000_000  # bytes a second, so that a large event is given longer

FAILURES = (RedisError, OSError)  # the latter includes TimeoutError

Command = tuple[bytes | str | int, ...]

# redis-py's own packing visits every argument in Python first.
pack: Callable[[Any], bytes] = hiredis.pack_command

# Redis quotes the keys and arguments of some commands that it refuses.
_QUOTED = re.compile(r"\{.*|, with args .*", re.DOTALL)


def describe(error: Exception) -> str:
    """An error's text, without a stream id or a password."""
    text = _QUOTED.sub("...", str(error)) or "no answer in time"
    code = getattr(error, "status_code", None)
    return f"{code} {text}" if code and not text.startswith(code) else text


@asynccontextmanager
async def patience(seconds: float = TIMEOUT, replies: Sized = ()) -> AsyncIterator[None]:
    """Raise `TimeoutError` once `replies` has not grown for `seconds`.

    Ticks are counted, not the clock: time in which this loop was blocked is not Redis's delay.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(seen: int, left: float) -> None:
        nonlocal timer
        left = left - _TICK if len(replies) == seen else seconds
        if left > 0:
            timer = loop.call_later(_TICK, tick, len(replies), left)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(_TICK, tick, 0, seconds)
        try:
            yield
        finally:
            timer.cancel()


@asynccontextmanager
async def connected(url: RedisUrl, address: Address) -> AsyncIterator[AbstractConnection]:
    async with patience():
        connection = await _connect(url.connections(address))
    # redis-py only closes gracefully, which holds the socket and all that is unsent for as long
    # as a frozen server does not read. It has no public way to the transport.
    assert connection._writer is not None
    try:
        with _owning(connection._writer.transport):
            yield connection
    finally:
        await connection.disconnect(nowait=True)


async def _connect(ways: list[AbstractConnection]) -> AbstractConnection:
    connection, *others = ways
    try:
        await connection.connect()  # type: ignore[no-untyped-call]
    except BaseException as error:
        await connection.disconnect(nowait=True)
        if others and isinstance(error.__context__, ssl.SSLCertVerificationError):
            return await _connect(others)
        raise
    return connection


@contextmanager
def _owning(transport: asyncio.WriteTransport) -> Iterator[None]:
    """Close the transport's socket when the block is left, or when the loop is closed before that.

    A loop that is closed with its tasks pending runs nothing more, but it does let go of its
    timers. So the socket is closed when a timer that never fires is freed. asyncio has no public
    way to the socket; uvloop has none at all, and closes it unasked.
    """
    loop = asyncio.get_running_loop()
    socket = getattr(transport.get_extra_info("socket"), "_sock", None)
    guard = weakref.finalize(loop.call_later(_NEVER, int), socket.close if socket else int)
    try:
        yield
    finally:
        if guarded := guard.detach():
            guarded[0].cancel()
        if not loop.is_closed():
            transport.abort()


class Link:
    """Sends what has gathered as one pipeline, reads the replies, and starts over.

    That happens in a task of its own, so a cancelled caller leaves no reply unread.
    """

    def __init__(self, url: RedisUrl, address: Address) -> None:
        self._url = url
        self._address = address
        self._connection: AbstractConnection | None = None
        self._session = AsyncExitStack()
        self._waiting: list[tuple[Sequence[Command], asyncio.Future[list[Any]]]] = []
        self._task: asyncio.Task[None] | None = None
        self.stale = False  # set it to have the next round connect anew

    def send(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """The reply to each command, or the exception that stands for it."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((commands, future))
        if self._task is None:
            self._start()
        return future

    async def close(self) -> None:
        waiting, self._waiting = self._waiting, []
        _answer(waiting, [], ConnectionError("the connection was closed"))
        await stop(self._task)
        await self._session.aclose()

    def _start(self, _finished: object = None) -> None:
        self._task = None
        if self._waiting:
            self._task = asyncio.create_task(self._run(), context=Context())
            # If a loop's shutdown cancels the task, those who still wait get a new one.
            self._task.add_done_callback(self._start)

    async def _run(self) -> None:
        while self._waiting:
            callers = [caller for caller in self._waiting if not caller[1].done()]
            self._waiting = []
            replies: list[Any] = []
            failure: Exception = ConnectionError("the connection was closed")
            try:
                await self._exchange([each for sent, _ in callers for each in sent], replies)
            except BaseException as error:
                await self._session.aclose()
                if not isinstance(error, Exception):
                    raise
                # Tracebacks would tie each failed batch into a cycle, to pile up in an outage.
                failure = error.with_traceback(None)
                failure.__cause__ = failure.__context__ = None
                if isinstance(failure, TimeoutError):  # Those who came meanwhile have waited too.
                    callers += self._waiting
                    self._waiting = []
            finally:
                _answer(callers, replies, failure)

    async def _exchange(self, commands: list[Command], replies: list[Any]) -> None:
        connection = self._connection
        if connection is None or self.stale or not await _usable(connection):
            self.stale = False
            await self._session.aclose()
            connecting = connected(self._url, self._address)
            connection = self._connection = await self._session.enter_async_context(connecting)
        data = b"".join(map(pack, commands))
        async with patience(TIMEOUT + len(data) / _SLOWEST_UPLOAD, replies):
            await connection.send_packed_command(data, check_health=False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as error:
                    replies.append(error.with_traceback(None))


async def _usable(connection: AbstractConnection) -> bool:
    """Whether the connection is open, and the server did not close it while it lay idle."""
    try:
        return connection.is_connected and not await connection.can_read()
    except FAILURES:
        return False


async def stop(task: asyncio.Task[None] | None) -> None:
    if task is not None:
        task.cancel()
        await asyncio.wait([task])


def _answer(
    callers: list[tuple[Sequence[Command], asyncio.Future[list[Any]]]],
    replies: list[Any],
    failure: Exception,
) -> None:
    start = 0
    for commands, future in callers:
        own = replies[start : start + len(commands)]
        start += len(commands)
        if not future.done():
            future.set_result(own + [failure] * (len(commands) - len(own)))
