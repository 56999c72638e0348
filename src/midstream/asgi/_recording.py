"""The app's side of a stream: its response going into the log, and how that ends."""

import asyncio
import logging

from midstream.asgi._capture import Capture
from midstream.asgi._draining import was_drained
from midstream.asgi._inbox import Inbox
from midstream.asgi._types import Headers, Message
from midstream.errors import EventTooLarge
from midstream.hub._appender import Appender
from midstream.hub._endings import COMPLETED, SHUT_DOWN, SOURCE_FAILED, failure
from midstream.hub._writer import came_from_outside
from midstream.sse.wire import label

logger = logging.getLogger("midstream.asgi")

# Some middleware ends the body cleanly and only then raises the route's exception, so the last
# byte is not yet a success. Background tasks may hold the app's call for long, though.
_SETTLE_TIME = 1.0

# Starlette acts on a disconnect by cancelling its task. If that happens while it waits in `send`,
# the route's generator stays open until it is collected. So `send` does not wait at first.
_QUICK_REFUSALS = 100


class Recording:
    """Takes the app's body messages, and ends the stream as the app's call does."""

    def __init__(
        self, appender: Appender, capture: Capture, inbox: Inbox, headers: Headers
    ) -> None:
        self.appender = appender
        self.capture = capture
        self._inbox = inbox
        self._headers = headers
        self._settling: asyncio.TimerHandle | None = None
        self._refusals = 0
        inbox.hold()
        appender.on_stop = inbox.release

    async def send(self, message: Message) -> None:
        """The app's `send`. Raises `OwnIds`."""
        if not self.appender.accepting:
            await self._refuse()
            return
        try:
            await self.capture.push(message.get("body", b""))
        except EventTooLarge as error:
            self._too_large(error)
        if not message.get("more_body") and self._settling is None:
            self.capture.decide()
            if was_drained(self._headers) and not self.capture.seen_to_end:
                self.appender.end(SHUT_DOWN)
            self._settling = asyncio.get_running_loop().call_later(_SETTLE_TIME, self._complete)
            self._inbox.release()  # as a server does once a response is complete

    def app_returned(self) -> None:
        if self._settling is not None:
            self._settling.cancel()
            self._complete()
        elif self.appender.accepting:
            logger.error("The app left stream %s unfinished", self._label)
            self.appender.end(SOURCE_FAILED)

    def app_raised(self, error: BaseException) -> None:
        if came_from_outside(error):
            self.appender.end(SHUT_DOWN)
            return
        # Once told to stop, apps commonly do so by raising.
        expected = not self.appender.accepting and self._settling is None
        level = logging.DEBUG if expected else logging.ERROR
        logger.log(level, "The app of stream %s raised", self._label, exc_info=error)
        self.appender.end(SOURCE_FAILED)

    @property
    def _label(self) -> str:
        return label(self.appender.feed.stream_id)

    def _complete(self) -> None:
        try:
            self.capture.finish()
        except EventTooLarge as error:
            self._too_large(error)
        self.appender.end(COMPLETED)

    def _too_large(self, error: EventTooLarge) -> None:
        logger.error("Stream %s failed: %s", self._label, error)
        self.appender.end(failure("An event of the stream is larger than the server's limit."))

    async def _refuse(self) -> None:
        self._refusals += 1
        if self._inbox.listening and self._refusals <= _QUICK_REFUSALS:
            return
        await asyncio.sleep(0)  # lets an app that listens for its disconnect act on it
        if not self._inbox.listening:
            raise ConnectionResetError("the stream has ended")
