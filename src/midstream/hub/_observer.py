"""Where a hub reports its activity, for metrics."""

import logging
from collections.abc import Callable

from midstream.stores.contract import State

logger = logging.getLogger("midstream.hub")


class Observer:
    """Subclass this and pass it as `Hub(observer=...)` to count what one process does.

    The methods run on the event loop, so they must be quick. Here they do nothing. If one raises,
    streams go on, and its first exception is logged.
    """

    def first_event(self, seconds: float) -> None:
        """A stream's first event was sent this long after the stream began."""

    def committed(self, events: int, size: int, seconds: float) -> None:
        """The store took this long to commit a batch of events, of `size` bytes in all."""

    def stream_ended(self, state: State) -> None:
        """A stream ended that this process was writing, or whose writer it found dead."""

    def reader_joined(self, resumed: bool) -> None:
        """A reader began, after an event id if `resumed`."""

    def reader_left(self) -> None:
        """A reader finished or went away."""


def guarded(observer: Observer) -> Observer:
    """One that never raises: the hub calls it halfway through changes that must be finished."""
    guard = Observer()
    for name in vars(Observer):
        if not name.startswith("_"):
            setattr(guard, name, _logging_failure(getattr(observer, name), name))
    return guard


def _logging_failure(method: Callable[..., None], name: str) -> Callable[..., None]:
    has_failed = False

    def call(*args: object, **keywords: object) -> None:
        nonlocal has_failed
        try:
            method(*args, **keywords)
        except Exception:
            if not has_failed:
                logger.exception("The observer's %s raised", name)
            has_failed = True

    return call
