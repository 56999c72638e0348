"""Judge how an agent's stream ends as it passes by, with the rules of `Reader`."""

import re
from typing import Final

from midstream.a2a._parser import TaskParser
from midstream.a2a.types import TaskEvent
from midstream.sse.payload_parser import EndingCheck
from midstream.sse.payloads import is_json

# Most events begin so, with or without a JSON-RPC envelope.
_ARTIFACT_UPDATE: Final = re.compile(rb'\{[^{]*(?:\{[^{]*)?"artifact(?:Update)?": ?\{')


class _ForgetfulParser(TaskParser):
    """Keeps no task. Of an artifact update it only checks that it is JSON, not its members."""

    def _read(self, payload: bytes, events: list[TaskEvent]) -> None:
        if _ARTIFACT_UPDATE.match(payload) and payload.find(b'"final"') < 0 and is_json(payload):
            self._began = True
            self.end.see("artifactUpdate", {})
        else:
            super()._read(payload, events)

    def _add(self, event: TaskEvent, events: list[TaskEvent]) -> None:
        pass


class TaskCheck(EndingCheck[TaskEvent]):
    """Follows the frames of an A2A stream, and keeps none of its text. `model` is always empty."""

    def __init__(self) -> None:
        self._parser = _ForgetfulParser()
        super().__init__(self._parser)
        self.model = ""

    @property
    def over(self) -> bool:
        """Whether the turn has ended."""
        return self._parser.end.reached
