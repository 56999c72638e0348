"""Sending a `Reply` over ASGI."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress

from midstream.asgi._interrupt import Interrupt
from midstream.asgi._types import Message, Receive, Send
from midstream.errors import ReaderStalled, StoreUnavailable
from midstream.hub import Reply


def start_message(reply: Reply) -> Message:
    headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers.items()]
    return {"type": "http.response.start", "status": reply.status, "headers": headers}


def send_body(reply: Reply, send: Send) -> Awaitable[bool]:
    """Send the whole body and return true, or return false where it must be cut.

    The response is then left unfinished, so that the server drops the connection.
    """
    # In a task of its own, or each event would resume every coroutine from the server's down.
    return asyncio.create_task(_send_chunks(reply.body, send), name="midstream reader")


async def _send_chunks(body: AsyncGenerator[bytes, None], send: Send) -> bool:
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


async def deliver(reply: Reply, receive: Receive, send: Send, interrupt: Interrupt) -> None:
    """Send `reply` until it ends, the client leaves, or `interrupt` is fired."""
    await send(start_message(reply))
    await deliver_body(reply, receive, send, interrupt)


async def deliver_body(reply: Reply, receive: Receive, send: Send, interrupt: Interrupt) -> None:
    """As `deliver`, once the response has begun."""
    if reply.status != 200:
        is_whole = await send_body(reply, send)
    else:
        is_whole = False
        watcher = asyncio.create_task(fire_on_disconnect(receive, interrupt))
        try:
            async with interrupt:
                is_whole = await send_body(reply, send)
        finally:
            watcher.cancel()
    if is_whole:
        await finish(send)


async def fire_on_disconnect(receive: Receive, interrupt: Interrupt) -> None:
    """`send` may succeed for ever after a disconnect. This discards any request body."""
    while (await receive())["type"] != "http.disconnect":
        pass
    interrupt.fire()
