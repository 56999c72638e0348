"""The answers that one middleware is making, with or without their clients."""

import asyncio
from typing import Any

from midstream.hub.interface import ABANDONED, SHUT_DOWN, Appender, Session


class Running:
    """Keeps streams going after their first client has left, within the limits."""

    def __init__(self, abandon_after: float | None, max_readerless: int) -> None:
        # The apps' tasks, which may outlive their requests and would otherwise be collected.
        self.tasks: set[asyncio.Future[Any]] = set()
        self._abandon_after = abandon_after
        self._max_readerless = max_readerless
        self._streams: set[Appender] = set()
        self._detached: set[Appender] = set()

    def add(self, appender: Appender) -> None:
        _enrol(self._streams, appender)

    def detach(self, session: Session, appender: Appender) -> None:
        """The stream's first client has left."""
        if not appender.accepting or appender in self._detached:
            return
        if len(self._detached) >= self._max_readerless:
            readerless = sum(not other.head.places for other in self._detached)
            if readerless >= self._max_readerless and not appender.head.places:
                appender.end(ABANDONED)
                return
        _enrol(self._detached, appender)
        session.abandon_when_unread(appender, self._abandon_after)

    async def shut_down(self, grace: float) -> None:
        """Wait for the streams whose clients have left, and fail those that take too long."""
        if self._streams and self.tasks:
            await asyncio.wait(self.tasks, timeout=grace)
        running = list(self._streams)
        for appender in running:
            appender.break_off(SHUT_DOWN)
        for appender in running:
            await appender.flush()


def _enrol(appenders: set[Appender], appender: Appender) -> None:
    if appender.head.outcome is None:
        appenders.add(appender)
        appender.head.on_close.append(lambda: appenders.discard(appender))
