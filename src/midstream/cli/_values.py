"""The kinds of value that the options of `serve` take."""

import re
from collections.abc import Callable
from typing import Any

import click

from midstream.extras import needs_extra

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
# Longer waits overflow the system's timers, and nobody means them.
_LARGEST_NUMBER = 10**9


class _Value(click.ParamType):  # type: ignore[type-arg]  # older click takes none
    """`parse` returns `None` or raises `ValueError` for what is not `expected`."""

    name = "value"

    def __init__(self, expected: str, parse: Callable[[str], object]) -> None:
        self._expected = expected
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = self._parse(str(value).strip())
        except ValueError:
            parsed = None
        if parsed is None:
            self.fail(f"it must be {self._expected}", param, ctx)
        return parsed

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


def _number(text: str) -> float | None:
    return number if 0 <= (number := float(text)) <= _LARGEST_NUMBER else None


def _size(text: str) -> int | None:
    match = re.fullmatch(r"(\d{1,15}) ?(?:([kmg])i?)?b?", text.lower())
    return (int(match[1]) * _UNITS[match[2] or ""] or None) if match else None


def size_text(size: int) -> str:
    """A size in the largest unit that divides it, as `SIZE` reads it."""
    prefix = next(prefix for prefix, unit in reversed(_UNITS.items()) if size % unit == 0)
    return f"{size // _UNITS[prefix]}{prefix and prefix.upper() + 'iB'}"


def _token(text: str) -> str | None:
    return text if re.fullmatch(r"[!-~]+", text) else None


def _host(text: str) -> str | None:
    with needs_extra("cli"):
        from midstream.server.interface import host_of

    return text if text == "*" else host_of(text) or None


def _origin(text: str) -> str | None:
    """As a browser sends it: in lower case, without a path or the scheme's own port."""
    if text in ("*", "null"):
        return text
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/?#@*\s]+)/?", text.lower())
    if match is None:
        return None
    own_port = {"http": ":80", "https": ":443"}.get(match[1], "")
    return f"{match[1]}://{match[2].removesuffix(own_port)}"


POSITIVE = _Value("a number above 0, up to a billion", lambda text: _number(text) or None)
SECONDS_OR_ZERO = _Value("a number from 0 to a billion", _number)
SIZE = _Value("a size above 0, such as 65536, 512KiB, 64MiB or 1GiB", _size)
TOKEN = _Value("printable ASCII without spaces", _token)
HOST = _Value("a host's name, such as llm.example.com, or *", _host)
ORIGIN = _Value("an origin, such as https://app.example.com, or *", _origin)
