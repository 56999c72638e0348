"""How a stream ends, told by its content, where no `: end` says so."""

from midstream.client.policy._messages import Outcome
from midstream.errors import StreamTruncated
from midstream.formats import PLAIN, Fault, Intake, Judge, announced_format, format_of
from midstream.sse.fields import frame_payload, parse_frame
from midstream.sse.payloads import DONE, json_or_none, quote

# Not chat, whose chunk finishes its own choice while others may run on.
_KINDS_WITH_A_LAST_EVENT = ("responses", "anthropic", "gemini", "ai-sdk", "ag-ui", "a2a:1.0")


def is_last_frame(frame: bytes) -> bool:
    """Whether this frame alone ends a model's answer or an agent's turn, well or badly."""
    fields = parse_frame(frame)
    data = (fields.data or b"").strip()
    if data == DONE or fields.event == b"error":
        return True
    event = json_or_none(data)
    if not isinstance(event, dict):
        return False
    if event.get("error") or event.get("type") in ("error", "response.failed", "RUN_ERROR"):
        return True
    for kind in _KINDS_WITH_A_LAST_EVENT:
        judge = Judge(format_of(kind))
        # Gemini has no end mark, only a finish reason on its last chunk.
        if judge.admit(frame) and (judge.whole if kind == "gemini" else judge.over):
            return True
    return False


class EndingGuard:
    """Judges another server's stream as the relay would, so that no cut answer passes for whole.

    `watching` is false once the stream is known to be of no kind, and need not be shown any more.
    `error` is set when the stream must fail.
    """

    def __init__(self, outcome: Outcome, max_event_bytes: int) -> None:
        headers = {name.decode("latin-1"): text.decode("latin-1") for name, text in outcome.headers}
        self._intake = Intake(announced_format(headers), max_event_bytes=max_event_bytes)
        self.watching = True
        self.error: StreamTruncated | None = None

    def admit(self, frames: list[bytes]) -> int:
        """How many of these frames may pass.

        An end mark after half an answer may not, since an SDK would stop reading there.
        """
        intake = self._intake
        for count, frame in enumerate(frames):
            if kept := intake.push(frame + b"\n\n"):
                if kept[-1] != frame and _loses_a_piece(frame, kept):
                    self.error = StreamTruncated("the answer is not whole: an event is damaged")
                    return count
                if intake.fault is None:
                    continue
            elif frame_payload(frame) is not None and self._fails(intake.judge.fault()):
                return count
            if intake.fault is not None:
                self.watching = False
                return count + 1 if self._fails(intake.fault) else len(frames)
        self.watching = intake.judge.watching
        return len(frames)

    def finish(self, tail: bytes) -> None:
        """Raise unless the stream is whole, now that it has ended cleanly after `tail`."""
        if self.watching:
            self._intake.push(tail)
            self._intake.finish()
            self._fails(self._intake.fault)
        self.check()

    def check(self, sound: bytes = b"") -> None:
        """Raise `error`, if there is one, with the bytes that are to come before it."""
        if self.error:
            self.error.events = [sound] if sound else []
            raise self.error

    def _fails(self, fault: Fault | None) -> bool:
        # The provider's own error needs no second one, and an app's own events are its business.
        if fault is None or fault.logged:
            return False
        if fault.type != "upstream_error":
            self.error = StreamTruncated(f"the answer is not whole: {fault.cause}")
        elif self._intake.judge.format is not PLAIN or self._intake.own_ids is None:
            words = quote(fault.message.encode(errors="replace"))
            self.error = StreamTruncated(f"the server sent this in place of an event: {words}")
        return self.error is not None


def _loses_a_piece(frame: bytes, kept: list[bytes]) -> bool:
    """Whether an SDK, which gets the bytes as they came, would miss what the intake has mended."""
    if len(kept) > 1:
        return True
    given, meant = parse_frame(frame), parse_frame(kept[0])
    if (given.event, given.data) == (meant.event, meant.data):
        return False
    match json_or_none(meant.data or b""):
        case {"choices": [{"delta": {"role": _, **rest}, **choice}]}:  # it may only open the answer
            return any(rest.values()) or bool(choice.get("finish_reason"))
    return True
