"""The store's calls, each as one of the functions in functions.sql."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from time import monotonic

import msgspec

from midstream.errors import InvalidStore, StoreFull
from midstream.stores.contract import (
    NO_WRITER,
    Binding,
    Creation,
    Ending,
    Page,
    Record,
    Search,
    Segment,
    Tally,
    Write,
)
from midstream.stores.limits import Limits
from midstream.stores.postgres._database import Database
from midstream.stores.postgres._hints import ChangePoller, decoded, encoded, notice
from midstream.stores.postgres._line import Item, Line, Misconfigured, Row

_SWEEP_SECONDS = 1.0
_LARGEST = 2**63 - 1  # of a bigint

_decode_ending = msgspec.json.Decoder(Ending).decode


class PostgresStore:
    """Has four connections, so that neither commits, reads nor hints wait for anything else."""

    batch_window = 0.01

    def __init__(self, database: Database, limits: Limits) -> None:
        self._limits = limits
        self._max_stream_bytes = _bigint(limits.max_stream_bytes)
        self._max_store_bytes = _bigint(limits.max_store_bytes)
        self._commits = Line(database)
        self._reads = Line(database)
        self._others = Line(database)
        self._hints = ChangePoller(database)

    async def open(self, on_change: Callable[[str], None]) -> None:
        try:
            await self._hints.open(on_change)
        except Misconfigured as error:
            raise InvalidStore(str(error)) from None

    async def close(self) -> None:
        parts = self._commits, self._reads, self._others, self._hints
        await asyncio.gather(*(part.close() for part in parts))

    async def sweep(self) -> None:
        stop_at = monotonic() + _SWEEP_SECONDS
        more = True
        while more and monotonic() < stop_at:
            [(more,)] = await self._others.call("sweep")

    async def create(self, creation: Creation) -> Record:
        stream_id = encoded(creation.stream_id)
        item = (
            stream_id,
            encoded(creation.token),
            encoded(creation.meta),
            encoded(creation.topic),
            creation.wait if creation.token == NO_WRITER else self._limits.lease,
            notice([stream_id]),
        )
        (row,) = await self._others.call_together(
            "create_streams",
            [item],
            self._limits.retention,
            self._max_store_bytes,
            self._hints.author,
        )
        if (record := _record(row)) is None:
            raise self._full()
        self._hints.announce(to_all=False)  # it may have taken a reservation
        return record

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        if not writes:
            return {}
        # Every process locks streams in the order of their ids, so none can deadlock.
        writes = sorted(writes, key=attrgetter("stream_id"))
        ids, *columns = zip(*map(_write_item, writes), strict=True)
        forced = notice(encoded(write.stream_id) for write in writes if write.forced)
        refused = await self._commits.call(
            "write_streams",
            ids,
            *columns,
            self._limits.lease,
            self._max_stream_bytes,
            self._max_store_bytes,
            self._hints.author,
            notice(ids),
            forced,
            size=sum(len(write.segment.data) for write in writes if write.segment),
        )
        self._hints.announce(to_all=forced is not None)
        return {writes[row["place"] - 1].stream_id: _record(row) for row in refused}

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        rows = await self._reads.call(
            "read_streams",
            [encoded(stream_id) for stream_id, _ in wanted],
            [_bigint(seq) for _, seq in wanted],
            _bigint(max_bytes),
        )
        pages: list[Page | None] = [None] * len(wanted)
        segments: list[list[Segment]] = [[] for _ in wanted]
        for row in rows:
            place = row[0] - 1
            if row[1] is not None:
                segments[place].append(Segment(*row[1:5]))
            if (record := _record(row)) is not None:
                pages[place] = Page(record, segments[place])
        return pages

    async def delete(self, stream_id: str) -> None:
        name = encoded(stream_id)
        await self._others.call("delete_stream", name, self._hints.author, notice([name]))
        self._hints.announce(to_all=True)

    async def find(self, search: Search) -> list[tuple[float, str]]:
        before_time, before_id = search.before or (None, None)
        rows = await self._others.call(
            "find_streams",
            _bigint(search.limit),
            before_time,
            _encoded_or_none(before_id),
            search.state,
            _encoded_or_none(search.topic),
            encoded(search.id_prefix),
        )
        return [(created_at, decoded(stream_id)) for created_at, stream_id in rows]

    async def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        items = [
            (encoded(b.name), _encoded_or_none(b.expected), _encoded_or_none(b.value), b.seconds)
            for b in bindings
        ]
        rows = await self._others.call_together("bind_keys", items, self._max_store_bytes)
        if any(row["no_room"] for row in rows):
            raise self._full()
        return [_decoded_or_none(row["bound_to"]) for row in rows]

    async def bound(self, names: Sequence[str]) -> list[str | None]:
        rows = await self._reads.call("read_keys", list(map(encoded, names)))
        return [_decoded_or_none(value) for (value,) in rows]

    async def intact_for(self) -> float:
        [(seconds,)] = await self._reads.call("intact_for")
        return float(seconds)

    def watch(self, stream_id: str) -> None:
        self._hints.watch(stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._hints.unwatch(stream_id)

    async def put_tallies(self, process: str, texts: Mapping[str, str]) -> None:
        ids, tallies = list(map(encoded, texts)), list(map(encoded, texts.values()))
        await self._others.call("put_tallies", ids, tallies, encoded(process))

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        found: list[list[Tally]] = [[] for _ in stream_ids]
        for place, text, age in await self._reads.call(
            "read_tallies", list(map(encoded, stream_ids))
        ):
            found[place - 1].append(Tally(decoded(text), age))
        return found

    def _full(self) -> StoreFull:
        return StoreFull(
            f"running streams fill the store's {self._max_store_bytes} bytes (max_store_bytes)"
        )


def _write_item(write: Write) -> Item:
    segment, ending = write.segment, write.ending
    return (
        encoded(write.stream_id),
        encoded(write.token),
        write.seq,
        segment.end if segment else write.seq,
        segment and segment.data,
        segment and len(segment.data),
        segment and segment.at,
        ending and ending.state,
        ending and msgspec.json.encode(ending),
        write.forced,
        _encoded_or_none(write.meta),
    )


def _record(row: Row) -> Record | None:
    token, meta, created_at, first, next_seq, ending, ended_at, lapsed, topic = row[5:]
    if token is None:
        return None
    return Record(
        decoded(token),
        decoded(meta),
        created_at,
        first,
        next_seq,
        ending and _decode_ending(ending),
        ended_at,
        lapsed,
        decoded(topic),
    )


def _bigint(number: float) -> int:
    return min(int(number), _LARGEST)


def _encoded_or_none(text: str | None) -> bytes | None:
    return None if text is None else encoded(text)


def _decoded_or_none(data: bytes | None) -> str | None:
    return None if data is None else decoded(data)
