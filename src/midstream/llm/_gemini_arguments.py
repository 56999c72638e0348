"""Build a Gemini function call's arguments from values that are each sent with a JSON path."""

import re
from io import StringIO
from typing import Any, Final

from midstream.errors import InvalidPayload
from midstream.llm._values import Json, as_text, to_json
from midstream.sse.compiling import mypyc_attr
from midstream.sse.payloads import load_json, mend_text, quote, to_payload

_STEP: Final = re.compile(
    r"""\.(?P<name>[^.\[]+)
      | \[\s*(?: (?P<index>[0-9]{1,9})
               | '(?P<single>(?:[^'\\]|\\.)*+)'
               | "(?P<double>(?:[^"\\]|\\.)*+)" )\s*\]""",
    re.VERBOSE,
)
# Limits that keep a short path from costing much memory or stack.
_MAX_DEPTH: Final = 100
_MAX_GAP: Final = 100


@mypyc_attr(serializable=True)
class StreamedArguments:
    """The arguments so far."""

    def __init__(self) -> None:
        self._root: Json = {}
        # The paths of the strings that are said to go on.
        self._unfinished: set[str] = set()

    def is_in_string(self) -> bool:
        return bool(self._unfinished)

    def text(self) -> str:
        return mend_text(to_json(self._root, default=StringIO.getvalue))

    def update(self, members: Json, pieces: list[Json]) -> None:
        self._root.update(members)
        for piece in pieces:
            if piece.get("stringValue") is not None:
                holder, key = self._place(piece)
                if type(holder[key]) is not StringIO:
                    holder[key] = StringIO()
                holder[key].write(as_text(piece["stringValue"]))
                self._unfinished.discard(piece["jsonPath"])
                if piece.get("willContinue"):
                    self._unfinished.add(piece["jsonPath"])
            elif piece.keys() & {"numberValue", "boolValue", "nullValue"}:
                holder, key = self._place(piece)
                number = piece.get("numberValue")
                holder[key] = piece.get("boolValue") if number is None else number

    def _place(self, piece: Json) -> tuple[Any, str | int]:
        """The container and key that a piece's path names, made if they are not there."""
        path = as_text(piece.get("jsonPath"))
        holder: Any = [self._root]
        key: str | int = 0
        for step in _parse_path(path):
            kind: Any = list if type(step) is int else dict
            if holder[key] is None:
                holder[key] = kind()
            holder, key = holder[key], step
            if type(holder) is not kind:
                raise _bad_path(path, "conflicts with an earlier one")
            if isinstance(step, str):
                holder.setdefault(step, None)
            elif step > len(holder) + _MAX_GAP:
                raise _bad_path(path, f"skips more than {_MAX_GAP} items")
            else:
                holder += [None] * (step + 1 - len(holder))
        return holder, key


def _parse_path(path: str) -> list[str | int]:
    """The member names and indexes of an RFC 9535 path that names one value."""
    steps: list[str | int] = []
    rest = path[1:] if path.startswith("$") else f".{path}"
    position = 0
    while position < len(rest) or not steps:
        match = _STEP.match(rest, position)
        if match is None:
            raise _bad_path(path, "does not name one value")
        if len(steps) == _MAX_DEPTH:
            raise _bad_path(path, f"is more than {_MAX_DEPTH} levels deep")
        position = match.end()
        if match["index"]:
            steps.append(int(match["index"]))
        elif match["name"]:
            steps.append(match["name"])
        else:
            escaped = match["double"] or _requote(match["single"] or "")
            steps.append(load_json(to_payload(f'"{escaped}"')))
    return steps


def _requote(single_quoted: str) -> str:
    """The inside of a single-quoted name, as the inside of a JSON string."""
    swaps = {"\\'": "'", '"': '\\"'}
    return re.sub(r'\\.|"', lambda match: swaps.get(match[0], match[0]), single_quoted)


def _bad_path(path: str, fault: str) -> InvalidPayload:
    return InvalidPayload(f"the path of a tool call's argument {fault}: {quote(to_payload(path))}")
