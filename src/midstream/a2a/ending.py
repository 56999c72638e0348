"""How an A2A stream ends: where it may, and with what error."""

from midstream.a2a.types import AgentError, ends_turn, is_from_user, is_terminal
from midstream.a2a.versions import Json
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import json_or_none


def parse_error(message: str, payload: bytes) -> AgentError:
    """An error of either binding, with as much of a code and details as `payload` has."""
    error = json_or_none(payload)
    if not isinstance(error, dict):
        return AgentError(None, message)
    if isinstance(error.get("error"), dict):
        error = error["error"]
    code = error.get("code")
    details = error.get("data", error.get("details"))
    return AgentError(code if type(code) is int else None, message, details)


def state_of(event: Json) -> str:
    """The state in a task or a status update; empty in any other event."""
    status = event.get("status")
    return str(status.get("state")) if isinstance(status, dict) else ""


@mypyc_attr(serializable=True)
class EndWatch:
    """`reached` says whether the events so far would make a whole stream."""

    def __init__(self) -> None:
        self.reached = False
        # Whether the end is only that of a message, or of a snapshot that waits for input. A later
        # turn may open with the task as the last one left it, and then set to work.
        self._is_provisional = False
        self._in_task = False

    def see(self, key: str, event: Json) -> None:
        """Take the next event, as `unwrap` gives it."""
        if key == "artifactUpdate":
            self.reached = self.reached and not self._is_provisional
        elif key == "message":
            # A message about a task that is under way does not end it.
            is_remark = self._in_task and bool(event.get("taskId"))
            if not (self.reached or is_remark or is_from_user(str(event.get("role")))):
                self.reached = self._is_provisional = True
        else:
            state = state_of(event)
            self.reached = ends_turn(state)
            self._is_provisional = key == "task" and not is_terminal(state)
        self._in_task |= key != "message"
        if event.get("final") is True:  # 0.3's own mark of a stream's last event
            self.reached, self._is_provisional = True, False
