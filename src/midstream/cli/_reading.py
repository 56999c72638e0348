"""`midstream read`: from a source to the screen and an exit status."""

import io
import json
import logging
import os
import sys
import time
from contextlib import closing
from typing import Any, Literal

from midstream.a2a.detection import Detector
from midstream.cli._answers import AgentAnswer, Answer, ModelAnswer
from midstream.cli._listing import Listing
from midstream.cli._screen import Screen
from midstream.cli._sources import Source, Unreadable
from midstream.errors import MidstreamError, MissingExtra, StreamFailed, StreamTruncated

Mode = Literal["text", "json", "events"]

# What a shell reports for a program that SIGINT or SIGPIPE has stopped.
INTERRUPTED = 130
BROKEN_PIPE = 141
# Tokens that come in less time than this were not waited for, so they have no rate.
_SHORTEST_GENERATION = 0.05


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
        self._detector = Detector()
        self._answer: Answer[Any] | None = None
        self._listing = Listing(screen) if mode == "events" else None
        # With --events, an answer that cannot be read is no reason to stop.
        self._answer_error: MidstreamError | None = None
        self._started = time.monotonic()
        self._first_content: float | None = None

    def run(self) -> int:
        problem: BaseException | None = None
        try:
            with closing(self._source.chunks(self._inform)) as chunks:
                for chunk in chunks:
                    self._push(chunk)
                    self._screen.flush()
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

    def _push(self, chunk: bytes) -> None:
        if self._listing:
            self._listing.push(chunk)
        if self._answer:
            self._feed(self._answer, chunk)
        elif self._detector.push(chunk):
            self._begin()

    def _begin(self) -> Answer[Any]:
        screen = self._screen if self._mode == "text" else None
        is_agent = self._detector.is_agent
        self._answer = (
            AgentAnswer(screen, self._source.is_live) if is_agent else ModelAnswer(screen)
        )
        chunks, self._detector = self._detector.chunks, Detector()
        for chunk in chunks:
            self._feed(self._answer, chunk)
        return self._answer

    def _feed(self, answer: Answer[Any], chunk: bytes | None) -> None:
        """Give the answer its next bytes, or for `None` its end."""
        if self._answer_error:
            return
        try:
            answer.finish() if chunk is None else answer.push(chunk)
        except MidstreamError as error:
            if not self._listing:
                raise
            self._answer_error = error
        finally:
            if answer.begun and self._first_content is None:
                self._first_content = time.monotonic()

    def _finish(self) -> None:
        if self._source.exhausted:
            if self._listing:
                return
            raise Unreadable("the stream has ended, and the server has nothing left of it (204)")
        if self._answer is None:
            self._detector.finish()
        answer = self._answer or self._begin()
        self._feed(answer, None)
        if self._listing:
            self._listing.finish()
            # An event stream of no known kind has no end marker to miss.
            is_generic = self._listing.count and not answer.recognised
            error = self._answer_error
            if error and (isinstance(error, StreamFailed) or not is_generic):
                raise error

    def _print_rest(self, problem: BaseException | None) -> None:
        answer = self._answer
        if answer and self._mode == "text":
            answer.show_rest(self._screen)
        elif answer and self._mode == "json":
            message = answer.as_json()
            if answer.recognised or message["error"]:
                message["ending"] = _ending(problem)
                for piece in json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(message):
                    self._screen.write_json(piece)
                self._screen.write_json("\n")
        self._screen.end_line()
        self._screen.flush()

    def _describe(self, problem: BaseException) -> str:
        if isinstance(problem, KeyboardInterrupt):
            return "interrupted"
        if isinstance(problem, StreamFailed):
            return f"the stream failed: {problem}"
        is_known = bool(self._listing and self._listing.count)
        if self._answer and not (
            is_known or self._answer.recognised or isinstance(problem, Unreadable)
        ):
            kind = "an" if self._listing else "a model's or an agent's"
            return f"not {kind} event stream: {problem}"
        return f"truncated: {problem}" if isinstance(problem, StreamTruncated) else str(problem)

    def _facts(self) -> list[str]:
        generation, facts = None, []
        if self._source.is_url and self._first_content is not None:
            facts.append(f"first token after {self._first_content - self._started:.2f} s")
            elapsed = time.monotonic() - self._first_content
            generation = elapsed if elapsed >= _SHORTEST_GENERATION else None
        if count := self._source.reconnections:
            facts.append(f"{count} reconnection{'s' * (count > 1)}")
        return [*(self._answer.facts(generation) if self._answer else []), *facts]

    def _inform(self, text: str) -> None:
        if not self._quiet:
            self._screen.report(text)


def _ending(problem: BaseException | None) -> str:
    if problem is None:
        return "complete"
    return "failed" if isinstance(problem, StreamFailed) else "truncated"
