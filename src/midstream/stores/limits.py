"""A hub's limits with their defaults, and the fixed sizes and delays beside them."""

import math
from dataclasses import dataclass, fields
from typing import Final

from midstream.sse.framing import MAX_EVENT_BYTES

KIB: Final = 1024
MIB: Final = 1024 * KIB
GIB: Final = 1024 * MIB

# What a writer gathers before it waits, and a reader takes at once. Large enough to spread the
# cost of a commit or a send over hundreds of tokens, small enough for thousands of stalled readers.
CHUNK_BYTES: Final = 64 * KIB

# Seconds between tries while the store cannot be reached.
RETRY_DELAY = 0.1


@dataclass(frozen=True)
class Limits:
    """See `Hub` for their meaning."""

    retention: float = 3600
    lease: float = 10
    heartbeat: float = 15
    stall_timeout: float = 60
    max_event_bytes: int = MAX_EVENT_BYTES
    max_stream_bytes: int = 256 * MIB
    max_memory_bytes: int = GIB
    max_store_bytes: int = 4 * GIB

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not 0 < value < math.inf:
                raise ValueError(f"{field.name} must be a finite number above 0")
            if field.type is int:  # compiled code would refuse `1e6`
                object.__setattr__(self, field.name, math.ceil(value))
