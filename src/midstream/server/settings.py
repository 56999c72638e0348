"""What a server is told to do."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from midstream.asgi.dispatch import Options
from midstream.errors import MidstreamError
from midstream.formats import Format
from midstream.stores.limits import MIB, Limits


class CannotServe(MidstreamError):
    """The server cannot start. The message is one line for the user."""


@dataclass(frozen=True)
class Recording:
    """A stream to replay: its bytes in pieces, each with the number of events before it."""

    pieces: tuple[tuple[int, bytes], ...]
    events: int
    format: Format | None  # unless its events show it


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """`midstream serve --help` describes them.

    With neither `upstream` nor `recording`, only the area `/_midstream/` is served.
    """

    store: str = field(repr=False)
    host: str
    port: int
    token: str = field(repr=False)
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    upstream: str | None = field(default=None, repr=False)
    recording: Recording | None = field(default=None, repr=False)
    rate: float | None = None
    workers: int = 1
    limits: Limits = field(default_factory=Limits)
    check_endings: bool = True
    abandon_after: float | None = Options.abandon_after
    max_readerless: int = Options.max_readerless
    max_body_bytes: int = 64 * MIB
    grace: float = 20
    log_level: str = "info"
    access_log: bool = True


def default_store() -> str:
    """The URL of the SQLite file in the user's state directory, which only they can enter."""
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA", ""))
        if not state.is_absolute():
            state = Path.home() / ".local" / "state"
        directory = state / "midstream"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise CannotServe(f"cannot create the state directory, so pass --store: {error}") from None
    return f"sqlite:///{directory / 'streams.db'}"
