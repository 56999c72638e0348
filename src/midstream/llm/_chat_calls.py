"""Work out which tool call a fragment in a Chat Completions chunk belongs to."""

import re
from collections import defaultdict
from typing import Any

from msgspec import Struct

from midstream.llm._draft import Call, Choice, Text
from midstream.llm._values import as_arguments, as_integer, as_label
from midstream.llm.events import Events


class FunctionDelta(Struct, gc=False):
    name: Any = None
    arguments: Any = None


class CallDelta(Struct, gc=False):
    index: Any = None
    id: Any = None
    function: FunctionDelta | None = None
    extra_content: Any = None


class PlainCallDelta(CallDelta):
    """A fragment that is not of a custom tool's call."""

    custom: None = None


_NO_FUNCTION = FunctionDelta()
_find_marks = re.compile(r'\\.?|["{}]', re.DOTALL).findall


class CallSorter:
    """Sorts the fragments of one choice's calls by index, and by id and name where that fails."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        # The key `None` holds the latest call, which is the one meant where there is no index.
        self._by_index: dict[int | None, Call] = {}
        self._by_id: dict[tuple[int | None, str], Call] = {}
        self._nesting: defaultdict[Call, _Nesting] = defaultdict(_Nesting)

    def read(self, entry: CallDelta, events: Events) -> None:
        function = entry.function or _NO_FUNCTION
        index, arguments = entry.index, function.arguments
        if type(index) is not int:
            index = as_integer(index)
        if type(arguments) is not str:
            arguments = as_arguments(arguments)
        call = self._by_index.get(index)
        if call is None or entry.id or function.name or not call.name:
            call_id, name = as_label(entry.id), as_label(function.name)
            if not (call or call_id or name or arguments):
                return
            call = self._by_id.get((index, call_id)) or call
            if call and call_id == call.id != "" and self._repeats(call, name, arguments):
                return
            if call is None or self._starts_another(call, index, call_id, name, arguments):
                call = self._choice.new_call()
            self._label(call, index, call_id, name)
            if call.name or arguments:
                call.announce(events)
        if arguments:
            call.arguments.add(arguments, events)
        if entry.extra_content:
            self._choice.carry({"extra_content": entry.extra_content}, on=call)

    def _label(self, call: Call, index: int | None, call_id: str, name: str) -> None:
        if call_id and not call.id:
            call.id = call_id
            self._by_id[index, call_id] = self._by_id[None, call_id] = call
        if name and name != call.name and not call.arguments:
            # A name may come in pieces, or be sent again as it grows.
            call.name = name if name.startswith(call.name) else call.name + name
        call.name = call.name or name
        self._by_index[index] = self._by_index[None] = call

    def _repeats(self, call: Call, name: str, arguments: str) -> bool:
        """Whether a fragment is all of `call` once more, as some servers send it at the end."""
        same = name == call.name and len(arguments) == len(call.arguments)
        return same and arguments == str(call.arguments) and self._is_whole(call)

    def _starts_another(
        self, call: Call, index: int | None, call_id: str, name: str, arguments: str
    ) -> bool:
        """Whether a fragment that has the index or the id of `call` is a new call all the same."""
        opens_object = arguments.lstrip().startswith("{")
        if call_id and call.id and call_id != call.id:
            # A few servers make up a new id for every fragment, but those fragments have no name.
            return bool(name) or ((opens_object or not arguments) and self._is_whole(call))
        if not name or not call.name:
            return False
        unplaced = index is None and not call_id
        if name != call.name:
            return unplaced or bool(call.arguments)
        return (opens_object or (unplaced and not arguments)) and self._is_whole(call)

    def _is_whole(self, call: Call) -> bool:
        return self._nesting[call].is_closed(call.arguments)


class _Nesting:
    """Follows the braces of growing JSON. To parse it anew each time would take quadratic time."""

    def __init__(self) -> None:
        self._offset = 0
        self._depth = 0
        self._in_string = False
        self._opened = False

    def is_closed(self, json: Text) -> bool:
        """Whether the object that `json` opened has been closed."""
        fresh = json.since(self._offset)
        self._offset += len(fresh)
        for mark in _find_marks(fresh):
            if mark == "\\":
                self._offset -= 1  # What it escapes is yet to come.
            elif mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                self._opened = True
        return self._opened and self._depth == 0
