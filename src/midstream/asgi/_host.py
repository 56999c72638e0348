"""What the exchanges of one middleware share: its settings and the streams it is running."""

import asyncio
import logging
from dataclasses import dataclass, field

from midstream.asgi._ownership import Owner
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub import Hub
from midstream.hub._appender import Appender
from midstream.hub._endings import ABANDONED, SHUT_DOWN
from midstream.hub._session import Session

logger = logging.getLogger("midstream.asgi")


@dataclass
class Host:
    hub: Hub
    owner: Owner
    replace_ids: bool
    abandon_after: float | None
    max_readerless: int
    shutdown_grace: float
    # The apps' tasks, which may outlive their requests and would otherwise be collected.
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _running: set[Appender] = field(default_factory=set)
    _detached: set[Appender] = field(default_factory=set)
    _warned_of_ids: bool = False

    def add(self, appender: Appender) -> None:
        self._running.add(appender)
        appender.feed.on_close.append(lambda: self._running.discard(appender))

    def detach(self, session: Session, appender: Appender) -> None:
        """The stream's first client has left: keep it going, within the limits."""
        if len(self._detached) >= self.max_readerless:
            readerless = sum(not other.feed.cursors for other in self._detached)
            if readerless >= self.max_readerless and not appender.feed.cursors:
                appender.end(ABANDONED)
                return
        self._detached.add(appender)
        appender.feed.on_close.append(lambda: self._detached.discard(appender))
        if self.abandon_after is not None:
            watch = asyncio.create_task(_abandon(session, appender, self.abandon_after))
            appender.feed.on_close.append(watch.cancel)

    async def shut_down(self) -> None:
        """Wait for the streams whose clients have left, and fail those that take too long."""
        if self._running and self.tasks:
            await asyncio.wait(self.tasks, timeout=self.shutdown_grace)
        running = list(self._running)
        for appender in running:
            appender.end(SHUT_DOWN)
        for appender in running:
            await appender.flush()

    def warn_of_ids(self) -> None:
        if not self._warned_of_ids:
            self._warned_of_ids = True
            logger.warning(
                "The app sets its own event ids, so those responses are left alone and cannot be "
                "resumed through midstream. Pass replace_ids=True to replace the ids."
            )


async def _abandon(session: Session, appender: Appender, after: float) -> None:
    """Cancel the stream once it has had no reader, in any process, for `after` seconds."""
    remaining = after
    while remaining > 0:
        await asyncio.sleep(remaining)
        try:
            (audience,) = await session.presence.audiences([appender.feed.stream_id])
        except (StoreUnavailable, InvalidStore):
            remaining = session.limits.lease
        else:
            remaining = after - audience.idle
    appender.end(ABANDONED)
