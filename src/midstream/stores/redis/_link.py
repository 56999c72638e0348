"""One connection to one server, shared by any number of callers."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context
from typing import Any

import hiredis
from redis.asyncio.connection import Connection
from redis.exceptions import ConnectionError, RedisError, ResponseError

TIMEOUT = 3.0  # for connecting, and for each reply
_TICK = 0.5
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
async def connected(connection: Connection) -> AsyncIterator[None]:
    async with patience():
        await connection.connect()  # type: ignore[no-untyped-call]
    # redis-py only closes gracefully, which holds the socket and all that is unsent for as long
    # as a frozen server does not read.
    assert connection._writer is not None
    transport = connection._writer.transport
    try:
        yield
    finally:
        transport.abort()
        await connection.disconnect(nowait=True)


class Link:
    """Sends what has gathered as one pipeline, reads the replies, and starts over.

    That happens in a task of its own, so a cancelled caller leaves no reply unread.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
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
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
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
        if not await self._usable():
            self.stale = False
            await self._session.aclose()
            await self._session.enter_async_context(connected(connection))
        data = b"".join(map(pack, commands))
        async with patience(TIMEOUT + len(data) / _SLOWEST_UPLOAD, replies):
            await connection.send_packed_command(data, check_health=False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except ResponseError as error:
                    replies.append(error.with_traceback(None))

    async def _usable(self) -> bool:
        """Whether the connection is open, and the server did not close it while it lay idle."""
        try:
            connection = self._connection
            return connection.is_connected and not self.stale and not await connection.can_read()
        except FAILURES:
            return False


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
