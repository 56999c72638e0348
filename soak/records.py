"""What happened in a soak, as each party saw it. Times are those of `time.monotonic`."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from soak.settings import Kind, Script, Settings

# A reading ends in one of these, in an error event's message, or in the words of an exception.
COMPLETED = "completed"
LEFT = "closed by its reader"
HUNG = "hung"
UNREACHED = "could not connect"
NO_ANSWER = "no answer to its request"
NOT_RESUMABLE = "answered without a location"


def refused(status):
    return f"refused with {status}"


def digest(name, data):
    return zlib.crc32(f"{name}\n{data}".encode())


@dataclass
class Reading:
    ids: list[str | None] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    ending: str = HUNG
    error_id: str | None = None
    ended_at: float = 0
    # For each event that came without a reconnection: its index, and the wait's start and end.
    waits: list[tuple[int, float, float]] = field(default_factory=list)
    reconnections: int = 0
    stalled: bool = False


@dataclass
class Stream:
    number: int
    script: Script
    # As the readers saw it.
    asked_at: float = 0
    answered_at: float = 0  # when it had its headers, or gave up
    is_first: bool = False  # its client had not yet seen that the server is midstream
    posts: int = 0
    server: str = ""  # which got the last POST, and so writes the stream
    has_key: bool = True  # whether that POST had one
    id: str = ""
    readings: list[Reading] = field(default_factory=list)
    cancel_sent_at: float | None = None
    cancel_confirmed_at: float | None = None
    # As the upstream saw it.
    requests: int = 0
    relay_port: int | None = None  # where the request came from
    digests: list[int] = field(default_factory=list)
    sent_at: list[float] = field(default_factory=list)
    finished: bool = False
    broke: bool = False
    stopped_at: float = float("inf")


class Fault(NamedTuple):
    """From its first effect until the process was back."""

    kind: Kind
    server: str | None
    began: float
    ended: float
    spared_ports: frozenset[int] = frozenset()  # those of the workers that it did not hit


class Sample(NamedTuple):
    at: float
    memory: int
    tasks: int
    descriptors: int
    store: int
    streams: int


@dataclass
class Run:
    store: str
    settings: Settings
    streams: list[Stream] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    cuts: Counter = field(default_factory=Counter)
    reasons: Counter = field(default_factory=Counter)  # of the clients' further attempts
    logs: list[str] = field(default_factory=list)  # the servers'
    mishaps: list[str] = field(default_factory=list)  # tracebacks, and exits that nobody asked for
    # The server that lives to the end: before it had any stream, under load, and after the last.
    fresh: Sample | None = None
    samples: list[Sample] = field(default_factory=list)
    at_rest: Sample | None = None
    entries: int = 0  # the store's keys or rows of streams, when the load was over
    unexpired: int | None = None  # the same, once all should have expired
    # A clock that stops during faults and slows with the machine. A reader's patience runs on it.
    calm_seconds: float = 0
    cores: float = 0


class Anomaly(NamedTuple):
    kind: str
    detail: str
