"""Where a hub reports its activity, for metrics."""

from midstream.hub._store import State


class Observer:
    """Subclass this and pass it as `Hub(observer=...)` to count what one process does.

    The methods run on the event loop, so they must be quick. Here they do nothing.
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
