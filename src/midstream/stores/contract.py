"""The little that a store must do. The guarantees are built above it, once.

A store has four parts. The `Log` holds streams. `Keys` bind names to them. `Hints` tell a
connection that another has changed a stream. `Tallies` say who is reading. No call spans two parts,
so they may live on different nodes, and only the first two must be exact.

A call that cannot be served raises `StoreUnavailable` within a few seconds, and the next one tries
afresh. A change that raised may or may not have been applied.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Protocol

from msgspec import Struct

from midstream.errors import StoreUnavailable

# The token of a reserved stream, which waits for its writer.
NO_WRITER = ""


class State(StrEnum):
    """Whether a stream waits for its writer or is being written, or else how it ended."""

    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Ending(Struct, frozen=True, gc=False, omit_defaults=True):
    """How a stream ended. Readers are shown `type` and `message` unless it completed.

    A store keeps it as JSON, and looks only at `state`.
    """

    state: State
    type: str = ""
    message: str = ""
    cause: str = ""  # for the operator, never for readers
    logged: bool = False  # the stream's own events hold the error, so none is added
    lapsed: bool = False  # its writer was gone, so the store may have lost events that were read


class Record(Struct, frozen=True, gc=False):
    """A stream's state. Times are seconds since the epoch, on the store's clock."""

    token: str  # names the stream's writer
    meta: str  # kept for the layers above, never interpreted
    created_at: float  # never changes, and tells a stream from an earlier one of the same id
    first: int  # the oldest seq that is kept
    next: int  # the seq of the next event
    ending: Ending | None = None
    ended_at: float | None = None
    lapsed: bool = False  # it has no ending and its lease has run out
    topic: str = ""

    @property
    def state(self) -> State:
        if self.ending is not None:
            return self.ending.state
        return State.QUEUED if self.token == NO_WRITER else State.RUNNING


class Creation(Struct, frozen=True, gc=False):
    """A stream to add. With `NO_WRITER` as its token, it is reserved for `wait` seconds."""

    stream_id: str
    token: str
    meta: str = ""
    topic: str = ""
    wait: float = 0  # the lease of a reservation; a writer gets that of the limits


class Segment(Struct, frozen=True, gc=False):
    """The frames from `seq` up to but not including `end`, as they go on the wire."""

    seq: int
    end: int
    data: bytes
    at: float  # when the first was sent, on the writer's clock


class Write(Struct, frozen=True, gc=False):
    """One atomic change to a stream.

    It applies only if the stream has no ending, `token` is its writer's, its lease has not run
    out and `seq` is its `next`. It then renews the lease, adds `segment`, and sets `ending` and
    `meta` where it has them.

    A `forced` write has an ending and no segment. It ignores the lease and the match of `seq`,
    and raises `next` to `seq` if that is higher. Only such a write has the token `NO_WRITER`.
    """

    stream_id: str
    token: str
    seq: int
    segment: Segment | None = None
    ending: Ending | None = None
    forced: bool = False
    meta: str | None = None


class Page(Struct, frozen=True):
    """A record and some of its segments, read at one instant."""

    record: Record
    segments: Sequence[Segment]


class Search(Struct, frozen=True):
    """Which streams to list. A lapsed stream has the state that its record shows."""

    limit: int
    before: tuple[float, str] | None = None  # an entry that the store listed, to go on after it
    state: State | None = None
    topic: str | None = None
    id_prefix: str = ""


class Binding(Struct, frozen=True, gc=False):
    """Binds `name` to `value` for `seconds`, if it is bound to `expected` now.

    `None` stands for unbound, in both. A value is a stream's id, or a short mark in its place.
    Names are ASCII without braces, of at most 100 characters.
    """

    name: str
    expected: str | None
    value: str | None
    seconds: float = 0


class Tally(Struct, frozen=True, gc=False):
    """What one process last said of its readers of a stream, and how many seconds ago."""

    text: str
    age: float


class PartlyUnavailable(StoreUnavailable):
    """A `write` or `read` failed for the `failed` streams alone, as when a cluster loses a node.

    The other writes were committed, except for those in `refused`.
    """

    failed: Collection[str] = ()
    refused: Mapping[str, Record | None] = MappingProxyType({})


class Log(Protocol):
    """The streams.

    A stream expires `retention` after its ending, or after its lease ran out; it is then absent.
    Past `max_stream_bytes` its oldest segments are dropped, but never the newest. A store that has
    reached its size drops the streams that ended first. If running ones fill it, they lose their
    oldest segments, and `create` raises `StoreFull`.
    """

    batch_window: float  # how long a busy hub gathers events between two writes, in seconds

    async def create(self, creation: Creation) -> Record:
        """Add a stream with a fresh lease unless one exists, and return the record either way.

        A writer takes a reserved stream that has neither ended nor lapsed: that gets the writer's
        token and a fresh lease, and keeps all else.
        """

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        """Apply and commit at most one write per stream, and return the refused ones' records."""

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        """For each `(stream_id, seq)`, the record and the kept segments that end after `seq`.

        A stream's segments are added, oldest first, while they hold less than `max_bytes`.
        """

    async def delete(self, stream_id: str) -> None:
        """Remove a stream, if it exists, with its segments and tallies."""

    async def find(self, search: Search) -> list[tuple[float, str]]:
        """The `created_at` and id of the matching streams, in falling order of the two.

        It is shorter than the limit only if there are no more. It may name streams that have gone
        or changed their state, since the caller reads their records anyway.
        """


class Keys(Protocol):
    """Names, each bound to a value until its time runs out. They are as durable as the log."""

    async def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        """Apply each binding atomically, in one commit, and return what its name is bound to after.

        The names differ. A binding whose name is bound to its `value` already also applies, so it
        can be sent again, and renews the time.
        """

    async def bound(self, names: Sequence[str]) -> list[str | None]:
        """What each name is bound to."""

    async def intact_for(self) -> float:
        """For how many seconds past no key can have been lost before its time, or gone elsewhere.

        A restart, a failover or an eviction may lose keys. In doubt, this is 0.
        """


class Hints(Protocol):
    """News of other connections' changes, by the `on_change` that `Store.open` was given.

    It is called on the loop soon after another connection takes or writes to a watched stream, or
    deletes or force-ends any stream. An extra call is harmless, and a lost one only delays readers
    until the hub's next periodic look.
    """

    def watch(self, stream_id: str) -> None:
        """Report writes to this stream, beginning with one call once the watch is in force."""

    def unwatch(self, stream_id: str) -> None:
        """Undo `watch`."""


class Tallies(Protocol):
    """Each process's count of its readers of a stream."""

    async def put_tallies(self, process: str, texts: Mapping[str, str]) -> None:
        """Replace `process`'s tally on each of these streams that exists."""

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        """The tallies on each stream."""


class Store(Log, Keys, Hints, Tallies, Protocol):
    """One event loop's connection to a store."""

    async def open(self, on_change: Callable[[str], None]) -> None:
        """Connect, or raise `InvalidStore` or `StoreUnavailable`."""

    async def close(self) -> None:
        """Release everything, also after a failed `open`.

        When a loop shuts down, all tasks are cancelled first. `write` and `close` must still work.
        """

    async def sweep(self) -> None:
        """Give back some of the space of expired streams and keys. Called every few seconds."""
