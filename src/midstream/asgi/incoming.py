"""The app's `receive`: a request's body, and the news that its client has left.

At first messages pass straight through. Once the answer must outlive its client, `hold` keeps the
disconnect from the app until `release`. Somebody must then read on the app's behalf to notice it,
and the parts of the body that come on the way wait in a backlog.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property

from midstream.asgi.delivery import Interrupt
from midstream.asgi.messages import Message, Receive

# How much of a request's body is read ahead of the app.
BACKLOG_BYTES = 1024 * 1024
# What a message counts besides its bytes, so that tiny ones are bounded too.
_MESSAGE_WEIGHT = 1024
_END_BYTES = 512


class Incoming:
    """`on_body`, if set, sees each part of the body as it arrives, and whether more follows."""

    on_body: Callable[[bytes, bool], object] | None = None
    body_ends = b""  # the first and the last bytes of the body so far
    client_gone = False
    listening = False  # the app waits for its disconnect, or has had it
    _more_body: bool | None = None
    _holding = False
    _released = False
    # An app whose answer is quick stops listening while its body is still being read. Granian
    # follows such a cancelled read with a false disconnect, so only the app may ask again.
    _read_was_cancelled = False
    _waiting: Interrupt | None = None

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._backlog: list[Message] = []

    # Most requests get no stream, and need neither of these.

    @cached_property
    def _turn(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def _changed(self) -> asyncio.Event:
        return asyncio.Event()

    @property
    def body_is_whole(self) -> bool:
        return self._more_body is False

    @property
    def body_was_cut(self) -> bool:
        return self.client_gone and bool(self._more_body)

    def hold(self) -> None:
        self._holding = True
        if self._waiting is not None:
            self._waiting.fire()

    def release(self) -> None:
        self._released = True
        self._changed.set()

    async def read_body(self, *, keep: bool) -> None:
        """Read the rest of the body before the app is called, and `keep` it for the app or not."""
        body = bytearray()
        while not (self.body_is_whole or self.client_gone):
            part = (await self._next()).get("body", b"")
            if keep:
                body += part
        if keep and self.body_is_whole:
            self._backlog.append({"type": "http.request", "body": bytes(body), "more_body": False})

    async def receive(self) -> Message:
        """What the app calls."""
        if not (self._holding or self._backlog):
            async with self._turn:
                message = await self._pass_through()
            if message is not None and not (self._holding and self.client_gone):
                return message
        if self._read_was_cancelled:
            self._read_was_cancelled = False
            self._changed.set()
        if not self._backlog:
            self.listening = self.body_is_whole
        while not self._backlog and not self._released:
            await self._change()
        if not self._backlog:
            self.listening = True
            return {"type": "http.disconnect"}
        self._changed.set()
        return self._backlog.pop(0)

    async def until_client_leaves(self) -> None:
        """Read on behalf of the app, which may never ask. Only after `hold`."""
        async with self._turn:
            while self._read_was_cancelled:
                await self._change()
            while not self.client_gone:
                message = await self._next()
                if self.client_gone:
                    break
                self._backlog.append(message)
                self._changed.set()
                while self._more_body and self._backlog_bytes() > BACKLOG_BYTES:
                    await self._change()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _pass_through(self) -> Message | None:
        if self._holding:
            return None
        if not self.body_is_whole:
            try:
                return await self._next()  # `hold` lets this be, or a part of the body is lost
            except asyncio.CancelledError:
                self._read_was_cancelled = self._holding
                raise
        self._waiting = Interrupt()
        async with self._waiting:
            return await self._next()
        return None

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.client_gone = True
        else:
            self._more_body = bool(message.get("more_body"))
            if part := message.get("body", b""):
                self.body_ends = _ends_of(self.body_ends + _ends_of(part))
            if self.on_body is not None:
                self.on_body(part, self._more_body)
        return message

    def _backlog_bytes(self) -> int:
        return sum(_MESSAGE_WEIGHT + len(message.get("body", b"")) for message in self._backlog)


def _ends_of(body: bytes) -> bytes:
    return body if len(body) <= 2 * _END_BYTES else bytes(body[:_END_BYTES]) + body[-_END_BYTES:]
