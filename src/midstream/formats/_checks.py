"""How each kind of stream is known, followed to its end, and seen to report an error.

The rules for models and agents are their readers'. Only the two formats for user interfaces and
OpenAI's agent sessions, which have no reader, get theirs here.
"""

import re
from typing import Any, Final, Protocol

from midstream.a2a.checking import TaskCheck
from midstream.formats._kinds import Format
from midstream.formats.agents import AgentFormat, dump
from midstream.llm.checking import AnswerCheck, dialect_by_signature
from midstream.sse.fields import Fields, parse_frame
from midstream.sse.payloads import DONE, MAX_EVENT_LINES, json_or_none, mend_text

# Longer data has something to say, and is not parsed just to find that out.
_MAX_FILLER_BYTES: Final = 16 * 1024

_HEARTBEAT: Final = re.compile(r"ping|heartbeat|keep[-_]?alive", re.IGNORECASE)
# The types of the events with which a session's turn begins, ends or waits for its caller.
_SESSION_LANDMARK: Final = re.compile(
    rb'"(?:error|agent\.session\.(?:turn\.(?:created|completed|failed|cancelled)'
    rb'|idle|requires_action|failed|expired|budget_reached))"'
)


class Check(Protocol):
    """What a reader of one kind would make of the frames so far. See `AnswerCheck`."""

    @property
    def model(self) -> str: ...
    @property
    def error(self) -> str | None: ...
    @property
    def unreadable(self) -> str | None: ...
    @property
    def whole(self) -> bool: ...
    @property
    def over(self) -> bool: ...
    def see(self, frame: bytes) -> None: ...


class RunCheck:
    """Follows a stream whose events begin, end or fail a run by their `type`.

    A run that has failed stays so, even if an end follows: the AI SDK's `useChat` stops at an
    error part, and `streamText` sends `finish` after one as a matter of course.
    """

    def __init__(
        self, start: str, ends: tuple[str, ...], failure: str, words: str, *, ends_at_done: bool
    ) -> None:
        self.model = ""
        self.error: str | None = None
        self.unreadable: str | None = None
        self.over = False
        self._start = start
        self._ends = ends
        self._failure = failure
        self._words = words
        self._ends_at_done = ends_at_done
        # Only a frame that has one of these types somewhere is worth parsing.
        types = "|".join((start, failure, *ends))
        self._mention = re.compile(rf'"type"\s*:\s*"(?:{types})"'.encode())

    @property
    def whole(self) -> bool:
        return self.over and self.error is None

    def see(self, frame: bytes) -> None:
        if self._mention.search(frame) is not None:
            event = _as_object(json_or_none(fields_of(frame).data or b""))
            type = event.get("type")
            if type == self._failure:
                self.error = self.error or str(event.get(self._words) or "the run failed")
            elif type == self._start or type in self._ends:
                self.over = type != self._start
        elif self._ends_at_done and frame.find(DONE) >= 0 and is_done(frame):
            self.over = True


class SessionCheck:
    """Follows an OpenAI agent session, which may stop anywhere but within a turn.

    A session outlives its turns and their errors, so no event marks its end or fails it.
    """

    model = ""
    error: str | None = None
    unreadable: str | None = None
    over = False
    whole = True

    def see(self, frame: bytes) -> None:
        if _SESSION_LANDMARK.search(frame) is not None:
            event = _as_object(json_or_none(fields_of(frame).data or b""))
            type = str(event.get("type"))
            is_subagents = _as_object(event.get("turn")).get("subagent_id") is not None
            if _SESSION_LANDMARK.fullmatch(dump(type)) and not is_subagents:
                self.whole = type != "agent.session.turn.created"


def check_for(format: Format) -> Check:
    """A new check for a format other than `PLAIN`."""
    if isinstance(format, AgentFormat):
        return TaskCheck()
    if format.kind == "ai-sdk":
        return RunCheck("start", ("finish", "abort"), "error", "errorText", ends_at_done=True)
    if format.kind == "ag-ui":
        return RunCheck(
            "RUN_STARTED", ("RUN_FINISHED",), "RUN_ERROR", "message", ends_at_done=False
        )
    if format.kind == "agent-session":
        return SessionCheck()
    return AnswerCheck(format.kind)


def fields_of(frame: bytes) -> Fields:
    """A frame's fields; none if it has more lines than a reader takes."""
    return parse_frame(frame) if frame.count(b"\n") < MAX_EVENT_LINES else Fields()


def is_done(frame: bytes) -> bool:
    return (fields_of(frame).data or b"").strip() == DONE


def is_aside(frame: bytes) -> bool:
    """Whether a frame is an app's own text between an answer's events, which no reader takes."""
    if frame.count(b"\n") >= MAX_EVENT_LINES:
        return True
    fields = parse_frame(frame)
    if fields.data is None or fields.error is not None or fields.event == b"error":
        return False
    return not fields.data.lstrip().startswith((b"{", b"["))  # The second may be [DONE].


def kind_by_signature(payload: bytes) -> str | None:
    """The kind whose full signature an event's data has."""
    if not payload.lstrip().startswith(b"{"):
        return None
    if dialect := dialect_by_signature(payload):
        return dialect
    if b"RUN_STARTED" in payload or b"agent.session." in payload:
        match json_or_none(payload):
            case {"type": "RUN_STARTED", "threadId": str(), "runId": str()}:
                return "ag-ui"
            case {"type": str(type), "event_id": str()} if type.startswith("agent.session."):
                return "agent-session"
    return None


def is_empty_chat_chunk(payload: bytes) -> bool:
    """Whether data without a signature is a chat chunk with nothing to say, as a first one is.

    Some gateways send one before an answer in another dialect, so it does not settle the kind.
    """
    choices = _small_object(payload).get("choices")
    return type(choices) is list and any(
        type(_as_object(choice).get("delta")) is dict for choice in choices
    )


def is_filler(fields: Fields) -> bool:
    """Whether an event says nothing: a ping, or a chunk without choices, such as Azure's first."""
    data = fields.data or b""
    event = _small_object(data)
    name = (fields.event or b"").decode(errors="replace") or str(event.get("type"))
    is_empty = data.strip() in (b"", b"{}") or event.get("choices") == []
    return is_empty or _HEARTBEAT.fullmatch(name) is not None


def providers_error(payload: bytes) -> str | None:
    """The message of an error that has a provider's full shape, as an app's own seldom has."""
    match _small_object(payload):
        case (
            {"error": {"message": str(message), "type": str(), "code": _}}  # OpenAI
            | {"type": "error", "message": str(message), "sequence_number": _}  # its Responses
            | {"type": "error", "error": {"message": str(message), "type": str()}}  # Anthropic
            | {"error": {"message": str(message), "code": int(), "status": str()}}  # Gemini
            | {"event_type": "error", "error": {"message": str(message)}}  # its Interactions
            | {"type": "RUN_ERROR", "message": str(message)}  # AG-UI
        ):
            return mend_text(message) or "the stream reported an error"
    return None


def clients_see_error(format: Format, fields: Fields) -> bool:
    """Whether stock clients take a frame in which the reader found an error for one, too."""
    if fields.data is None or fields.error is not None:
        return False
    event = _as_object(json_or_none(fields.data))
    match format.kind:
        case "chat":
            return bool(event.get("error"))
        case "responses":
            return bool(event.get("error")) or event.get("type") in ("error", "response.failed")
        case "anthropic":
            return fields.event == b"error"
        case "gemini":
            # Python's SDK looks at the first member alone, and JavaScript's at the code.
            code = _as_object(event.get("error")).get("code")
            return type(code) is int and 400 <= code < 600 and next(iter(event)) == "error"
        case "interactions":
            return "event_type" in event
    return True


def _small_object(payload: bytes) -> dict[str, Any]:
    worth_parsing = len(payload) <= _MAX_FILLER_BYTES and payload.lstrip().startswith(b"{")
    return _as_object(json_or_none(payload) if worth_parsing else None)


def _as_object(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}
