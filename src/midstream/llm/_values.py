"""Take values out of parsed JSON: strictly where they are the answer, leniently elsewhere."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final, TypeAlias

import msgspec

from midstream.errors import InvalidPayload
from midstream.sse.payloads import mend_text

Json: TypeAlias = dict[str, Any]
# The name of a member, or of a member and a member of that.
Place: TypeAlias = str | tuple[str, str]

_MAX_INTEGER_DIGITS: Final = 18


def split_half(text: str) -> tuple[str, str]:
    """The whole characters of a delta, and a high surrogate at its end, which waits for more."""
    if text.isprintable():
        return text, ""
    half = text[-1] if 0xD800 <= ord(text[-1]) <= 0xDBFF else ""
    return mend_text(text.removesuffix(half)), half


def mend_object(value: Json) -> Json:
    """A copy of `value` that can be written as UTF-8."""
    try:
        msgspec.json.encode(value)
    except (UnicodeEncodeError, RecursionError):
        with suppress(RecursionError):
            return as_object(json.loads(mend_text(json.dumps(value, ensure_ascii=False))))
    return dict(value)


def as_object(value: Any) -> Json:
    """`value` if it is an object, else an empty one."""
    return value if type(value) is dict else {}


def as_objects(value: Any) -> list[Json]:
    """The objects in `value` if it is an array."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def expect_object(value: Any) -> Json:
    """An object that may hold some of the answer, so anything else in its place is an error."""
    if value and type(value) is not dict:
        raise msgspec.ValidationError(f"expected an object, got {type(value).__name__}")
    return value or {}


def expect_objects(value: Any) -> list[Json]:
    """An array of such objects, without its nulls. One object alone counts as an array."""
    if not value:
        return []
    items = value if type(value) is list else [value]
    return [expect_object(item) for item in items if item is not None]


def holds_more(value: Json, known: frozenset[str]) -> bool:
    """Whether an object has members beyond the `known` ones that are not empty."""
    return any(member and name not in known for name, member in value.items())


def as_label(value: Any) -> str:
    """An id, a name or a reason; empty if there is none."""
    if type(value) is str:
        return value if value.isascii() else mend_text(value)
    return str(value) if type(value) is int else ""


def as_integer(value: Any) -> int | None:
    """A count or an index, also when it is written as `12.0` or `"12"`."""
    if type(value) is int:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    if type(value) is str and value.isdecimal() and len(value) <= _MAX_INTEGER_DIGITS:
        return int(value)
    return None


def as_text(value: Any) -> str:
    """A piece of the answer. To skip one of another type would lose text, so that is an error."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    raise msgspec.ValidationError(f"expected text, got {type(value).__name__}")


def as_arguments(value: Any) -> str:
    """A tool call's arguments as JSON text, whether they came as text or as a value."""
    if type(value) is str:
        return value
    return "" if value is None else to_json(value)


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """Compact JSON, with the keys in the order they came."""
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=default)
    except RecursionError:
        raise InvalidPayload("a tool call's arguments are nested too deeply") from None


def find_count(usage: Json, places: Iterable[Place]) -> int | None:
    """The first count that is present at one of the `places`."""
    for place in places:
        if type(place) is str:
            value = usage.get(place)
        else:
            group = usage.get(place[0])
            value = group.get(place[1]) if type(group) is dict else None
        if type(value) is int:
            return value
        if value is not None and (count := as_integer(value)) is not None:
            return count
    return None
