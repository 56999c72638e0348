"""Sending a `Reply` over ASGI."""

import asyncio
from contextlib import aclosing

from midstream.asgi._interrupt import Interrupt
from midstream.asgi._types import Message, Receive, Send
from midstream.errors import ReaderStalled, StoreUnavailable
from midstream.hub import Reply


def start_message(reply: Reply) -> Message:
    headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers.items()]
    return {"type": "http.response.start", "status": reply.status, "headers": headers}


async def send_body(reply: Reply, send: Send) -> bool:
    """Send the whole body, or return false and leave the response unfinished.

    The server then drops the connection, and no client can take the part for the whole.
    """
    try:
        async with aclosing(reply.body) as body:
            async for chunk in body:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})
    except (StoreUnavailable, ReaderStalled, OSError):
        return False
    return True


async def deliver(reply: Reply, receive: Receive, send: Send, interrupt: Interrupt) -> None:
    """Send `reply` until it ends, the client leaves, or `interrupt` is fired."""

    async def watch() -> None:
        # `send` may succeed for ever after a disconnect.
        while (await receive())["type"] != "http.disconnect":
            pass
        interrupt.fire()

    await send(start_message(reply))
    if reply.status != 200:
        await send_body(reply, send)
        return
    watcher = asyncio.create_task(watch())
    try:
        async with interrupt:
            await send_body(reply, send)
    finally:
        watcher.cancel()
