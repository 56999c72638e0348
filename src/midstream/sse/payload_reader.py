"""What the public readers of model answers and A2A tasks share.

A reader is the face of a `PayloadParser`. It is never compiled, so that it keeps its docstrings and
annotations, and users can subclass it.
"""

from typing import Generic

from midstream.sse.framing import Chunk
from midstream.sse.payload_parser import EventT, PayloadParser


class PayloadReader(Generic[EventT]):
    _parser: PayloadParser[EventT]

    @property
    def whole(self) -> bool:
        """Whether `finish` would succeed if the stream stopped after its last whole frame."""
        return self._parser.whole

    def push(self, chunk: Chunk) -> list[EventT]:
        """Take the next bytes of the stream, cut anywhere, and return the events they complete.

        Raises `InvalidPayload`, `InvalidUtf8` or `EventTooLarge`, with the events that came
        before the fault in `.events`. A reader that has raised keeps raising.
        """
        return self._parser.push(chunk)

    def finish(self) -> list[EventT]:
        """Say that no more bytes will come, and return the last events.

        Raises `StreamFailed` if the producer reported an error, and `StreamTruncated` if it had
        not marked the end. Either has the last events in `.events`.
        """
        return self._parser.finish()
