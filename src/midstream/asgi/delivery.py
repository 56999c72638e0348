"""Sending a `Reply` over ASGI, for as long as its client is there."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from types import TracebackType

from midstream.asgi.messages import Message, Receive, Scope, Send
from midstream.errors import ReaderStalled, StoreUnavailable
from midstream.hub import Reply

# A server whose whole stack is ours may put an `Outlet.write` for the response in the scope.
DIRECT_WRITE = "midstream.write"


class Interrupt:
    """`async with` this, once; `fire` then ends the block quietly at whatever it awaits."""

    __slots__ = ("_timeout", "fired")

    def __init__(self) -> None:
        self.fired = False
        self._timeout: asyncio.Timeout | None = None

    def fire(self) -> None:
        if not self.fired and self._timeout is not None:
            self._timeout.reschedule(0)
        self.fired = True

    async def __aenter__(self) -> None:
        self._timeout = asyncio.timeout(0 if self.fired else None)
        await self._timeout.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        try:
            await timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            return True
        return False


@asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[Interrupt]:
    """End the block quietly on `http.disconnect`. Any request body is discarded meanwhile."""
    interrupt = Interrupt()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interrupt.fire()

    watcher = asyncio.create_task(watch())
    try:
        async with interrupt:
            yield interrupt
    finally:
        watcher.cancel()


def start_message(reply: Reply) -> Message:
    headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers.items()]
    return {"type": "http.response.start", "status": reply.status, "headers": headers}


async def deliver(reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    """Send `reply` until it ends, its client leaves, or it must be cut."""
    await send(start_message(reply))
    await deliver_body(reply, scope, receive, send)


async def deliver_body(reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    """As `deliver`, once the response has begun."""
    is_whole = False
    if reply.status != 200:
        is_whole = await send_chunks(reply.body, send)
    else:
        async with until_disconnect(receive) as interrupt:
            connect(reply, scope, interrupt, asyncio.current_task())
            # In a task of its own, or each event would resume every coroutine from the server's.
            sending = send_chunks(reply.body, send)
            is_whole = await asyncio.create_task(sending, name="midstream reader")
    if is_whole:
        await finish(send)


def connect(
    reply: Reply, scope: Scope, interrupt: Interrupt, task: asyncio.Task[object] | None
) -> None:
    """Give a reply what the request that runs in `task` offers it."""
    reply.outlet.write = scope.get(DIRECT_WRITE) if reply.outlet.allowed is None else None
    # Starlette's `@app.middleware("http")` would turn a cut into a clean end, so behind it a
    # stalled reader is waited for until it has been told. It shows only in its task's name.
    if task is None or "BaseHTTPMiddleware" not in task.get_name():
        reply.outlet.cut = interrupt.fire


async def send_chunks(body: AsyncGenerator[bytes, None], send: Send) -> bool:
    """Send the whole body and return true, or return false where it must be cut.

    The response is then left unfinished, so that the server drops the connection.
    """
    try:
        async with aclosing(body):
            async for chunk in body:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except (StoreUnavailable, ReaderStalled, OSError):
        return False
    return True


async def finish(send: Send) -> None:
    """End a response whose body is whole. No `Interrupt` may cover this.

    A server reports a disconnect as soon as a response is complete, perhaps before this `send`
    has returned. Hypercorn readies the connection for its next request within that call.
    """
    with suppress(OSError):
        await send({"type": "http.response.body", "body": b"", "more_body": False})
