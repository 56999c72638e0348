"""The streams that wait for a commit, and the batches in which they get one.

This is the committer's work for each event, which is why it is kept apart and compiled.
"""

from collections.abc import Callable, Collection, Mapping
from time import monotonic, time
from typing import Final

from midstream.hub._appender import Appender
from midstream.stores.contract import Record, Write
from midstream.stores.limits import MIB

# The rest waits for the next batch, so that no single commit holds the store for long.
_BATCH_BYTES: Final[int] = 4 * MIB
_BATCH_STREAMS: Final = 1000


class WriteBatch:
    """One write for each of `appenders`. `events` and `size` count what `settle` finds applied."""

    def __init__(self) -> None:
        self.started_at = monotonic()
        self.appenders: list[Appender] = []
        self.writes: list[Write] = []
        self.events = 0
        self.size = 0

    def settle(
        self, refused: Mapping[str, Record | None], failed: Collection[str]
    ) -> list[Appender]:
        """Give the appenders the store's answers, and return those that got none."""
        unanswered = []
        for appender, write in zip(self.appenders, self.writes, strict=True):
            if appender.stream_id in failed:
                unanswered.append(appender)
            elif appender.stream_id in refused:
                appender.refused(write, refused[appender.stream_id], self.started_at)
            else:
                appender.applied(write, self.started_at)
                if (segment := write.segment) is not None:
                    self.events += segment.end - segment.seq
                    self.size += len(segment.data)
        return unanswered


class Backlog:
    """The appenders that have something to write, oldest first. `on_first` hears of the first."""

    def __init__(self, on_first: Callable[[], object]) -> None:
        self._on_first = on_first
        self._queue: dict[Appender, None] = {}

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def add(self, appender: Appender) -> None:
        if not self._queue:
            self._on_first()
        self._queue[appender] = None

    def take(self) -> WriteBatch:
        batch, size = WriteBatch(), 0
        queued, self._queue = self._queue, {}
        epoch = time() - batch.started_at
        for appender in queued:
            if appender.head.outcome is not None:
                continue
            if size >= _BATCH_BYTES or len(batch.writes) >= _BATCH_STREAMS:
                self._queue[appender] = None
                continue
            write = appender.take(epoch)
            batch.appenders.append(appender)
            batch.writes.append(write)
            if (segment := write.segment) is not None:
                size += len(segment.data)
        return batch
