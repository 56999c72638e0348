"""A hub's limits, and the fixed sizes and delays beside them."""

from dataclasses import dataclass, fields

KIB = 1024
MIB = 1024 * KIB

# What a writer gathers before it waits, and a reader takes at once. Large enough to spread the
# cost of a commit or a send over hundreds of tokens, small enough for thousands of stalled readers.
CHUNK_BYTES = 64 * KIB

# Seconds between tries while the store cannot be reached.
RETRY_DELAY = 0.1


@dataclass(frozen=True, slots=True)
class Limits:
    """See `Hub` for their meaning."""

    retention: float
    lease: float
    heartbeat: float
    stall_timeout: float
    max_event_bytes: int
    max_stream_bytes: int
    max_memory_bytes: int

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < getattr(self, field.name) < float("inf"):
                raise ValueError(f"{field.name} must be a finite number above 0")
