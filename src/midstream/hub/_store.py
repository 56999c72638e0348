"""The little that a store must do. The guarantees are built above it, once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Protocol

from msgspec import Struct

from midstream.errors import StoreUnavailable


class State(StrEnum):
    """Whether a stream is still being written, and if not, how it ended."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Ending(Struct, frozen=True, gc=False):
    """How a stream ended. Readers are shown `type` and `message` unless it completed."""

    state: State
    type: str = ""
    message: str = ""


class Record(Struct, frozen=True, gc=False):
    """A stream's state. Times are seconds since the epoch, on the store's clock."""

    token: str  # names the stream's writer
    meta: str  # kept for the layers above, never interpreted
    created_at: float  # also tells a stream from an earlier one of the same id
    first: int  # the oldest seq that is kept
    next: int  # the seq of the next event
    ending: Ending | None = None
    ended_at: float | None = None
    lapsed: bool = False  # it has no ending and its lease has run out


class Segment(Struct, frozen=True, gc=False):
    """The frames from `seq` up to but not including `end`, as they go on the wire."""

    seq: int
    end: int
    data: bytes
    at: float  # when the first was sent, on the writer's clock


class Write(Struct, frozen=True, gc=False):
    """One atomic change to a stream.

    It applies only if the stream has no ending, `token` is its writer's, its lease has not run
    out and `seq` is its `next`. It then renews the lease, adds `segment` and sets `ending`.

    A `forced` write has an ending and no segment. It ignores the lease and the match of `seq`,
    and raises `next` to `seq` if that is higher.
    """

    stream_id: str
    token: str
    seq: int
    segment: Segment | None = None
    ending: Ending | None = None
    forced: bool = False


class Page(Struct, frozen=True):
    """A record and some of its segments, read at one instant."""

    record: Record
    segments: Sequence[Segment]


class Note(Struct, frozen=True, gc=False):
    """What one process last said of its readers of a stream, and how many seconds ago."""

    text: str
    age: float


class PartlyUnavailable(StoreUnavailable):
    """A `write` or `read` failed for the `failed` streams alone, as when a cluster loses a node.

    The other writes were committed, except for those in `refused`.
    """

    failed: Collection[str] = ()
    refused: Mapping[str, Record | None] = MappingProxyType({})


class Store(Protocol):
    """One event loop's connection to the logs.

    A call that cannot be served raises `StoreUnavailable` within a few seconds, and the next one
    tries afresh. A write that raised may or may not have been applied.

    A stream expires `retention` after its ending, or after its lease ran out; it is then absent.
    Past `max_stream_bytes` its oldest segments are dropped, but never the newest.
    """

    batch_window: float  # how long a busy hub gathers events between two writes, in seconds

    async def open(self, on_change: Callable[[str], None]) -> None:
        """Connect, or raise `InvalidStore` or `StoreUnavailable`.

        `on_change(stream_id)` is called on the loop soon after another connection writes to a
        watched stream, or deletes or force-ends any stream. It is a hint: an extra call is
        harmless, and a lost one only delays readers until the hub's next periodic look.
        """

    async def close(self) -> None:
        """Release everything, also after a failed `open`.

        When a loop shuts down, all tasks are cancelled first. `write` and `close` must still work.
        """

    async def create(self, stream_id: str, token: str, meta: str, reopen: bool) -> Record:
        """Add a stream with a fresh lease unless one exists, and return the record either way.

        With `reopen`, an existing stream that has an ending loses it and gets `token` and a lease.
        """

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        """Apply and commit at most one write per stream, and return the refused ones' records."""

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        """For each `(stream_id, seq)`, the record and the kept segments that end after `seq`.

        A stream's segments are added, oldest first, while they hold less than `max_bytes`.
        """

    async def delete(self, stream_id: str) -> None:
        """Remove a stream, if it exists, with its segments and notes."""

    def watch(self, stream_id: str) -> None:
        """Report writes to this stream, beginning with one call once the watch is in force."""

    def unwatch(self, stream_id: str) -> None:
        """Undo `watch`."""

    async def put_notes(self, author: str, texts: Mapping[str, str]) -> None:
        """Replace `author`'s note on each of these streams that exists."""

    async def notes(self, stream_ids: Sequence[str]) -> list[list[Note]]:
        """The notes on each stream."""

    async def newest(self, limit: int) -> list[str]:
        """The ids of the streams created last, newest first."""

    async def sweep(self) -> None:
        """Give back some of the space of expired streams. Called every few seconds."""
