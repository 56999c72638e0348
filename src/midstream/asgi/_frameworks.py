"""What frameworks do that plain ASGI messages do not show, and that decides how a stream ends."""

import asyncio
import signal
import sys
from traceback import walk_tb

from midstream.asgi.messages import Headers, Message, Send
from midstream.stores.limits import CHUNK_BYTES


async def send_as_body(message: Message, send: Send) -> None:
    """Do what the server would with an extension's message, since no bytes reach the server."""
    if message["type"] == "http.response.pathsend":
        with await asyncio.to_thread(open, message["path"], "rb") as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
    elif message["type"] != "http.response.push":  # a hint, which a server is free to drop
        raise RuntimeError(f"a resumable stream cannot take the ASGI message {message['type']!r}")


def is_from_background_task(error: BaseException) -> bool:
    """Starlette runs those after the response, so their failure is not the answer's."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_from_background_task, error.exceptions))
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return "starlette.background" in modules


def was_drained(headers: Headers) -> bool:
    """Whether sse-starlette may have ended the response with these headers in mid-answer.

    On SIGTERM it closes its responses as though they were whole, before ASGI says anything of a
    shutdown. Its `AppStatus` and the server's flag are the only signs of that.
    """
    status = getattr(sys.modules.get("sse_starlette.sse"), "AppStatus", None)
    marks = {(b"connection", b"keep-alive"), (b"x-accel-buffering", b"no")}
    if status is None or not marks.issubset(headers):
        return False
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    automatic = getattr(status, "enable_automatic_graceful_drain", True)
    return bool(status.should_exit or (automatic and getattr(server, "should_exit", False)))
