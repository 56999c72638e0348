"""Follow one stream's frames, to say whether it is whole when its source stops.

A judge is in one of three states. It starts out *looking* for a signature in the first few events.
Once one has it, the judge is *following*: that kind's check gets every frame from there on. If none
has, the judge is *off*, and the stream is whole wherever it stops. One that stops while the judge
is looking is whole too, unless all that it held was a provider's error.

A check is as strict as its reader, but an event that the reader refuses still reaches the clients,
so the judge goes on after one. Only broken JSON fails the answer, since a piece of it is lost.

A stream can thus complete although `midstream read` fails on it, and so can one whose task failed.
The judge words that as a *flaw*, for the operator. Readers are told nothing of it.
"""

import re
from dataclasses import dataclass
from typing import Final

from midstream.errors import StreamFailed
from midstream.formats._checks import (
    Check,
    check_for,
    clients_see_error,
    fields_of,
    is_aside,
    is_done,
    is_empty_chat_chunk,
    is_filler,
    kind_by_signature,
    providers_error,
)
from midstream.formats._kinds import PLAIN, Format, format_of
from midstream.formats.agents import AgentFormat
from midstream.formats.answers import AnswerFold
from midstream.llm.checking import AnswerCheck, Stencil
from midstream.sse.payload_parser import Cut
from midstream.sse.payloads import LARGE_PAYLOAD_BYTES, json_or_none

# The most of a provider's own words that are passed on in an error.
MAX_MESSAGE_LENGTH: Final = 4096

# How many events may come before the signature: those that say nothing, and those of the app's own.
_MAX_FILLERS: Final = 1000
_MAX_STRANGERS: Final = 3

_ANSWER_STOPPED: Final = "The stream's source stopped before the answer was whole."
_TASK_STOPPED: Final = "The agent's stream stopped before its task finished or asked for input."
_DAMAGED: Final = "An event of the answer is damaged."
# How the cause of a cut answer begins.
STOPPED: Final = "the stream stopped"

# Only a frame that has one of these is worth reading again, to see if it reports a failure.
_BAD_NEWS: Final = re.compile(rb"error|abort|fail|reject|cancel|FAIL|REJECT|CANCEL")


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a stream has failed.

    Attributes:
        type: The error's type on the wire.
        message: What readers are told.
        cause: What the operator is told, in the words of `midstream read`.
        logged: The events passed on hold the provider's error, so none is to be added.
    """

    type: str
    message: str
    cause: str
    logged: bool = False


def logged_error(words: str) -> Fault:
    """An error that the source reported in an event which serves as the stream's own."""
    words = words[:MAX_MESSAGE_LENGTH]
    return Fault("stream_failed", words, words, logged=True)


def upstream_error(words: str) -> Fault:
    """An error that the source reported in a way that stock clients would miss."""
    words = words[:MAX_MESSAGE_LENGTH]
    return Fault("upstream_error", words, words)


class Judge:
    """Follows the frames of one stream.

    Without `format`, or with `PLAIN`, the first events show the kind. `check_endings=False`
    lets the stream stop anywhere; a provider's error still fails it.

    Attributes:
        format: `PLAIN` until the kind is known. It changes at most once.
        watching: False once the stream is known to be of no kind.
    """

    def __init__(self, format: Format | None = None, *, check_endings: object = True) -> None:
        self.format: Format = format or PLAIN
        self.watching = True
        self._check_endings = bool(check_endings)
        self._check: Check | None = None if self.format is PLAIN else check_for(self.format)
        self._stencil: Stencil | None = None
        self._fillers = 0
        self._strangers = 0
        # While looking: empty chat chunks, which count as the signature if no other follows.
        self._chat_opening: list[bytes] = []
        # While looking: a provider's error, for as long as it is the only event that says anything.
        self._lone_error: str | None = None
        self._end_marked = False  # by a mark that came when the answer was whole
        self._failure: Fault | None = None
        # A check that has refused an event is replaced, and the new one has missed the start.
        self._lost_track = False
        self._model = ""
        self._flaw = ""

    @property
    def model(self) -> str:
        """The model that answers; empty until the stream names it."""
        return (self._check.model if self._check is not None else "") or self._model

    @property
    def is_answer(self) -> bool:
        """Whether the stream has shown itself to be one whose ending can be judged."""
        return self._check is not None or bool(self._chat_opening)

    @property
    def whole(self) -> bool:
        """Whether the stream is of a known kind, and whole if it stops here."""
        check = self._check
        if check is None or self._failure is not None:
            return False
        return check.whole or (self._lost_track and self._end_marked)

    @property
    def over(self) -> bool:
        """Whether an explicit end mark was seen and the answer is whole."""
        return self._end_marked and self.whole

    def admit(self, frame: bytes) -> bool:
        """See the next frame, and say whether to pass it on.

        Only an end mark in an answer that is not whole is held back, since SDKs stop reading at it
        and would never see the error that follows.
        """
        if self.admit_if_alike(frame):
            return True
        check = self._check
        if check is None:
            return not self.watching or self._look(frame)
        if frame.find(b"data: {") < 0 and is_aside(frame):
            if not self._flaw and _is_quick_to_read(frame):
                fresh = check_for(self.format)
                fresh.see(frame)
                self._flaw = fresh.unreadable or ""
            return True
        check.see(frame)
        self._stencil = check.stencil if isinstance(check, AnswerCheck) else None
        if check.over or check.error is not None or check.unreadable is not None:
            return self._weigh(check, frame)
        return True

    def admit_if_alike(self, frame: bytes) -> bool:
        """Admit a frame if it is the one before with other text, which is quick to see."""
        stencil = self._stencil
        return stencil is not None and stencil.read(frame, len(frame), [])

    def fault(self, cut: Cut = Cut.NONE) -> Fault | None:
        """The verdict if the source stops now, at the place in a frame that `cut` says."""
        if self._lone_error is not None and not self.is_answer:
            return logged_error(self._lone_error)
        if self._failure is not None or not self._check_endings:
            return self._failure
        return self._truncation(cut)

    def flaw(self) -> str:
        """Why a stream that completes now holds no good answer, as `midstream read` puts it."""
        fault = None if self._flaw else self._failure or self._truncation()
        return (fault.cause if fault else self._flaw)[:MAX_MESSAGE_LENGTH]

    def _truncation(self, cut: Cut = Cut.NONE) -> Fault | None:
        if not self.is_answer:
            return None
        is_agent = isinstance(self.format, AgentFormat)
        # After an answer's end mark, only the start of another payload shows that more was to come.
        is_harmless = cut is Cut.IN_FRAME and self._end_marked and not is_agent
        if self.whole and (cut is Cut.NONE or is_harmless):
            return None
        place = "between events" if cut is Cut.NONE else "inside an event"
        cause = f"{STOPPED} {place}, before its end was marked"
        return Fault("stream_failed", _TASK_STOPPED if is_agent else _ANSWER_STOPPED, cause)

    def _look(self, frame: bytes) -> bool:
        fields = fields_of(frame)
        payload = fields.data or b""
        if kind := kind_by_signature(payload):
            return self._follow(kind, frame)
        if is_empty_chat_chunk(payload):
            self._chat_opening.append(frame)
            self._fillers += 1
        elif is_filler(fields):
            self._fillers += 1
        elif self._chat_opening and _concludes_chat(frame):
            return self._follow("chat", frame)
        else:
            if not is_done(frame):
                self._lone_error = None if self._strangers else providers_error(payload)
            self._strangers += 1
            self._note_failure(frame)
        if self._fillers > _MAX_FILLERS or self._strangers > _MAX_STRANGERS:
            if self._chat_opening:
                return self._follow("chat", frame)
            self.watching, self._lone_error = False, None
        return True

    def _follow(self, kind: str, frame: bytes) -> bool:
        self.format = format_of(kind)
        self._check = check_for(self.format)
        if kind == "chat":
            for earlier in self._chat_opening:  # They say how many choices there are.
                self.admit(earlier)
        self._chat_opening.clear()
        return self.admit(frame)

    def _weigh(self, check: Check, frame: bytes) -> bool:
        """Deal with a frame that ends the answer, reports an error or cannot be read."""
        if self._failure is None and check.error is not None:
            is_seen = clients_see_error(self.format, fields_of(frame))
            self._failure = logged_error(check.error) if is_seen else upstream_error(check.error)
        if check.unreadable is not None:
            self._pass_over(check, frame)
            return True
        if not check.over:
            return True
        self._end_marked = check.whole or self._lost_track
        if isinstance(self.format, AgentFormat) or self.format.kind == "ai-sdk":
            self._note_failure(frame)
        # An agent's clients read on after a turn's last event.
        if self.whole or not self._check_endings or isinstance(self.format, AgentFormat):
            return True
        return self._failure is not None and self._failure.logged

    def _note_failure(self, frame: bytes) -> None:
        """Read a frame that may report an error, a failed task or an aborted run by itself."""
        if not self._flaw and _is_quick_to_read(frame) and _BAD_NEWS.search(frame):
            fold = AnswerFold()
            fold.push(frame)
            fold.finish()
            self._flaw = str(fold.error) if isinstance(fold.error, StreamFailed) else ""

    def _pass_over(self, check: Check, frame: bytes) -> None:
        data = (fields_of(frame).data or b"").lstrip()
        is_broken = data.startswith(b"{") and json_or_none(data) is None
        if is_broken and self._failure is None and not self._end_marked:
            self._failure = Fault("stream_failed", _DAMAGED, check.unreadable or "")
        self._flaw = self._flaw or check.unreadable or ""
        self._lost_track, self._model, self._stencil = True, self.model, None
        self._check = check_for(self.format)


def _is_quick_to_read(frame: bytes) -> bool:
    return len(frame) <= LARGE_PAYLOAD_BYTES and frame.count(b"\n") < 1000


def _concludes_chat(frame: bytes) -> bool:
    """Whether a frame is the end mark of a chat stream, or an error in one."""
    check = check_for(format_of("chat"))
    check.see(frame)
    return is_done(frame) or check.error is not None
