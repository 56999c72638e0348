"""The size and pace of a soak, and what each of its streams is to do."""

import random
from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """What is done to a process, or happens to the machine."""

    KILL = "server killed"
    TERM = "server terminated"
    WORKER_KILL = "worker killed"
    WORKER_TERM = "worker terminated"
    WORKER_PAUSE = "worker frozen for longer than the lease"
    FREEZE = "store frozen for a third of the lease"
    DISCONNECT = "store's connections killed"
    RESTART = "store restarted"
    CRASH = "store crashed"
    ROLLBACK = "store lost its newest writes"
    WIPE = "store lost everything"
    OUTAGE = "store away for longer than the lease"
    STARVED = "machine stood still (not injected)"


SERVER_FAULTS = (Kind.KILL, Kind.TERM)
WORKER_FAULTS = (Kind.WORKER_KILL, Kind.WORKER_TERM, Kind.WORKER_PAUSE)
ALL_FAULTS = (
    *(Kind.KILL, Kind.RESTART, Kind.TERM, Kind.DISCONNECT, Kind.WORKER_KILL, Kind.CRASH),
    *(Kind.WORKER_TERM, Kind.FREEZE, Kind.KILL, Kind.ROLLBACK, Kind.WORKER_PAUSE, Kind.TERM),
    *(Kind.OUTAGE, Kind.WORKER_KILL, Kind.DISCONNECT, Kind.WIPE),
)


@dataclass(frozen=True)
class Settings:
    """Times are in seconds, and a pair is a range to draw from."""

    seconds: float = 600
    streams: int = 200
    seed: int = 0
    faults: tuple[Kind, ...] = ALL_FAULTS  # in turn, and each at least once
    fault_gap: tuple[float, float] = (10, 25)
    stream_seconds: tuple[float, float] = (10, 50)
    patience: float = 45  # a longer wait for the next event or the ending is a hang
    lease: float = 10
    heartbeat: float = 2
    stall_timeout: float = 4
    grace: float = 3
    retention: float = 60
    postgres_fsync: str = "on"

    @property
    def lag(self):
        """How long an event may take from the upstream into the store, on a busy machine."""
        return self.lease / 2


FULL = Settings()
SHORT = Settings(
    seconds=5,
    streams=20,
    faults=(Kind.TERM, Kind.WORKER_KILL, Kind.DISCONNECT, Kind.CRASH),
    fault_gap=(0.8, 0.9),
    stream_seconds=(0.5, 2.5),
    lease=5,
    heartbeat=0.7,
    stall_timeout=1,
    grace=0.5,
    postgres_fsync="off",
)


@dataclass(frozen=True)
class Script:
    """One stream's part. A `..._after` is a number of events, or `None` for never."""

    events: int
    pause: float  # the mean between two events
    padding: int = 0
    dialect: str = "plain"  # or a kind of answer that the relay judges
    prompt_bytes: int = 100
    think: float = 0  # before the upstream's headers
    break_after: int | None = None  # the upstream stops in mid-answer
    breaks_cleanly: bool = False  # it then ends its body, and else drops its connection
    cancel_after: int | None = None  # the first reader sends a DELETE and reads on
    leave_after: int | None = None  # the first reader closes the stream, which cancels it
    stall_after: int | None = None
    stall: float = 0
    late_by: float | None = None  # when a second reader starts from the beginning


def script_for(settings, number):
    draw = random.Random(f"{settings.seed} script {number}")
    if number % max(settings.streams, 40) == 0:  # so that the store always holds some
        # More than the socket buffers take, so that the server itself has to wait for the reader.
        stall = 2.5 * settings.stall_timeout
        return Script(100, 0.01, 64 * 1024, stall_after=1, stall=stall, late_by=stall / 2)
    seconds = draw.uniform(*settings.stream_seconds)
    events = draw.randint(10, 50)
    dialect = draw.choice(["plain", "chat", "anthropic"])

    def sometimes(share):
        return draw.randrange(1, events) if draw.random() < share else None

    return Script(
        events,
        seconds / events,
        dialect=dialect,
        # The server reads a small body before it reserves the stream, and a large one after.
        prompt_bytes=300_000 if draw.random() < 0.1 else 100,
        think=draw.uniform(0, seconds / 5) if draw.random() < 0.5 else 0,
        break_after=sometimes(0.06),
        breaks_cleanly=dialect != "plain" and draw.random() < 0.6,
        cancel_after=sometimes(0.05),
        leave_after=sometimes(0.03),
        stall_after=sometimes(0.1),
        stall=draw.uniform(0, 2 * settings.stall_timeout),
        late_by=draw.uniform(0, 1.2 * seconds) if draw.random() < 0.3 else None,
    )
