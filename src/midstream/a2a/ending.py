"""How an A2A stream ends: where it may, and with what error."""

from midstream.a2a.types import AgentError, ends_turn, is_from_user, is_terminal
from midstream.a2a.versions import Json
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


class EndWatch:
    """`reached` says whether the events so far would make a whole stream."""

    def __init__(self) -> None:
        self.reached = False
        self._only_a_snapshot = False

    def see(self, key: str, event: Json) -> None:
        """Take the next event, as `unwrap` gives it."""
        if key == "artifactUpdate":
            # A later turn may open with the task as the last one left it, and then set to work.
            self.reached = self.reached and not self._only_a_snapshot
        elif key == "message":
            if not is_from_user(str(event.get("role"))):
                self.reached, self._only_a_snapshot = True, False
        else:
            state = state_of(event)
            self.reached = ends_turn(state)
            self._only_a_snapshot = key == "task" and not is_terminal(state)
