"""`midstream read`: from a source to the screen and an exit status."""

import io
import json
import logging
import os
import re
import sys
import time
from contextlib import closing
from typing import Literal

from midstream.cli._answers import MessageDisplay, TaskDisplay, as_json, summarise
from midstream.cli._listing import EventListing
from midstream.cli._screen import Screen
from midstream.cli._sources import Source, Unreadable, next_before
from midstream.errors import MidstreamError, MissingExtra, StreamFailed
from midstream.formats.answers import AnswerFold, Edit, describe

Mode = Literal["text", "json", "events"]

# What a shell reports for a program that SIGINT or SIGPIPE has stopped.
INTERRUPTED = 130
BROKEN_PIPE = 141
# Tokens that come in less time than this were not waited for, so they have no rate.
_SHORTEST_GENERATION = 0.05
# How long to wait for a source that stays open although its answer is whole. Usage or an error may
# follow an end mark at once. A stop reason alone can also come in mid-answer, and so gets longer.
WAIT_AFTER_END_MARK = 0.5
WAIT_AFTER_STOP_REASON = 3.0
# Anything else that arrives starts that wait anew.
_HEARTBEAT = re.compile(rb"\s*+(?::|\Z)|.{0,40}(?:ping|heartbeat|keep.?alive)", re.DOTALL)


def read_stream(source: Source, mode: Mode, quiet: bool) -> int:
    """Print a stream, and return the exit status."""
    if sys.stdout is None:
        sys.exit("midstream: standard output is closed")
    logging.basicConfig(format="midstream: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    screen = Screen(sys.stdout, sys.stderr)
    try:
        return Reading(source, mode, screen, quiet).run()
    except OSError as error:
        # Python flushes standard output when it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return BROKEN_PIPE
        screen.report(str(error), error=True)
        return 1


class Reading:
    def __init__(self, source: Source, mode: Mode, screen: Screen, quiet: bool) -> None:
        self._source = source
        self._mode = mode
        self._screen = screen
        self._quiet = quiet
        self._fold = AnswerFold()
        self._display: MessageDisplay | TaskDisplay | None = None
        self._listing = EventListing(screen) if mode == "events" else None
        self._started = time.monotonic()
        self._first_content: float | None = None
        # Since when the answer has been whole with nothing more coming; `None` while it is not.
        self._whole_since: float | None = None

    def run(self) -> int:
        problem: MidstreamError | KeyboardInterrupt | None = None
        try:
            with closing(self._source.chunks(self._inform)) as chunks:
                while (chunk := next_before(self._deadline(), chunks)) is not None:
                    self._push(chunk)
            self._finish()
        except MissingExtra:
            raise
        except (MidstreamError, KeyboardInterrupt) as error:
            problem = error
        self._print_rest(problem)
        if problem is None:
            if self._source.is_url or sys.stderr.isatty():
                self._inform(", ".join(["complete", *self._facts()]))
            return 0
        facts = ", ".join(self._facts()) if self._source.is_url and not self._quiet else ""
        self._screen.report(self._describe(problem) + (facts and f" ({facts})"), error=True)
        return INTERRUPTED if isinstance(problem, KeyboardInterrupt) else 1

    def _deadline(self) -> float | None:
        if self._whole_since is None or not self._source.is_live:
            return None
        wait = WAIT_AFTER_END_MARK if self._fold.marked else WAIT_AFTER_STOP_REASON
        return self._whole_since + wait

    def _push(self, chunk: bytes) -> None:
        if self._listing:
            self._listing.push(chunk)
        edits = self._fold.push(chunk)
        self._show(edits)
        # With --events, an answer that cannot be read is no reason to stop.
        if self._fold.error and not self._listing:
            raise self._fold.error
        self._screen.flush()
        if not self._fold.whole:
            self._whole_since = None
        elif edits or self._whole_since is None or not _HEARTBEAT.match(chunk):
            self._whole_since = time.monotonic()

    def _show(self, edits: list[Edit]) -> None:
        if self._fold.begun and self._first_content is None:
            self._first_content = time.monotonic()
        if self._mode != "text" or not self._fold.recognised:
            return
        if self._display is None and (task := self._fold.task):
            self._display = TaskDisplay(self._screen, task, self._source.is_live)
        elif self._display is None:
            self._display = MessageDisplay(self._screen, self._fold)
        for edit in edits:
            self._display.show(edit)

    def _finish(self) -> None:
        if self._source.exhausted:
            if self._listing:
                return
            raise Unreadable("the stream has ended, and the server has nothing left of it (204)")
        self._show(self._fold.finish())
        error = self._fold.error
        if self._listing:
            self._listing.finish()
            # An event stream of no known kind has no end marker to miss.
            if self._listing.count and not (
                self._fold.recognised or isinstance(error, StreamFailed)
            ):
                return
        if error:
            raise error

    def _print_rest(self, problem: BaseException | None) -> None:
        if self._display:
            self._display.show_rest()
        elif self._mode == "json" and (
            self._fold.recognised or isinstance(self._fold.error, StreamFailed)
        ):
            message = as_json(self._fold) | {"ending": _ending(problem)}
            for piece in json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(message):
                self._screen.write_json(piece)
            self._screen.write_json("\n")
        self._screen.end_line()
        self._screen.flush()

    def _describe(self, problem: MidstreamError | KeyboardInterrupt) -> str:
        if isinstance(problem, KeyboardInterrupt):
            return "interrupted"
        is_known = self._fold.recognised or bool(self._listing and self._listing.count)
        if is_known or isinstance(problem, StreamFailed | Unreadable):
            return describe(problem)
        kind = "an" if self._listing else "a model's or an agent's"
        return f"not {kind} event stream: {problem}"

    def _facts(self) -> list[str]:
        generation, facts = None, []
        if self._source.is_url and self._first_content is not None:
            facts.append(f"first token after {self._first_content - self._started:.2f} s")
            elapsed = (self._whole_since or time.monotonic()) - self._first_content
            generation = elapsed if elapsed >= _SHORTEST_GENERATION else None
        if count := self._source.reconnections:
            facts.append(f"{count} reconnection{'s' * (count > 1)}")
        return [*summarise(self._fold.facts(), generation), *facts]

    def _inform(self, text: str) -> None:
        if not self._quiet:
            self._screen.report(text)


def _ending(problem: BaseException | None) -> str:
    if problem is None:
        return "complete"
    return "failed" if isinstance(problem, StreamFailed) else "truncated"
