"""What ASGI's extensions let an app send in the middle of a response, besides its body."""

import asyncio

from midstream.asgi._types import Message, Send
from midstream.stores.limits import CHUNK_BYTES


async def send_as_body(message: Message, send: Send) -> None:
    """Do what the server would: the bytes of a stream go to the log, and never reach it."""
    if message["type"] == "http.response.pathsend":
        with await asyncio.to_thread(open, message["path"], "rb") as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
    elif message["type"] != "http.response.push":  # a hint, which a server is free to drop
        raise RuntimeError(f"a resumable stream cannot take the ASGI message {message['type']!r}")
