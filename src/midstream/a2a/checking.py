"""Judge how an agent's stream ends as it passes by, with the rules of `Reader`."""

import re
from typing import Final

import msgspec

from midstream.a2a._reader import Reader
from midstream.a2a.types import TaskEvent
from midstream.sse.payload_reader import EndingCheck

# Most events begin so, with or without a JSON-RPC envelope.
_ARTIFACT_UPDATE: Final = re.compile(rb'\{[^{]*(?:\{[^{]*)?"artifact(?:Update)?": ?\{')
_validate: Final = msgspec.json.Decoder(msgspec.Raw).decode


class _ForgetfulReader(Reader):
    """Keeps no task. Of an artifact update it only checks that it is JSON, not its members."""

    def _read(self, payload: bytes, events: list[TaskEvent]) -> None:
        if _ARTIFACT_UPDATE.match(payload) and b'"final"' not in payload and _is_json(payload):
            self._began = True
            self._end.see("artifactUpdate", {})
        else:
            super()._read(payload, events)

    def _add(self, event: TaskEvent, events: list[TaskEvent]) -> None:
        pass


class TaskCheck(EndingCheck[TaskEvent]):
    """Follows the frames of an A2A stream, and keeps none of its text. `model` is always empty."""

    def __init__(self) -> None:
        self._reader = _ForgetfulReader()
        super().__init__(self._reader)
        self.model = ""

    @property
    def over(self) -> bool:
        """Whether the turn has ended."""
        return self._reader._end.reached


def _is_json(payload: bytes) -> bool:
    try:
        _validate(payload)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
