"""Tell an agent's stream from a model's."""

from midstream.a2a.versions import Json, unwrap
from midstream.errors import MidstreamError
from midstream.sse.fields import frame_payload
from midstream.sse.framing import Framer
from midstream.sse.payloads import MAX_EVENT_LINES, json_or_none, mend

# Comments and pings may come first, but a stream that has no more to say is not kept in memory.
MAX_PREAMBLE_BYTES = 64 * 1024


class Detector:
    """Keeps the first `chunks` of a stream, until an event says anything: the `first`."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.is_agent = False
        self.first: Json = {}
        self._framer = Framer()
        self._preamble = 0

    def push(self, chunk: bytes) -> bool:
        """Take the next bytes, and say whether the kind is now known."""
        self.chunks.append(chunk)
        try:
            frames = self._framer.push(chunk)
        except MidstreamError:
            return True  # The reader will meet the same fault.
        self._preamble += len(chunk) if frames or chunk.isspace() else 0
        return any(map(self._decides, frames)) or self._preamble > MAX_PREAMBLE_BYTES

    def finish(self) -> None:
        any(map(self._decides, self._framer.finish()))

    def _decides(self, frame: bytes) -> bool:
        if frame.count(b"\n") >= MAX_EVENT_LINES:
            return True  # The reader will refuse it.
        for mended in mend(frame).split(b"\n\n"):
            value = json_or_none(frame_payload(mended) or mended)
            if isinstance(value, dict) and value and value.get("type") != "ping":
                # Anthropic's first event has a `message` too, but A2A's events have no `type`.
                is_event = "type" not in value and "choices" not in value and bool(unwrap(value))
                self.is_agent, self.first = "jsonrpc" in value or is_event, value
                return True
        return False
