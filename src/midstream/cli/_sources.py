"""The bytes of a stream, from a file, standard input or a URL."""

import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from midstream.errors import MidstreamError
from midstream.extras import needs_extra

if TYPE_CHECKING:
    from midstream.client import Reconnect

CHUNK_BYTES = 64 * 1024
# A model may think for minutes before a server without heartbeats sends anything.
READ_TIMEOUT = 600.0
CONNECT_TIMEOUT = 10.0


class Unreadable(MidstreamError):
    """The source cannot be opened, or broke off."""


class _DeadlinePassed(BaseException):
    """Interrupts a wait as Ctrl-C does, so that no client takes it for a reason to reconnect."""


def next_before(deadline: float | None, chunks: Iterator[bytes]) -> bytes | None:
    """The next chunk; `None` at the end, or if the monotonic clock passes `deadline` first."""
    can_interrupt = (
        hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    )
    if deadline is None or not can_interrupt:
        return next(chunks, None)

    if (seconds := deadline - time.monotonic()) <= 0:
        return None

    def interrupt(number: int, frame: object) -> None:
        raise _DeadlinePassed

    chunk, handler = None, signal.signal(signal.SIGALRM, interrupt)
    try:
        with suppress(_DeadlinePassed):
            timer = signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                chunk = next(chunks, None)
            finally:
                signal.setitimer(signal.ITIMER_REAL, *timer)
    finally:
        signal.signal(signal.SIGALRM, handler)
    return chunk


@dataclass
class Source:
    name: str
    headers: list[tuple[str, str]]
    body: bytes | None
    # Whether the server said that the stream has ended and nothing is left of it.
    exhausted: bool = False
    reconnections: int = 0

    @property
    def is_url(self) -> bool:
        return self.name.lower().startswith(("http://", "https://"))

    @property
    def is_live(self) -> bool:
        """Whether its bytes may take their time."""
        return self.is_url or not os.path.isfile(0 if self.name == "-" else self.name)

    def chunks(self, report: Callable[[str], None]) -> Generator[bytes, None, None]:
        """Its bytes as they come. `report` hears of reconnections."""
        return self._download(report) if self.is_url else self._load()

    def _load(self) -> Generator[bytes, None, None]:
        is_stdin = self.name == "-"
        try:
            with open(0 if is_stdin else self.name, "rb", 0, closefd=not is_stdin) as file:
                while chunk := os.read(file.fileno(), CHUNK_BYTES):
                    yield chunk
        except OSError as error:
            name = "standard input" if is_stdin else self.name
            raise Unreadable(f"cannot read {name}: {error.strerror}") from None

    def _download(self, report: Callable[[str], None]) -> Generator[bytes, None, None]:
        # Imported here, since it would double the time that a file takes.
        with needs_extra("cli"):
            import httpx2

        from midstream.client import Client
        from midstream.client.policy import EVENTS, Outcome, describe

        begun = False

        def on_reconnect(reconnect: "Reconnect") -> None:
            if begun and not reconnect.last_event_id:
                # A browser would ask again, and show the same events twice.
                raise Unreadable(f"the stream was cut and has no event ids: {reconnect.reason}")
            self.reconnections += 1
            when = f" in {reconnect.delay:.1f} s" if reconnect.delay >= 0.05 else ""
            report(f"reconnecting{when}: {reconnect.reason}")

        headers = httpx2.Headers({"Accept": "text/event-stream"})
        if self.body is not None:
            headers["Content-Type"] = "application/json"
        headers.update([(name.encode(), os.fsencode(value)) for name, value in self.headers])
        timeout = httpx2.Timeout(READ_TIMEOUT, connect=CONNECT_TIMEOUT)
        try:
            with (
                Client(timeout=timeout, on_reconnect=on_reconnect, check_endings=False) as client,
                client.stream(
                    "GET" if self.body is None else "POST",
                    self.name,
                    headers=headers,
                    content=self.body,
                    extensions={EVENTS: False},
                ) as response,
            ):
                self.exhausted = response.status_code == 204
                # Any content type will do: static servers do not know that of a recording.
                if not response.is_success:
                    start = next(response.iter_bytes(), b"")
                    refusal = Outcome(response.status_code, response.headers.raw, start)
                    raise Unreadable(describe(refusal))
                for chunk in response.iter_bytes():
                    begun = begun or b"data" in chunk
                    yield chunk
        except MidstreamError:
            raise
        # The last two come from a host name or a proxy setting that httpx2 cannot use.
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, ImportError) as error:
            problem = "the stream was cut" if begun else "the request failed"
            raise Unreadable(f"{problem}: {str(error) or type(error).__name__}") from None
