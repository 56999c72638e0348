"""The app's `receive`, from which the client's leaving can be held back."""

import asyncio

from midstream.asgi._interrupt import Interrupt
from midstream.asgi._types import Message, Receive

# How much of a request's body is read ahead of the app, on the way to a disconnect.
_BACKLOG_BYTES = 1024 * 1024


class Inbox:
    """Passes messages through until `hold`; the app's disconnect then waits for `release`."""

    def __init__(self, receive: Receive) -> None:
        self.client_gone = False
        self.listening = False  # the app waits for its disconnect, or has had it
        self._receive = receive
        self._more_body: bool | None = None
        self._holding = False
        self._released = False
        # An app whose answer is quick stops listening while its body is still being read. Granian
        # follows such a cancelled read with a false disconnect, so only the app may ask again.
        self._read_was_cancelled = False
        self._turn = asyncio.Lock()
        self._waiting: Interrupt | None = None
        self._backlog: list[Message] = []
        self._changed = asyncio.Event()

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

    async def receive(self) -> Message:
        """What the app calls."""
        if not self._holding:
            async with self._turn:
                message = await self._pass_through()
            if message is not None and not (self._holding and self.client_gone):
                return message
        if self._read_was_cancelled:
            self._read_was_cancelled = False
            self._changed.set()
        self.listening = self._more_body is False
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
                while self._more_body and self._backlog_bytes() > _BACKLOG_BYTES:
                    await self._change()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _pass_through(self) -> Message | None:
        if self._holding:
            return None
        if self._more_body is not False:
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
        return message

    def _backlog_bytes(self) -> int:
        # The count stands for each message's own weight, so that tiny ones are bounded too.
        return sum(1024 + len(message.get("body", b"")) for message in self._backlog)
