"""What a server is told to do."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from midstream.errors import MidstreamError


class CannotServe(MidstreamError):
    """The server cannot start. The message is one line for the user."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`midstream serve --help` describes them. One of `upstream` and `recording` is set."""

    upstream: str | None = field(repr=False)
    recording: tuple[bytes, ...] = field(repr=False)
    rate: float | None
    store: str = field(repr=False)
    host: str
    port: int
    workers: int
    token: str = field(repr=False)
    allow_hosts: tuple[str, ...]
    allow_origins: tuple[str, ...]
    heartbeat: float
    retention: float
    lease: float
    stall_timeout: float
    abandon_after: float
    grace: float
    max_readerless: int
    max_body_bytes: int
    max_event_bytes: int
    max_stream_bytes: int
    max_memory_bytes: int
    log_level: str
    access_log: bool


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
