"""One choice of a Chat Completions stream: its deltas, and the message that they add up to."""

from collections.abc import Callable
from typing import Any, Final

from midstream.llm._calls import DraftCall
from midstream.llm._chat_calls import CallSorter
from midstream.llm._dialect import Dialect
from midstream.llm._draft import Choice, Piece
from midstream.llm._shapes import ChatDelta
from midstream.llm._stencil import Sink
from midstream.llm._values import (
    Json,
    as_integer,
    as_label,
    as_object,
    as_objects,
    expect_object,
    expect_objects,
    holds_more,
)
from midstream.llm.events import Events
from midstream.sse.compiling import mypyc_attr

_DELTA_MEMBERS: Final = frozenset(ChatDelta.__struct_fields__)
_CALL_MEMBERS: Final = ("index", "id", "type", "function", "custom")
_CARRIED_MEMBERS: Final = (
    "extra_content",
    "reasoning_opaque",
    "encrypted_content",
    "thinking_blocks",
)
_REASONING_MEMBERS: Final = ("reasoning_content", "reasoning")
_TEXT_PARTS: Final = (None, "text", "output_text")


@mypyc_attr(serializable=True)
class ChoiceReader:
    """Adds deltas to `choice`, and keeps their other members for the next turn."""

    def __init__(self, choice: Choice, keep: bool) -> None:
        self.choice = choice
        self.native_stop = ""
        # The text of the latest `message` that came before the end, with no delta beside it.
        self.skipped_text = ""
        self._keep = keep
        self._sorter = CallSorter(choice.calls)
        self._members = Piece({}, keep)
        # The names under which reasoning came, as an ordered set.
        self._reasoning_names: dict[str, None] = {}
        # The latest entry of each array whose entries come in pieces.
        self._entries: dict[str, Piece] = {}
        # The content parts that are not text, each with how much text came before it.
        self._parts: list[tuple[int, Piece]] = []
        # The calls of custom tools by index, each with how many function calls came before it.
        self._custom: dict[int | None, tuple[int, str, Piece]] = {}
        self._has_legacy_call = False

    def read_plain(self, delta: ChatDelta, events: Events) -> bool:
        """Return whether the delta holds anything."""
        content, calls, details = delta.content, delta.tool_calls, delta.reasoning_details
        first, second = delta.reasoning_content, delta.reasoning
        if first or second or details:
            self._read_reasoning(first or "", second or "", details, events)
        elif not (content or calls):
            return False
        if content:
            self.choice.text.add(content, events)
        if calls:
            for call in calls:
                function = call.function
                name, arguments = function.name or "", function.arguments or ""
                self._sorter.read(call.index, call.id or "", name, arguments, events)
        return True

    def sink_for(self, delta: ChatDelta) -> Sink | None:
        """Where the text of a plain delta went, if it held nothing else."""
        has_reasoning, calls = bool(delta.reasoning_content or delta.reasoning), delta.tool_calls
        if delta.reasoning_details or (calls and (has_reasoning or delta.content)):
            return None
        if not calls:
            return self.choice.reasoning if has_reasoning else self.choice.text
        call = calls[0]
        is_bare = len(calls) == 1 and not (call.id or call.function.name)
        return self._sorter.sink_for(call.index) if is_bare and call.function.arguments else None

    def read(self, delta: Json, answer: Dialect, events: Events) -> bool:
        """Read any delta. Return whether it holds anything that no event gives."""
        text_of = answer.text_of
        first = _join_parts(delta.get("reasoning_content"), text_of)
        second = _join_parts(delta.get("reasoning"), text_of)
        self._read_reasoning(first, second, delta.get("reasoning_details"), events)
        unmodelled = False
        for part in _as_parts(delta.get("content")):
            unmodelled |= self._read_part(part, text_of, events)
        if refusal := delta.get("refusal"):
            self.choice.refusal.add(text_of(refusal), events)
        calls = expect_objects(delta.get("tool_calls"))
        if not calls and delta.get("function_call"):
            calls, self._has_legacy_call = [{"index": 0, "function": delta["function_call"]}], True
        for call in calls:
            unmodelled |= self._read_call(call, answer, events)
        if not holds_more(delta, _DELTA_MEMBERS):
            return unmodelled
        self._keep_members(delta)
        return True

    def _read_reasoning(self, first: str, second: str, details: Any, events: Events) -> None:
        """The members for reasoning repeat one another, so only the first with text counts."""
        if first:
            self._reasoning_names["reasoning_content"] = None
        if second:
            self._reasoning_names["reasoning"] = None
        text_of_details = self._keep_entries("reasoning_details", details) if details else ""
        self.choice.reasoning.add(first or second or text_of_details, events)

    def _read_part(self, part: Json, text_of: Callable[[Any], str], events: Events) -> bool:
        kind = part.get("type")
        if kind in _TEXT_PARTS:
            self.choice.text.add(text_of(part.get("text")), events)
            return False
        if kind == "refusal":
            self.choice.refusal.add(text_of(part.get("refusal")), events)
            return True
        if kind == "thinking":
            self.choice.reasoning.add(_join_parts(part.get("thinking"), text_of), events)
            if part.get("signature"):
                self.choice.carry(Piece(part, self._keep))
        if self._keep:
            self._keep_part(part, text_of)
        return True

    def _read_call(self, entry: Json, answer: Dialect, events: Events) -> bool:
        index, call_id = as_integer(entry.get("index")), as_label(entry.get("id"))
        function = expect_object(entry.get("function"))
        if entry.get("custom") and not function:
            self._keep_custom_call(index, call_id, as_object(entry["custom"]))
            return True
        name, arguments = as_label(function.get("name")), function.get("arguments")
        call = self._sorter.read(index, call_id, name, answer.fragment_of(arguments), events)
        if call and self._keep:
            call.members.update({k: v for k, v in entry.items() if v and k not in _CALL_MEMBERS})
            if extra := entry.get("extra_content"):
                self.choice.carry(Piece({"extra_content": extra}, True, call))
        return bool(entry.get("custom"))

    def _keep_custom_call(self, index: int | None, call_id: str, custom: Json) -> None:
        if index not in self._custom:
            piece = Piece({"name": "", "input": ""}, self._keep)
            self._custom[index] = len(self.choice.calls.listed), call_id, piece
        piece = self._custom[index][2]
        piece.set("name", as_label(custom.get("name")) or piece.get("name"))
        if type(text := custom.get("input")) is str:
            piece.write("input", text)
        self.choice.awaits_tool = True
        self.choice.grow()

    def _keep_part(self, part: Json, text_of: Callable[[Any], str]) -> None:
        offset = self.choice.text.buffer.tell()
        if part.get("type") != "thinking":
            self._parts.append((offset, Piece(part, True)))
            return
        last = self._parts[-1][1] if self._parts and self._parts[-1][0] == offset else None
        if last is None or last.kind != "thinking" or last.get("signature"):
            last = Piece({"type": "thinking"}, True)
            self._parts.append((offset, last))
        last.write("text", _join_parts(part.get("thinking"), text_of))
        for name, value in part.items():
            if value and name != "text":
                last.set(name, value)

    def _keep_members(self, delta: Json) -> None:
        if carried := {name: delta[name] for name in _CARRIED_MEMBERS if delta.get(name)}:
            self.choice.carry(Piece(carried, self._keep))
        for name, value in delta.items():
            if not value or name in _DELTA_MEMBERS:
                continue
            if name == "thinking_blocks":
                self._keep_entries(name, value)
            elif name == "audio":
                # A request refers to earlier audio by its id alone.
                if audio_id := as_object(value).get("id"):
                    self._members.set(name, {"id": audio_id})
            elif type(value) is list:
                self._members.append(name, value)
            elif type(value) is str and name != "name":
                self._members.write(name, value)
            else:
                self._members.set(name, value)

    def _keep_entries(self, member: str, fragments: Any) -> str:
        """Merge the pieces of an array's entries into those to send back; return their text."""
        texts = []
        for fragment in as_objects(fragments):
            entry = self._entries.get(member)
            if entry is None or not _continues(entry, fragment):
                entry = self._entries[member] = Piece({}, self._keep)
                self._members.append(member, [entry])
                if member == "reasoning_details":
                    self.choice.carry(entry)
            for name, value in fragment.items():
                if name in ("text", "summary", "thinking") and type(value) is str:
                    entry.write(name, value)
                    texts.append(value)
                elif value or entry.get(name) is None:
                    entry.set(name, value)
        return "".join(texts)

    def message(self) -> Json:
        """The assistant's message, as a request takes it."""
        choice = self.choice
        calls = self._tool_calls()
        refusal = choice.refusal.text()
        content = self._content() or (None if calls or refusal else "")
        message = {"role": "assistant", "content": content, **self._members.snapshot()}
        message.update(dict.fromkeys(self._reasoning_names, choice.reasoning.text()))
        if refusal:
            message["refusal"] = refusal
        if self._has_legacy_call and len(calls) == 1 and "function" in calls[0]:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _content(self) -> str | list[Json]:
        text = self.choice.text.text()
        if not self._parts:
            return text
        parts, start = [], 0
        for offset, piece in self._parts:
            if offset > start:
                parts.append({"type": "text", "text": text[start:offset]})
            parts.append(_finish_part(piece.snapshot()))
            start = offset
        return [*parts, {"type": "text", "text": text[start:]}] if start < len(text) else parts

    def _tool_calls(self) -> list[Json]:
        placed: list[tuple[int, Json]] = [
            (position, {"id": call_id, "type": "custom", "custom": piece.snapshot()})
            for position, call_id, piece in self._custom.values()
        ]
        placed += [(call.position, _function_call(call)) for call in self.choice.calls.listed]
        return [call for _, call in sorted(placed, key=lambda pair: pair[0])]


def _function_call(call: DraftCall) -> Json:
    function = {"name": call.name.text(), "arguments": call.arguments.text()}
    return {"id": call.id, "type": "function", "function": function, **call.members}


def _finish_part(part: Json) -> Json:
    """Put a thinking part's joined text where its pieces had theirs."""
    if part.get("type") == "thinking":
        text = part.pop("text")
        is_nested = type(part.get("thinking")) is list
        part["thinking"] = [{"type": "text", "text": text}] if is_nested else text
    return part


def _as_parts(content: Any) -> list[Json]:
    """Content is a string, a part, or a list of either."""
    if content is None or content == "":
        return []
    parts = content if type(content) is list else [content]
    return [part if type(part) is dict else {"text": part} for part in parts]


def _join_parts(content: Any, text_of: Callable[[Any], str]) -> str:
    if content is None or content is False:
        return ""
    return "".join([text_of(part.get("text")) for part in _as_parts(content)])


def _continues(entry: Piece, fragment: Json) -> bool:
    """Whether a piece of an array belongs to the entry before it."""
    has_text = fragment.get("text") or fragment.get("thinking")
    if "data" in fragment or (entry.get("signature") and has_text):
        return False
    return all(entry.get(name) == fragment.get(name) for name in ("type", "index"))
