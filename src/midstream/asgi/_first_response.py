"""The connection of the client whose request began a stream."""

import asyncio
from contextlib import suppress

from midstream.asgi._delivery import finish, send_body
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._types import Message, Send
from midstream.hub import Reply
from midstream.sse.wire import END

# The headers wait this long for the first event, which shows whether the app sets its own ids.
_HEADER_WAIT = 0.2


class FirstResponse:
    """Sends `reply` under the headers of `start`, until `interrupt` is fired."""

    def __init__(self, send: Send, start: Message, reply: Reply, interrupt: Interrupt) -> None:
        self.interrupt = interrupt
        self.started = False
        self._send = send
        self._start = start
        self._reply = reply
        self._released = asyncio.Event()
        self._turn = asyncio.Lock()

    def release_headers(self) -> None:
        self._released.set()

    async def serve(self) -> bool:
        """Whether the client got it all."""
        is_whole = False
        async with self._turn, self.interrupt:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEADER_WAIT):
                    await self._released.wait()
            if not self.interrupt.fired:
                self.started = True
                await self._send(self._start)
                is_whole = await send_body(self._reply, self._send)
        if is_whole:
            await finish(self._send)
        return is_whole

    def hand_over(self, app_start: Message) -> Send:
        """Stop, before any event, and return a `send` that passes the app's own messages on."""
        self.interrupt.fire()
        location_was_sent = self.started
        at_line_start = True

        async def pass_on(message: Message) -> None:
            nonlocal at_line_start
            async with self._turn:
                if not self.started:
                    self.started = True
                    await self._send(app_start)
                if body := bytes(message.get("body", b"")):
                    at_line_start = body.endswith((b"\n", b"\r"))
                # A client that was given a location takes a body without the end mark for cut.
                if location_was_sent and not message.get("more_body"):
                    message = {**message, "body": body + (END if at_line_start else b"\n" + END)}
                await self._send(message)

        return pass_on
