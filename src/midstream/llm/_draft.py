"""An answer under construction. Whatever is added to it is also given out as an event."""

from collections import defaultdict
from io import StringIO
from typing import Any

from midstream.llm._message import CarryOver, InferenceMetadata, Message, ToolCall
from midstream.llm._values import Json, mend, mend_object
from midstream.llm.events import (
    Events,
    FunctionCallArgumentsDelta,
    FunctionCallArgumentsDone,
    FunctionCallStarted,
    OutputTextDelta,
    ReasoningDelta,
    RefusalDelta,
)


class Text:
    """Text that grows by deltas, in linear time and without keeping each delta."""

    __slots__ = ("_call", "_choice", "_event", "buffer", "half")

    def __init__(self, event: Any, choice: int, call: int | None = None) -> None:
        self.buffer = StringIO()
        self._event = event
        self._choice = choice
        self._call = call
        # A high surrogate that ended the last delta, and waits for its other half.
        self.half = ""

    def __len__(self) -> int:
        return self.buffer.tell()

    def __str__(self) -> str:
        return self.buffer.getvalue()

    def add(self, delta: str, events: Events) -> None:
        if self.half or not delta.isascii():
            delta = self._whole_characters(delta)
        if not delta:
            return
        self.buffer.write(delta)
        event = self._event
        if self._call is None:
            events.append(event(delta, self._choice))
        else:
            events.append(event(delta, self._call, self._choice))

    def flush(self, events: Events) -> None:
        """Give up waiting for the other half of a character."""
        if self.half:
            self.half = ""
            self.add("\ufffd", events)

    def since(self, offset: int) -> str:
        self.buffer.seek(offset)
        return self.buffer.read()

    def replace(self, text: str) -> None:
        self.buffer = StringIO()
        self.buffer.write(text)

    def _whole_characters(self, delta: str) -> str:
        if not self.half and delta.isprintable():
            return delta
        delta = self.half + delta
        self.half = delta[-1] if "\ud800" <= delta[-1] <= "\udbff" else ""
        return mend(delta.removesuffix(self.half))


class Call:
    """A tool call. It is announced once it has a name or arguments."""

    __slots__ = ("_announced", "_choice", "arguments", "done", "id", "name", "position")

    def __init__(self, position: int, choice: int) -> None:
        self.position = position
        self.id = ""
        self.name = ""
        self.done = False
        self.arguments = Text(FunctionCallArgumentsDelta, choice, position)
        self._choice = choice
        self._announced = False

    def announce(self, events: Events) -> None:
        if not self._announced:
            self._announced = True
            events.append(FunctionCallStarted(self.id, self.name, self.position, self._choice))

    def close(self, events: Events) -> None:
        if not self.done:
            self.done = True
            self.announce(events)
            self.arguments.flush(events)
            arguments = str(self.arguments)
            events.append(FunctionCallArgumentsDone(arguments, self.position, self._choice))

    def snapshot(self) -> ToolCall:
        return ToolCall(self.id, self.name, str(self.arguments), self.done)


class Carried:
    """A piece to be sent back on the next turn, some of whose members may grow by deltas."""

    __slots__ = ("_place", "data", "growing")

    def __init__(self, data: Json, place: tuple[int, int, bool]) -> None:
        self.data = data
        self.growing: defaultdict[str, StringIO] = defaultdict(StringIO)
        self._place = place

    def snapshot(self) -> CarryOver:
        grown = {name: text.getvalue() for name, text in self.growing.items()}
        return CarryOver(mend_object(self.data | grown), *self._place)


class Choice:
    """One of the answers that a request asked for; usually the only one."""

    __slots__ = ("calls", "carried", "index", "open_calls", "reasoning", "refusal", "stop", "text")

    def __init__(self, index: int) -> None:
        self.index = index
        self.text = Text(OutputTextDelta, index)
        self.reasoning = Text(ReasoningDelta, index)
        self.refusal = Text(RefusalDelta, index)
        self.calls: list[Call] = []
        # Those since the last ending, as a stream may hold one response after another.
        self.open_calls: list[Call] = []
        # An ordered set, since a provider may withdraw a piece.
        self.carried: dict[Carried, None] = {}
        self.stop: str | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.calls or self.refusal or self.reasoning)

    def new_call(self, call_id: str = "", name: str = "") -> Call:
        call = Call(len(self.calls), self.index)
        call.id, call.name = call_id, name
        self.calls.append(call)
        self.open_calls.append(call)
        return call

    def carry(self, data: Json, on: Call | None = None) -> Carried:
        call_offset = len(self.calls) if on is None else on.position
        carried = Carried(data, (len(self.text), call_offset, on is not None))
        self.carried[carried] = None
        return carried

    def flush(self, events: Events) -> None:
        for text in (self.reasoning, self.text, self.refusal):
            if text.half:
                text.flush(events)
        for call in self.open_calls:
            call.arguments.flush(events)

    def close_calls(self, events: Events) -> None:
        for call in self.open_calls:
            call.close(events)

    def snapshot(self, metadata: InferenceMetadata, error: str | None, usage: Json) -> Message:
        return Message(
            text=str(self.text),
            reasoning=str(self.reasoning),
            refusal=str(self.refusal),
            tool_calls=[call.snapshot() for call in self.calls],
            metadata=metadata,
            error=error,
            carry_over=[carried.snapshot() for carried in self.carried],
            usage=mend_object(usage),
            choice=self.index,
        )
