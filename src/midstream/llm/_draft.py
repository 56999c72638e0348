"""An answer under construction. Whatever is added to it is also given out as an event.

A draft that does not `keep` only counts what is added, which is enough to judge how a stream ends.
"""

from io import StringIO
from typing import Any

from midstream.llm._calls import Calls, DraftCall
from midstream.llm._message import CarryOver
from midstream.llm._stencil import Sink
from midstream.llm._values import Json, mend_object, split_half
from midstream.llm.events import Events, OutputTextDelta, ReasoningDelta, RefusalDelta
from midstream.sse.compiling import mypyc_attr


@mypyc_attr(serializable=True)
class GrowingText(Sink):
    """Text that grows by deltas, in linear time and without keeping each delta."""

    def __init__(self, event: Any, choice: int, keep: bool) -> None:
        self.size = 0
        self.buffer = StringIO()
        self._event = event
        self._choice = choice
        self._keep = keep
        # A high surrogate that ended the last delta, and waits for its other half.
        self._half = ""

    def add(self, delta: str, events: Events) -> None:
        self.size += len(delta)
        if not self._keep:
            return
        if self._half or not delta.isascii():
            delta, self._half = split_half(self._half + delta)
        if delta:
            self.buffer.write(delta)
            events.append(self._event(delta, self._choice))

    def flush(self, events: Events) -> None:
        """Give up waiting for the other half of a character."""
        if self._half:
            self._half = ""
            self.buffer.write("\ufffd")
            events.append(self._event("\ufffd", self._choice))

    def text(self) -> str:
        return self.buffer.getvalue()


@mypyc_attr(serializable=True)
class Piece:
    """A block, item or part in the provider's own form, whose members may grow by deltas."""

    def __init__(self, data: Json, keep: bool, call: DraftCall | None = None) -> None:
        self.kind = data.get("type")
        self.call = call
        self._keep = keep
        self._data = dict(data) if keep else {}
        self._texts: dict[str, StringIO] = {}
        self._lists: dict[str, list[Any]] = {}

    def get(self, name: str) -> Any:
        return self._data.get(name)

    def set(self, name: str, value: Any) -> None:
        if self._keep:
            self._data[name] = value
            self._texts.pop(name, None)

    def write(self, name: str, text: str) -> None:
        """Add to a member that is text."""
        if self._keep:
            self.buffer(name).write(text)

    def buffer(self, name: str) -> StringIO:
        """What holds a member that is text, until it is set or taken."""
        buffer = self._texts.get(name)
        if buffer is None:
            buffer = self._texts[name] = StringIO()
            start = self._data.get(name)
            buffer.write(start if type(start) is str else "")
        return buffer

    def take(self, name: str) -> str:
        """Remove a member that `write` has made, and return it."""
        buffer = self._texts.pop(name, None)
        return "" if buffer is None else buffer.getvalue()

    def append(self, name: str, items: list[Any]) -> None:
        """Add to a member that is an array."""
        if self._keep:
            if name not in self._lists:
                start = self._data.get(name)
                self._lists[name] = list(start) if type(start) is list else []
            self._lists[name].extend(items)

    def snapshot(self) -> Json:
        value = dict(self._data)
        for name, buffer in self._texts.items():
            value[name] = buffer.getvalue()
        for name, items in self._lists.items():
            value[name] = [item.snapshot() if type(item) is Piece else item for item in items]
        return value


@mypyc_attr(serializable=True)
class Choice:
    """One of the answers that a request asked for; usually the only one."""

    def __init__(self, index: int, keep: bool) -> None:
        self.index = index
        self.text = GrowingText(OutputTextDelta, index, keep)
        self.reasoning = GrowingText(ReasoningDelta, index, keep)
        self.refusal = GrowingText(RefusalDelta, index, keep)
        self.calls = Calls(index)
        # The provider's last stop reason.
        self.stop: str | None = None
        # Whether the model waits for a tool of the caller's that is no function.
        self.awaits_tool = False
        # The pieces of the next turn, as an ordered set: a provider may withdraw one.
        self.pieces: dict[Piece, None] = {}
        # Those of `Message.carry_over`, with how much text and how many calls came before each.
        self._carried: dict[Piece, tuple[int, int]] = {}
        self._keep = keep
        self._other_growth = 0
        self._stopped_at = -1

    def extent(self) -> int:
        """A number that rises whenever anything is added to the answer."""
        texts = self.text.size + self.reasoning.size + self.refusal.size
        return texts + self.calls.growth + self._other_growth

    def grow(self) -> None:
        """Note that the answer goes on, by something other than text or a call."""
        self._other_growth += 1

    def set_stop(self, reason: str) -> None:
        self.stop, self._stopped_at = reason, self.extent()

    def has_stopped(self) -> bool:
        """A stop reason can come in mid-answer, so it only holds until more content does."""
        return self._stopped_at == self.extent()

    def is_empty(self) -> bool:
        return self.extent() == self._other_growth

    def add_piece(self, data: Json, call: DraftCall | None = None) -> Piece:
        piece = Piece(data, self._keep, call)
        if self._keep:
            self.pieces[piece] = None
        return piece

    def carry(self, piece: Piece) -> None:
        if self._keep:
            self._carried[piece] = self.text.buffer.tell(), len(self.calls.listed)

    def withdraw(self, piece: Piece) -> None:
        self.pieces.pop(piece, None)
        self._carried.pop(piece, None)

    def turn_pieces(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.call is None or piece.call.is_in_turn()]

    def carry_over(self) -> list[CarryOver]:
        carried = []
        for piece, (text_offset, call_offset) in self._carried.items():
            data = mend_object(piece.snapshot())
            if piece.call is None:
                carried.append(CarryOver(data, text_offset, call_offset))
            elif (position := piece.call.standing().position) >= 0:
                carried.append(CarryOver(data, text_offset, position, on_call=True))
        return carried

    def flush(self, events: Events) -> None:
        for text in (self.reasoning, self.text, self.refusal):
            text.flush(events)
        self.calls.flush(events)
