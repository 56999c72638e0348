"""The output items of one response: its tool calls, its unstreamed text, and the next turn."""

from typing import Final

from midstream.llm._calls import CallState, DraftCall
from midstream.llm._draft import Choice, GrowingText, Piece
from midstream.llm._stencil import Sink
from midstream.llm._values import Json, as_arguments, as_label, as_objects, as_text
from midstream.llm.events import Events
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import mend_text

_FUNCTION_CALL: Final = "function_call"
_CUSTOM_CALL: Final = "custom_tool_call"
# The caller runs these, unless the response has their output too.
_CALLERS_TOOLS: Final = (
    _CUSTOM_CALL,
    *("shell_call", "local_shell_call", "apply_patch_call", "computer_call"),
)


@mypyc_attr(serializable=True)
class Output:
    """Follows the items of a response into `choice`."""

    def __init__(self, choice: Choice, keep: bool) -> None:
        self.unstreamed = UnstreamedText(choice)
        self._choice = choice
        self._keep = keep
        self._by_index: dict[int | None, DraftCall] = {}
        self._by_item_id: dict[str, DraftCall] = {}
        self._item_ids: dict[DraftCall, str] = {}
        self._by_call_id: dict[str, DraftCall] = {}
        # The calls whose arguments the provider has yet to state in full, and the finished items.
        self._unstated: set[DraftCall] = set()
        self._closed: set[DraftCall] = set()
        self._kinds_closed: set[str] = set()
        # The finished items and the calls, each with its output index.
        self._items: dict[Piece | DraftCall, tuple[int, Piece]] = {}
        # The call ids of the tools that wait for the caller: custom ones, and the others.
        self._awaited_custom: set[str] = set()
        self._awaited: set[str] = set()

    def open_item(self, index: int | None, item: Json, events: Events) -> bool:
        """Return whether the item is a function call."""
        if item.get("type") != _FUNCTION_CALL:
            self._choice.grow()
            self.unstreamed.open_item(index)
            return False
        known = self._by_index.get(index)
        if known is None or known in self._closed or known.id != item.get("call_id"):
            call = self._new_call(index, item, events)
            call.initial = mend_text(as_arguments(item.get("arguments")))
        return True

    def add_arguments(self, index: int | None, item_id: str, fragment: str, events: Events) -> None:
        calls = self._choice.calls
        call = self._find(index, item_id) or self._drifted(index, {"id": item_id}, events)
        if item_id not in self._by_item_id:
            call = calls.meant(call, fragment)
        calls.extend(call, fragment, events)

    def sink_for(self, index: int | None, item_id: str) -> Sink | None:
        return self._choice.calls.sink_for(self._find(index, item_id))

    def end_arguments(self, index: int | None, event: Json, events: Events) -> None:
        """The call is not done yet, since its finished item has the last word."""
        item = event | {"id": event.get("item_id")}
        call = self._find(index, as_label(item["id"])) or self._drifted(index, item, events)
        self._restate(call, item, events)

    def close_item(self, index: int | None, item: Json, events: Events) -> None:
        kind = as_label(item.get("type"))
        self._kinds_closed.add(kind)
        if kind == _FUNCTION_CALL:
            call = self._find(index, as_label(item.get("id")))
            call_id, latest = as_label(item.get("call_id")), self._choice.calls.latest
            if call is None and latest in self._item_ids and latest and latest.id == call_id != "":
                call = latest
            if call is None or (call in self._closed and call_id != call.id):
                call = self._new_call(index, item, events)
            self._close_call(call, item, events)
            return
        if kind in ("message", "reasoning"):
            self.unstreamed.close_item(index, item, events)
        self._follow_tools(kind, item)
        if item and self._keep:
            piece = Piece(item, True)
            self._items[piece] = len(self._items) if index is None else index, piece
            if kind != "message":
                self._choice.carry(piece)

    def close(self, output: list[Json], events: Events) -> None:
        """Read the last event's items. Some servers give them only there, and others not there."""
        streamed = frozenset(self._kinds_closed)
        unseen = sum(item.get("type") == _FUNCTION_CALL for item in output) - len(self._item_ids)
        for index, item in enumerate(output):
            kind = as_label(item.get("type"))
            call_id = as_label(item.get("call_id"))
            call = self._by_call_id.get(call_id) if kind == _FUNCTION_CALL else None
            if call and len(self._by_call_id) == len(self._item_ids):
                if call.is_pending():
                    self._close_call(call, item, events)
            elif kind not in streamed:
                self.close_item(index, item, events)
            elif kind == _FUNCTION_CALL and unseen > 0 and not call:
                self._close_call(self._new_call(index, item, events), item, events)

    def have_calls_ended(self) -> bool:
        return not self._unstated

    def items(self) -> list[Json]:
        """The finished items, in the provider's order."""
        items = []
        for _, piece in sorted(self._items.values(), key=lambda pair: pair[0]):
            call = piece.call
            if call is None:
                items.append(piece.snapshot())
            elif call.is_in_turn() and (call in self._closed or call.state is CallState.DONE):
                items.append(piece.snapshot() | {"arguments": call.arguments.text()})
        return items

    def _find(self, index: int | None, item_id: str) -> DraftCall | None:
        """Some servers change an item's id from event to event, and others its index."""
        by_index, by_item_id = self._by_index.get(index), self._by_item_id.get(item_id)
        if by_index and by_item_id and self._item_ids[by_index] != item_id:
            return by_item_id
        return by_index or by_item_id

    def _drifted(self, index: int | None, item: Json, events: Events) -> DraftCall:
        """The call for arguments that name none: the latest if it is unfinished, or a new one."""
        latest = self._by_index.get(None)
        if latest and latest.is_pending() and latest.arguments.wants_more():
            return latest
        labels = {name: item[name] for name in ("id", "call_id", "name") if item.get(name)}
        like = None if "name" in labels else latest
        return self._new_call(index, {"type": _FUNCTION_CALL, **labels}, events, like)

    def _new_call(
        self, index: int | None, item: Json, events: Events, like: DraftCall | None = None
    ) -> DraftCall:
        labels = [as_label(item.get(name)) for name in ("call_id", "name", "namespace")]
        call = self._choice.calls.begin(labels[0], labels[1], labels[2], like)
        self._choice.calls.announce(call, events)
        self._by_index[index] = self._by_index[None] = call
        self._by_call_id[call.id] = call
        self._unstated.add(call)
        self._item_ids[call] = item_id = as_label(item.get("id"))
        if item_id:
            self._by_item_id[item_id] = call
        place = len(self._items) if index is None else index
        self._items[call] = place, Piece(item, self._keep, call)
        return call

    def _restate(self, call: DraftCall, item: Json, events: Events) -> None:
        self._unstated.discard(call)
        self._choice.calls.restate(call, mend_text(as_arguments(item.get("arguments"))), events)

    def _close_call(self, call: DraftCall, item: Json, events: Events) -> None:
        self._closed.add(call)
        self._by_call_id.pop(call.id, None)
        call.id = as_label(item.get("call_id")) or call.id
        self._by_call_id[call.id] = call
        call.namespace = as_label(item.get("namespace")) or call.namespace
        if name := as_label(item.get("name")):
            call.name.replace(name)
        place, opened = self._items[call]
        self._items[call] = place, Piece(opened.snapshot() | item, self._keep, call)
        self._restate(call, item, events)
        if item.get("status") == "incomplete":
            call.empty_is_meant = False
        elif item.get("status") == "completed" and call.arguments.size:
            call.empty_is_meant = True
        self._choice.calls.end(call, events)

    def _follow_tools(self, kind: str, item: Json) -> None:
        call_id = as_label(item.get("call_id"))
        if kind in _CALLERS_TOOLS or (kind.endswith("_call") and item.get("execution") == "client"):
            (self._awaited_custom if kind == _CUSTOM_CALL else self._awaited).add(call_id)
        elif kind.endswith("_output"):
            self._awaited.discard(call_id)
            self._awaited_custom.discard(call_id)
        elif kind == "message":
            # xAI streams the searches that it runs itself as custom calls, and then answers.
            self._awaited_custom.clear()
        self._choice.awaits_tool = bool(self._awaited or self._awaited_custom)


@mypyc_attr(serializable=True)
class UnstreamedText:
    """Takes text from the events that close a part or an item, if no delta brought it before."""

    def __init__(self, choice: Choice) -> None:
        self._texts = {
            "output_text": choice.text,
            "refusal": choice.refusal,
            "reasoning_text": choice.reasoning,
            "summary_text": choice.reasoning,
        }
        self._taken = {text: text.size for text in self._texts.values()}
        # How much had been streamed when the last item closed, and so before each open item.
        self._settled = dict.fromkeys(self._taken, 0)
        self._before: dict[int | None, dict[GrowingText, int]] = {}
        self._taken_from: set[tuple[int | None, GrowingText]] = set()

    def open_item(self, index: int | None) -> None:
        self._before[index] = self._settled

    def read_part(self, index: int | None, part: Json, events: Events) -> None:
        text = self._texts.get(as_label(part.get("type")))
        if text is None or text.size - self._taken[text] > self._before.get(index, {}).get(text, 0):
            return
        length = text.size
        text.add(as_text(part.get("text") or part.get("refusal")), events)
        self._taken[text] += text.size - length
        self._taken_from.add((index, text))

    def close_item(self, index: int | None, item: Json, events: Events) -> None:
        parts = as_objects(item.get("summary")) + as_objects(item.get("content"))
        if item["type"] == "reasoning":  # LiteLLM calls its text `output_text`.
            retyped = {"type": "reasoning_text"}
            parts = [p | retyped if p.get("type") == "output_text" else p for p in parts]
        for part in [part for part in parts if not self._was_taken(index, part)]:
            self.read_part(index, part, events)
        self._settled = {text: text.size - taken for text, taken in self._taken.items()}

    def _was_taken(self, index: int | None, part: Json) -> bool:
        return (index, self._texts.get(as_label(part.get("type")))) in self._taken_from
