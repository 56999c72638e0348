"""Standard output and standard error, with a stream's text made harmless."""

import os
import re
from enum import Enum
from typing import TextIO

import click

# All control characters but tab and the ends of lines. A lone CR would overwrite its line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# Those that JSON lets through, and the two separators at which some programs split lines.
_JSON_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def harmless_json(json: str) -> str:
    """The same JSON value, with escapes for what could drive a terminal."""
    return _JSON_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", json)


class Kind(Enum):
    """What a run of text is. The value is its style on a terminal."""

    ANSWER = ""
    ASIDE = click.style("", dim=True, reset=False)
    REFUSAL = click.style("", fg="yellow", reset=False)
    CALL = click.style("", fg="cyan", reset=False)


class Screen:
    """Collects output in sections, and writes it when told to flush."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self.is_terminal = out.isatty()
        self._out = out
        self._err = err
        self._styled = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._pending: list[str] = []
        self._section: object = None
        self._kind = Kind.ANSWER
        self._last_two = ""

    def write(self, text: str, kind: Kind = Kind.ANSWER, title: str = "", key: object = 0) -> None:
        """Add to the current section, or open one under `title` if `kind` or `key` is another."""
        if (kind, key) != self._section:
            if not (text or title):
                return
            self.end_line()
            if self._last_two and self.is_terminal and self._last_two != "\n\n":
                self._emit("\n")
            self._section, self._kind = (kind, key), kind
            self._pending.append(title)
        self._pending.append(text)

    def write_json(self, json: str) -> None:
        self._out.write(harmless_json(json))

    def flush(self) -> None:
        text = "".join(self._pending)
        # Only the next character tells whether a CR ends a line.
        self._pending = ["\r"] if text.endswith("\r") else []
        self._emit(text.removesuffix("\r"), self._kind)
        self._out.flush()

    def end_line(self) -> None:
        """Write all that is pending, and leave the cursor at the start of a line."""
        text, self._pending = "".join(self._pending), []
        self._emit(text, self._kind)
        if self._last_two and not self._last_two.endswith("\n"):
            self._emit("\n")

    def report(self, text: str, *, error: bool = False) -> None:
        """Write one line on standard error."""
        line = "midstream: " + harmless(" ".join(text.split()))
        if self._err.isatty():
            if self.is_terminal:
                self.end_line()
                self._out.flush()
            if self._styled:
                line = click.style(line, fg="red") if error else click.style(line, dim=True)
        self._err.write(line + "\n")
        self._err.flush()

    def _emit(self, text: str, kind: Kind = Kind.ANSWER) -> None:
        if not text:
            return
        self._last_two = (self._last_two + text[-2:])[-2:]
        text = harmless(text)
        if kind.value and self.is_terminal and self._styled:
            # Reset at once, so that nothing which stops the program leaves the style behind.
            text = kind.value + text + click.style("")
        self._out.write(text)
