"""Judge how an agent's stream ends as it passes by, with the rules of `Reader`."""

from midstream.a2a._reader import Reader
from midstream.errors import MidstreamError


class TaskCheck:
    """Follows the frames of an A2A stream, to say what `Reader` would make of them.

    Attributes:
        model: Always empty, since an agent does not name one.
        unreadable: Why the reader would raise `InvalidPayload` or `InvalidUtf8`, or `None`.
    """

    def __init__(self) -> None:
        self._reader = Reader()
        self.model = ""
        self.unreadable: str | None = None

    @property
    def error(self) -> str | None:
        """The error that the agent reported."""
        return self._reader._error

    @property
    def whole(self) -> bool:
        """Whether `Reader.finish` would succeed if the stream stopped here."""
        return self.unreadable is None and self.error is None and self._reader._end.reached

    @property
    def over(self) -> bool:
        """Whether the turn has ended."""
        return self._reader._end.reached

    def see(self, frame: bytes) -> None:
        """Take the next frame, as `Framer` gives it. It never raises."""
        try:
            self._reader.push(frame + b"\n\n")
        except MidstreamError as error:
            self.unreadable = str(error)
