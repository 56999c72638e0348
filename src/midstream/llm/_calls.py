"""The tool calls of one choice, and when each of them is done.

Users run a call that is done, so that is said once and only if it is safe: the call has a name, and
its arguments are whole JSON. A call whose provider says that it has ended is done at once if its
arguments are an object with members, since nothing can be added to that. All others wait for the
end of the answer: `{}` may be a placeholder, and fragments may come late or need repair.

A call that looks like an earlier one sent again is held back, unlisted and without events, until
its arguments show whether it is a repeat or a call of its own.
"""

from enum import Enum, auto
from typing import Final

from midstream.errors import InvalidPayload
from midstream.llm._arguments import (
    Arguments,
    Fragments,
    arguments_of,
    covers,
    is_placeholder,
)
from midstream.llm._message import ToolCall
from midstream.llm._stencil import Sink
from midstream.llm._values import Json, split_half
from midstream.llm.events import (
    Events,
    FunctionCallArgumentsDelta,
    FunctionCallArgumentsDone,
    FunctionCallStarted,
)
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import is_json, quote

MAX_CALLS: Final = 100_000


class CallState(Enum):
    HELD = auto()
    OPEN = auto()
    DONE = auto()
    BROKEN = auto()
    WITHDRAWN = auto()
    REPEAT = auto()


_TAKE_NO_DELTAS: Final = (CallState.DONE, CallState.HELD, CallState.REPEAT)


@mypyc_attr(serializable=True)
class DraftCall:
    """A tool call under construction."""

    def __init__(self, call_id: str, name: str, namespace: str) -> None:
        self.id = call_id
        self.name = Fragments()
        self.name.replace(name)
        self.namespace = namespace
        self.arguments = Arguments()
        # The arguments if no fragment brings any.
        self.initial = ""
        # A high surrogate that ended the last fragment, and waits for its other half.
        self.half = ""
        # What else the provider sent with the call, and wants back on the next turn.
        self.members: Json = {}
        self.state = CallState.OPEN
        # Its place in the message; -1 unless it is listed there.
        self.position = -1
        self.announced = False
        # Whether the provider said that the call has ended.
        self.ended = False
        # Whether `{}` or nothing is surely (or surely not) all that the model meant.
        self.empty_is_meant: bool | None = None
        # The call that this one may repeat.
        self.original: DraftCall | None = None
        # What came after the call was done.
        self.late: Arguments | None = None

    def standing(self) -> "DraftCall":
        """The call that counts: this one, or the one that it repeats."""
        return self.original if self.original and self.state is CallState.REPEAT else self

    def is_pending(self) -> bool:
        return self.state is CallState.OPEN or self.state is CallState.HELD

    def is_in_turn(self) -> bool:
        return self.position >= 0 and self.state is not CallState.WITHDRAWN

    def whole_arguments(self, may_be_cut: bool) -> str | None:
        text = self.arguments.whole(may_be_cut)
        if text == "" and self.initial:
            return self.initial if is_json(self.initial) else None
        return text

    def snapshot(self) -> ToolCall:
        done = self.state is CallState.DONE
        return ToolCall(self.id, self.name.text(), self.arguments.text(), done, self.namespace)


@mypyc_attr(serializable=True)
class Calls:
    """The calls of the choice with this index. `growth` rises with all that is added to them."""

    def __init__(self, choice: int) -> None:
        self.listed: list[DraftCall] = []
        self.latest: DraftCall | None = None
        self.growth = 0
        self.any_broken = False
        self._choice = choice
        self._begun = 0
        # An ordered set.
        self._pending: dict[DraftCall, None] = {}
        self._by_label: dict[tuple[str, str], DraftCall] = {}

    def begin(
        self, call_id: str, name: str, namespace: str = "", like: DraftCall | None = None
    ) -> DraftCall:
        """A new call. It is held if it is `like` an earlier one, or has the id and name of one."""
        self._begun += 1
        if self._begun > MAX_CALLS:
            raise InvalidPayload(f"an answer has more than {MAX_CALLS:,} tool calls")
        if (last := self.latest) and last.empty_is_meant is None and last.arguments.size:
            last.empty_is_meant = True
        call = self.latest = DraftCall(call_id, name, namespace)
        self._pending[call] = None
        self.growth += 1
        like = like or self._by_label.get((call_id, name))
        if like and like.standing().state in (CallState.OPEN, CallState.DONE):
            call.original, call.state = like.standing(), CallState.HELD
        else:
            self._list(call)
        return call

    def announce(self, call: DraftCall, events: Events) -> None:
        if not call.announced and call.position >= 0:
            call.announced = True
            name = call.name.text()
            events.append(
                FunctionCallStarted(call.id, name, call.position, self._choice, call.namespace)
            )

    def meant(self, call: DraftCall, fragment: str) -> DraftCall:
        """The call for a bare fragment with the index of `call`, which some servers never raise."""
        if call is self.latest and call.original is None:
            return call
        call = call.standing()
        latest = self.latest.standing() if self.latest else call
        if latest is call or not fragment.strip() or call.arguments.wants_more():
            return call
        if not (latest.is_pending() and latest.arguments.wants_more()):
            return call
        if call.arguments.equals(fragment):
            latest.empty_is_meant = False
            return call
        return latest

    def sink_for(self, call: DraftCall | None) -> Sink | None:
        """Where bare fragments with the index of `call` go, if their text has no say in that."""
        if call is None or call is not self.latest or call.state is not CallState.OPEN:
            return None
        return _CallInput(self, call) if call.name.size else None

    def unplaced(self) -> DraftCall:
        """The call for a fragment that names none: the latest if it is unfinished, or a new one."""
        if self.latest and self.latest.standing().arguments.wants_more():
            return self.latest.standing()
        return self.begin("", "", like=self.latest)

    def extend(self, call: DraftCall, fragment: str, events: Events) -> None:
        """Add a fragment of arguments."""
        if call.half or not fragment.isascii():
            fragment, call.half = split_half(call.half + fragment)
        if not fragment:
            return
        if call.state not in _TAKE_NO_DELTAS:
            self.growth += 1
            call.arguments.add(fragment)
            self.announce(call, events)
            events.append(FunctionCallArgumentsDelta(fragment, call.position, self._choice))
        elif call.state is CallState.DONE:
            self._check_late(call, fragment)
        else:
            self._extend_held(call, fragment, events)

    def restate(self, call: DraftCall, text: str, events: Events) -> None:
        """Take the arguments as the provider states them in full."""
        call = call.standing()
        if call.state is CallState.DONE:
            call.late = None
            self._check_late(call, text)
        elif call.arguments.is_start_of(text):
            self.extend(call, text[call.arguments.size :], events)
        elif text and (call.arguments.is_placeholder() or not is_placeholder(text)):
            call.arguments = arguments_of(text)

    def end(self, call: DraftCall, events: Events) -> None:
        """The provider says that the call has ended. It is done if nothing more can come."""
        if call.ended:
            return
        call.ended = True
        if call.state is CallState.HELD and not is_placeholder(call.initial):
            self._release(call, True, events)
        text = call.arguments.text() or call.initial
        is_firm = not is_placeholder(text) and text.rstrip().endswith(("}", "]")) and is_json(text)
        if call.state is CallState.OPEN and call.name.size and is_firm:
            self._close(call, text, events)

    def give_up(self, call: DraftCall, state: CallState) -> None:
        """The call will never be done, whatever its arguments look like."""
        if call.is_pending():
            del self._pending[call]
            call.state = state
            has_content = bool(call.id or call.name.size or call.arguments.size)
            self.any_broken |= state is CallState.BROKEN and has_content

    def flush(self, events: Events) -> None:
        """Give up waiting for the other halves of characters."""
        for call in list(self._pending):
            if call.half:
                call.half = ""
                self.extend(call, "\ufffd", events)

    def could_take_more(self) -> bool:
        return any(call.arguments.wants_more() for call in self._pending)

    def any_cut(self) -> bool:
        return any(
            call.whole_arguments(True) is None or not (call.name.size or call.original)
            for call in self._pending
        )

    def close_all(self, events: Events, *, finished: bool, cut_short: bool) -> None:
        """End the answer, which the model `finished`, or which a limit or a filter `cut_short`."""
        self._by_label.clear()
        if not self._pending:
            return
        for call in list(self._pending):
            if call.state is CallState.HELD:
                self._release(call, not finished, events)
        # Arguments without a name may be those that another call lacks.
        in_doubt = cut_short or any(not call.name.size for call in self._pending)
        for call in list(self._pending):
            text = call.whole_arguments(not finished) if call.name.size else None
            is_meant = not in_doubt if call.empty_is_meant is None else call.empty_is_meant
            if text is not None and (is_meant or not is_placeholder(text)):
                self._close(call, text, events)
                continue
            self.announce(call, events)
            if not call.arguments.size:
                self.extend(call, call.initial, events)
            self.give_up(call, CallState.BROKEN)

    def _list(self, call: DraftCall) -> None:
        call.position, call.state, call.original = len(self.listed), CallState.OPEN, None
        self.listed.append(call)
        if call.id:
            self._by_label[call.id, call.name.text()] = call

    def _close(self, call: DraftCall, text: str, events: Events) -> None:
        self.announce(call, events)
        if not call.arguments.size:
            self.extend(call, text, events)
        call.arguments, call.state = arguments_of(text), CallState.DONE
        del self._pending[call]
        events.append(FunctionCallArgumentsDone(text, call.position, self._choice))

    def _extend_held(self, call: DraftCall, fragment: str, events: Events) -> None:
        original = call.original
        assert original is not None
        waits = original.state is CallState.OPEN and original.arguments.is_placeholder()
        if waits and not call.arguments.size and (original.ended or original.arguments.size):
            self.give_up(call, CallState.REPEAT)
        if call.state is CallState.REPEAT:
            self.extend(original, fragment, events)
            return
        call.arguments.add(fragment)
        if call.arguments.is_closed():
            self._release(call, True, events)

    def _release(self, call: DraftCall, may_be_cut: bool, events: Events) -> None:
        """Drop a held call as a repeat, or list it."""
        original = call.original
        assert original is not None
        text = call.whole_arguments(may_be_cut)
        is_alike = call.id in ("", original.id) and (
            not call.name.size or original.name.equals(call.name.text())
        )
        if is_alike and text is not None and _repeats(text, original):
            self.give_up(call, CallState.REPEAT)
            return
        fragments, call.arguments = call.arguments.fragments, Arguments()
        self._list(call)
        self.announce(call, events)
        for fragment in fragments:
            self.extend(call, fragment, events)

    def _check_late(self, call: DraftCall, fragment: str) -> None:
        """What follows a call that is done may only be the same again."""
        if call.late is None:
            if not fragment.strip():
                return
            call.late = Arguments()
        call.late.add(fragment)
        if call.late.fragments[0].lstrip().startswith("{") and not call.late.is_closed():
            return
        late, call.late = call.late.text(), None
        if not (is_placeholder(late) or _repeats(late, call)):
            call.state, self.any_broken = CallState.BROKEN, True
            raise InvalidPayload(
                f"a tool call got other arguments after it was done: {quote(late.encode())}"
            )


@mypyc_attr(serializable=True)
class _CallInput(Sink):
    def __init__(self, calls: Calls, call: DraftCall) -> None:
        self._calls = calls
        self._call = call

    def add(self, delta: str, events: Events) -> None:
        self._calls.extend(self._call, delta, events)


def _repeats(text: str, original: DraftCall) -> bool:
    """Whether `text` is the arguments of `original` again, white space and escapes aside."""
    if not text:
        return True
    # The same JSON cannot be much longer, and this keeps the work in step with the input.
    if original.arguments.size > 8 * len(text) + 64:
        return False
    earlier = original.whole_arguments(False)
    return earlier is not None and covers(earlier, text) and covers(text, earlier)
