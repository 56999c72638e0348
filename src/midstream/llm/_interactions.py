"""Google's Interactions API. Its first version had `content` events where there now are steps."""

from collections.abc import Mapping
from typing import ClassVar, Final

import msgspec

from midstream.llm._arguments import to_object
from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice, Piece
from midstream.llm._message import StopReason
from midstream.llm._shapes import decode_step_delta
from midstream.llm._values import (
    Json,
    as_arguments,
    as_integer,
    as_label,
    as_object,
    as_objects,
    expect_object,
    expect_objects,
    holds_more,
)
from midstream.llm.events import Events, ResponseFailed
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import find_message

_CREATED: Final = ("interaction.created", "interaction.start")
_COMPLETED: Final = ("interaction.completed", "interaction.complete")
_OUTPUT: Final = "model_output"
_THOUGHT: Final = "thought"
_CALL: Final = "function_call"
_CONTENT_KINDS: Final = ("text", "image", "audio", "video", "document")
# The request's own steps, which the stream of a stored interaction repeats.
_INPUTS: Final = ("user_input", "system_input")
_STEPS_WITH_TEXT: Final = (_OUTPUT, _THOUGHT, *_INPUTS)
_TEXT_MEMBERS: Final = frozenset({"type", "text"})


@mypyc_attr(serializable=True)
class Step:
    """A step of the turn, and the text in it that deltas are adding to."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        self.open_text: Piece | None = None


class Interactions(Dialect):
    stop_reasons: ClassVar[Mapping[str, StopReason]] = {
        "completed": StopReason.STOP,
        "requires_action": StopReason.TOOL_USE,
        **dict.fromkeys(
            ["incomplete", "budget_exceeded", "requires_continuation"], StopReason.LENGTH
        ),
    }
    counts = (
        ("total_input_tokens",),
        ("total_output_tokens",),
        ("total_cached_tokens",),
        ("total_thought_tokens",),
    )

    def __init__(self, keep: bool = True) -> None:
        super().__init__(keep)
        self._steps: dict[int | None, Step] = {}

    @staticmethod
    def recognises(value: Json) -> bool:
        return as_label(value.get("event_type")).startswith(("interaction.", "step.", "content."))

    @staticmethod
    def has_signature(value: Json) -> bool:
        return value.get("event_type") in _CREATED and type(value.get("interaction")) is dict

    def read(self, payload: bytes, events: Events) -> None:
        try:
            event = decode_step_delta(payload)
        except msgspec.DecodeError:
            self.read_any(payload, events)
            return
        self._add_text(self._step_for(event.index, _OUTPUT), event.delta.text, events)

    def read_own(self, value: Json, events: Events) -> None:
        kind, index = value["event_type"], as_integer(value.get("index"))
        interaction = as_object(value.get("interaction"))
        self.add_usage(value.get("usage") or as_object(value.get("metadata")).get("total_usage"))
        unmodelled = False
        if kind in _CREATED:
            if self.begin(interaction, events):
                self._steps.clear()
        elif kind in ("step.start", "content.start"):
            step = expect_object(value.get("step") or value.get("content"))
            unmodelled = self._open(index, step, events)
        elif kind in ("step.delta", "content.delta"):
            unmodelled = self._read_delta(index, expect_object(value.get("delta")), events)
        elif kind in ("step.stop", "content.stop"):
            if index in self._steps and (call := self._steps[index].piece.call):
                self.first.calls.end(call, events)
        elif kind in _COMPLETED:
            self.pass_on(kind, events)
            self._complete(interaction, events)
        else:
            self.pass_on(kind, events)
            self._check_status(value, events)
        if unmodelled:
            self.pass_on(kind, events)

    def _complete(self, interaction: Json, events: Events) -> None:
        self.id = self.id or as_label(interaction.get("id")) or None
        self.model = as_label(interaction.get("model")) or self.model
        self.add_usage(interaction.get("usage"))
        if not self._steps:
            for index, step in enumerate(as_objects(interaction.get("steps"))):
                self._open(index, step, events)
        if status := as_label(interaction.get("status")):
            self.first.set_stop(status)
        self._check_status(interaction, events)
        self.mark_end(events)

    def _check_status(self, value: Json, events: Events) -> None:
        if (status := value.get("status")) in ("failed", "cancelled") and self.error is None:
            self.error = find_message(value) or f"the interaction ended as {status}"
            events.append(ResponseFailed(self.error))

    def _open(self, index: int | None, data: Json, events: Events) -> bool:
        """Return whether the step holds anything that no event gives."""
        kind = data.get("type")
        self.first.grow()
        self._steps.pop(index, None)
        if kind in _CONTENT_KINDS:
            step = self._step_for(index, _OUTPUT)
            return len(data) > 1 and self._add_content(step, data, events)
        if kind == _CALL:
            if data.get("name"):
                self._open_call(index, data, events)
            return False
        if kind in _INPUTS or not data:
            self._steps[index] = Step(Piece({"type": kind}, False))
            return bool(data)
        if kind not in (_OUTPUT, _THOUGHT):
            self._add_step(index, data)
            return True
        member = "summary" if kind == _THOUGHT else "content"
        step = self._add_step(index, {k: v for k, v in data.items() if k != member})
        contents = expect_objects(data.get(member))
        unmodelled = [self._add_content(step, content, events) for content in contents]
        if error := data.get("error"):
            self.fail(find_message(error) or "the model's output ended with an error", events)
        return any(unmodelled)

    def _open_call(self, index: int | None, data: Json, events: Events) -> None:
        call = self.first.calls.begin(as_label(data.get("id")), as_label(data.get("name")))
        call.initial = as_arguments(data.get("arguments")) or "{}"
        self.first.calls.announce(call, events)
        self._steps[index] = Step(self.first.add_piece(data, call))

    def _add_step(self, index: int | None, data: Json) -> Step:
        step = self._steps[index] = Step(self.first.add_piece(data))
        if data.get("type") != _OUTPUT:
            self.first.carry(step.piece)
        return step

    def _step_for(self, index: int | None, kind: str) -> Step:
        """The step for a delta that belongs in one of this kind, which may lack its start."""
        step = self._steps.get(index)
        if step and step.piece.kind in _STEPS_WITH_TEXT:
            return step
        return self._add_step(index, {"type": kind})

    def _read_delta(self, index: int | None, delta: Json, events: Events) -> bool:
        """Return whether the delta holds anything that no event gives."""
        kind, step = delta.get("type"), self._steps.get(index)
        if kind in _CONTENT_KINDS or (kind is None and "text" in delta):
            return self._add_content(self._step_for(index, _OUTPUT), delta, events)
        if kind == "thought_summary":
            content = expect_object(delta.get("content"))
            return self._add_content(self._step_for(index, _THOUGHT), content, events)
        if kind == _CALL:
            self._open_call(index, delta, events)
            return False
        if kind == "arguments_delta" and not (step and step.piece.kind == "mcp_server_tool_call"):
            self._add_arguments(step, self.fragment_of(delta.get("arguments")), events)
            return False
        if kind == "thought_signature":
            step = step or self._step_for(index, _THOUGHT)
        if step and kind == "text_annotation_delta":
            if step.open_text:
                step.open_text.append("annotations", as_objects(delta.get("annotations")))
        elif step:
            _update(step.piece, delta)
        return kind != "thought_signature"

    def _add_arguments(self, step: Step | None, fragment: str, events: Events) -> None:
        calls = self.first.calls
        if step and step.piece.call:
            calls.extend(calls.meant(step.piece.call, fragment), fragment, events)
        elif fragment:
            calls.extend(calls.unplaced(), fragment, events)

    def _add_content(self, step: Step, content: Json, events: Events) -> bool:
        """Return whether the content holds anything that no event gives."""
        if content.get("type") not in ("text", None):
            self.first.grow()
            step.open_text = None
            step.piece.append(_content_member(step), [content])
            return True
        self._add_text(step, self.text_of(content.get("text")), events)
        if step.open_text and content.get("annotations"):
            step.open_text.append("annotations", as_objects(content["annotations"]))
        return holds_more(content, _TEXT_MEMBERS)

    def _add_text(self, step: Step, text: str, events: Events) -> None:
        if step.piece.kind in _INPUTS or not text:
            return
        is_thought = step.piece.kind == _THOUGHT
        target = self.first.reasoning if is_thought else self.first.text
        target.add(text, events)
        if step.open_text is None:
            step.open_text = Piece({"type": "text"}, self.keep)
            step.piece.append(_content_member(step), [step.open_text])
        step.open_text.write("text", text)

    def turn(self, choice: Choice) -> list[Json]:
        steps = []
        for piece in choice.turn_pieces():
            step = piece.snapshot()
            if piece.call:
                step["arguments"] = to_object(piece.call.arguments.text() or piece.call.initial)
            elif type(step.get("arguments")) is str:
                step["arguments"] = to_object(step["arguments"])
            steps.append(step)
        return steps


def _content_member(step: Step) -> str:
    return "summary" if step.piece.kind == _THOUGHT else "content"


def _update(step: Piece, delta: Json) -> None:
    """Apply a delta that gives members of its step."""
    for name, value in delta.items():
        if name == "arguments" and type(value) is str:
            step.write(name, value)
        elif name != "type" and value is not None:
            step.set(name, value)
