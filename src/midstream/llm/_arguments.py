"""A tool call's arguments as they stream: whether they are whole, and what they were meant to be.

Arguments are JSON text in fragments, to be joined. Some servers send a `{}` first, send everything
again, or send all that they have so far each time. None of that shows while the fragments come,
since `{"a":` and then `{"a":1}}` is legitimate. So they are kept apart, and repaired at the end,
only if the plain join is not JSON and only if every fragment is accounted for by the result.
"""

import json
import re
from typing import Any, Final

from midstream.llm._values import Json, as_object
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import (
    DECODING_ERRORS,
    find_json_fault,
    is_json,
    json_or_none,
    to_payload,
)

_PLACEHOLDERS: Final = ("", "{}")
_MAX_PLACEHOLDER_LENGTH: Final = 16

_decode_next: Final = json.JSONDecoder().raw_decode
_SPACE: Final = re.compile(r"\s*")
_NESTING_MARK: Final = re.compile(r'\\.?|["{}]', re.DOTALL)
_STRING_OR_MARK: Final = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{},]', re.DOTALL)


@mypyc_attr(serializable=True)
class Fragments:
    """A string that grows. Comparing it with another takes the time of that other one."""

    def __init__(self) -> None:
        self.fragments: list[str] = []
        self.size = 0

    def add(self, fragment: str) -> None:
        self.fragments.append(fragment)
        self.size += len(fragment)

    def replace(self, text: str) -> None:
        self.fragments = [text] if text else []
        self.size = len(text)

    def text(self) -> str:
        return "".join(self.fragments)

    def equals(self, other: str) -> bool:
        return self.size == len(other) and self.text() == other

    def is_start_of(self, other: str) -> bool:
        return self.size <= len(other) and other.startswith(self.text())


class Arguments(Fragments):
    """The fragments of one call's arguments."""

    def __init__(self) -> None:
        super().__init__()
        # How far `is_closed` has followed the braces. To start anew would take quadratic time.
        self._followed = 0
        self._depth = 0
        self._opened = False
        self._in_string = False
        self._escape = ""

    def is_placeholder(self) -> bool:
        """Whether they are empty or `{}`, which may yet be followed by the real ones."""
        return self.size <= _MAX_PLACEHOLDER_LENGTH and is_placeholder(self.text())

    def is_closed(self) -> bool:
        """Whether the object that they opened has been closed."""
        fresh = self._escape + "".join(self.fragments[self._followed :])
        self._followed, self._escape = len(self.fragments), ""
        for match in _NESTING_MARK.finditer(fresh):
            mark = match[0]
            if mark == "\\":
                self._escape = mark
            elif mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                self._opened = True
        return self._opened and self._depth == 0

    def wants_more(self) -> bool:
        return not self.is_closed() or self.is_placeholder()

    def whole(self, may_be_cut: bool) -> str | None:
        """The JSON that was meant, empty if none came; `None` if it is unfinished or broken."""
        text = self.text()
        if not text.strip():
            return ""
        fault = find_json_fault(text)
        if fault is None:
            return text
        if may_be_cut and "truncated" in fault:
            # `{"a":` and `{"a":1}` may be all so far twice, but may also lack their last brace.
            return None
        return _without_repeats(text) or _without_repeats(_last_version(self.fragments))


def arguments_of(text: str) -> Arguments:
    arguments = Arguments()
    arguments.replace(text)
    return arguments


def is_placeholder(text: str) -> bool:
    return len(text) <= _MAX_PLACEHOLDER_LENGTH and "".join(text.split()) in _PLACEHOLDERS


def covers(text: str, other: str) -> bool:
    """Whether the JSON `text` says all that `other` does."""
    if is_placeholder(other) or text == other:
        return True
    value = json_or_none(to_payload(other))
    return value is not None and _covers(json_or_none(to_payload(text)), value)


def to_object(text: str) -> Json:
    """Arguments as an object. Of unfinished ones, that has the values that were finished."""
    if (value := json_or_none(to_payload(text))) is not None:
        return as_object(value)
    # The brackets that are open, each linked to those around it, and where a value last ended.
    nest: tuple[str, Any] | None = None
    end, nest_at_end = 0, nest
    for match in _STRING_OR_MARK.finditer(text):
        mark = match[0]
        if mark in ("{", "["):
            nest = ("}" if mark == "{" else "]", nest)
        elif mark in ("}", "]") and nest:
            nest = nest[1]
        if not mark.startswith('"'):
            end, nest_at_end = match.start() if mark == "," else match.end(), nest
    return _close(text, nest) or _close(text[:end], nest_at_end)


def _close(text: str, nest: tuple[str, Any] | None) -> Json:
    parts = [text]
    while nest:
        closer, nest = nest
        parts.append(closer)
    return as_object(json_or_none(to_payload("".join(parts))))


def _last_version(fragments: list[str]) -> str:
    """The join, in which a fragment that starts with all before it takes their place."""
    version = Fragments()
    for fragment in fragments:
        if version.equals("{}") or version.is_start_of(fragment):
            version.replace(fragment)
        else:
            version.add(fragment)
    return version.text()


def _without_repeats(text: str) -> str | None:
    """Of several JSON values in a row, the one that says all that the others do."""
    best, best_text, position = None, "", 0
    while space := _SPACE.match(text, position):
        if space.end() == len(text):
            break
        try:
            value, position = _decode_next(text, space.end())
        except DECODING_ERRORS:
            return None
        if type(value) is dict and _covers(value, best):
            best, best_text = value, text[space.end() : position]
        elif not _covers(best, value):
            return None
    return best_text if is_json(best_text) else None


def _covers(value: Any, other: Any) -> bool:
    if other is None or other == "":
        return True
    try:
        if type(value) is dict and type(other) is dict:
            return other.items() <= value.items()
        return bool(value == other)
    except RecursionError:
        return False
