"""What can be read and changed in one transaction.

A thread gives up the GIL for every row that it steps over, and a busy event loop may keep it for
milliseconds each time. So statements are few and wide: each takes the rows of all the calls that
share the transaction, and returns one JSON text.
"""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from msgspec import Struct, json, structs

from midstream.stores.contract import (
    NO_WRITER,
    Binding,
    Creation,
    Ending,
    Page,
    Record,
    Search,
    State,
    Tally,
    Write,
)
from midstream.stores.limits import Limits
from midstream.stores.sqlite import _file, _segments, _space
from midstream.stores.sqlite._clock import SECOND, StoreTime, span
from midstream.stores.sqlite._file import as_json, execute_for, scalar

T = TypeVar("T")
Item = TypeVar("Item")
Change = Callable[["Transaction", Sequence[Item]], list[T]]  # one of a transaction's methods

# The streams that a JSON list of ids names, and that have not expired at a time.
_LISTED = """
    json_each(?) AS listed CROSS JOIN streams ON streams.id = listed.value AND expires_at > ?
"""
_LARGEST = 1 << 62  # fits an integer column
_FEW_STREAMS = 2000  # so many are sorted faster than all the others are passed over


class _StreamRow(Struct, array_like=True, gc=False):
    key: int
    token: str
    meta: str
    topic: str
    created_at: int
    first: int
    next: int
    lease_until: int
    ended_at: int | None
    ending: tuple[State, str, str] | None
    details: tuple[str, bool, bool] | None

    def record(self, now: int) -> Record:
        return Record(
            self.token,
            self.meta,
            self.created_at / SECOND,
            self.first,
            self.next,
            None if self.ending is None else Ending(*self.ending, *self.details or ()),
            None if self.ended_at is None else self.ended_at / SECOND,
            self.ending is None and self.lease_until <= now,
            self.topic,
        )


class _RunningRow(Struct, array_like=True, gc=False):
    """The little that a write needs to know."""

    key: int
    token: str
    next: int
    size: int
    lease_until: int


_decode_streams = json.Decoder(dict[str, _StreamRow]).decode
_decode_running = json.Decoder(dict[str, _RunningRow]).decode
_decode_values = json.Decoder(dict[str, str]).decode


class Snapshot:
    """An open transaction, and the time at which it began."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._time = StoreTime(db)
        self._now = self._time.now

    def read(
        self, segments: _segments.SegmentCache, wanted: Sequence[tuple[str, int]], max_bytes: int
    ) -> list[Page | None]:
        streams = self._streams([stream_id for stream_id, _ in wanted])
        if max_bytes > 0:
            segments.catch_up(self._db)
        pages: list[Page | None] = []
        for stream_id, seq in wanted:
            if (stream := streams.get(stream_id)) is None:
                pages.append(None)
            elif seq >= stream.next or max_bytes <= 0:
                pages.append(Page(stream.record(self._now), []))
            else:
                found = segments.read(self._db, stream.key, max(seq, stream.first), max_bytes)
                pages.append(Page(stream.record(self._now), found))
        return pages

    def find(self, search: Search) -> list[tuple[float, str]]:
        # The indexes are sorted by time within each state, and SQLite stops early in each.
        states = ", ".join(f"'{state}'" for state in State if search.state in (None, state))
        conditions = [f"state IN ({states})", "expires_at > :now"]
        index = "streams_by_state"
        parameters: dict[str, object] = {"now": self._now, "limit": min(search.limit, _LARGEST)}
        if search.before is not None:
            conditions.append("(created_at, id) < (:created_at, :id)")
            created_at = round(max(-_LARGEST, min(search.before[0] * SECOND, _LARGEST)))
            parameters |= {"created_at": created_at, "id": search.before[1]}
        if search.topic is not None:
            conditions.append("topic = :topic")
            parameters["topic"] = search.topic
        if search.topic:
            conditions.append("topic != ''")  # as the index says
            index = "streams_by_topic"
        if search.id_prefix:
            prefixed = "id >= :prefix AND id < :prefix || X'FF'"  # no UTF-8 has that byte
            conditions.append(prefixed)
            parameters["prefix"] = search.id_prefix
            beyond_few = f"SELECT 1 FROM streams WHERE {prefixed} LIMIT 1 OFFSET {_FEW_STREAMS}"
            if not scalar(self._db, beyond_few, prefix=search.id_prefix):
                index = "sqlite_autoindex_streams_1"  # that of the ids
        sql = f"""
            SELECT json_group_array(json_array(created_at, id)) FROM (
                SELECT created_at, id FROM streams INDEXED BY {index}
                WHERE {" AND ".join(conditions)} ORDER BY created_at DESC, id DESC LIMIT :limit
            )
        """
        found = sorted(json.decode(scalar(self._db, sql, **parameters)), reverse=True)
        return [(created_at / SECOND, stream_id) for created_at, stream_id in found]

    def bound(self, names: Sequence[str]) -> dict[str, str]:
        sql = """
            SELECT json_group_object(name, keys.value) FROM json_each(?) AS listed
            CROSS JOIN keys ON name = listed.value AND expires_at > ?
        """
        return _decode_values(scalar(self._db, sql, as_json(names), self._now))

    def intact_for(self) -> float:
        return float(self._now - self._time.started_at) / SECOND

    def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        sql = f"""
            SELECT json_group_array(json_array(listed.key, text, at))
            FROM {_LISTED} CROSS JOIN tallies ON stream = streams.key
        """
        tallies: list[list[Tally]] = [[] for _ in stream_ids]
        for index, text, at in json.decode(scalar(self._db, sql, as_json(stream_ids), self._now)):
            tallies[index].append(Tally(text, max(0, self._now - at) / SECOND))
        return tallies

    def needs_sweeping(self) -> bool:
        return self._time.wall_was_set or _space.needs_sweeping(self._db, self._now)

    def _records(self, stream_ids: Sequence[str]) -> dict[str, Record]:
        streams = self._streams(stream_ids)
        return {stream_id: stream.record(self._now) for stream_id, stream in streams.items()}

    def _streams(self, stream_ids: Sequence[str]) -> dict[str, _StreamRow]:
        sql = f"""
            SELECT json_group_object(streams.id, json_array(
                streams.key, token, meta, topic, created_at, first, next, lease_until, ended_at,
                json(ending), json(details)
            )) FROM {_LISTED}
        """
        return _decode_streams(scalar(self._db, sql, as_json(stream_ids), self._now))


class Transaction(Snapshot):
    """Begins once the write lock is held, so that time spent waiting counts against leases.

    Each change takes a list, applies it in order, and gives a result for each item.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        limits: Limits,
        space: _space.Space,
        running: dict[str, _RunningRow],
    ) -> None:
        super().__init__(db)
        self._limits = limits
        self._space = space
        self._running = running
        self._retention = span(limits.retention)
        self._valid_until = math.inf  # when the first lease that it relied on runs out
        self._written: list[str] = []
        self._stopped: list[str] = []

    def commit(self, author: int) -> bool:
        """Commit, unless the process was paused for so long that it must check again."""
        if self._written or self._stopped:
            self._db.execute(
                "INSERT INTO changes (author, at, written, stopped) VALUES (?, ?, ?, ?)",
                (author, self._now, as_json(self._written), as_json(self._stopped)),
            )
        self._time.save(self._db)
        if self._time.has_reached(self._valid_until):
            return False
        self._db.commit()
        return True

    def create(self, creations: Sequence[Creation]) -> list[Record]:
        records = self._records([creation.stream_id for creation in creations])
        results, added, taken = [], [], []
        size = 0
        for creation in creations:
            stream_id, token, meta, topic, wait = structs.astuple(creation)
            record = records.get(stream_id)
            if record is None:
                created_at = self._time.next_creation()
                record = Record(token, meta, created_at / SECOND, 0, 0, topic=topic)
                lease = self._lease(wait if token == NO_WRITER else self._limits.lease)
                added.append((stream_id, token, meta, topic, created_at, *lease))
                size += len(stream_id) + len(meta) + len(topic)
            elif record.state is State.QUEUED and not record.lapsed and token != NO_WRITER:
                record = structs.replace(record, token=token)
                taken.append((stream_id, token))
                self._running.pop(stream_id, None)
                self._written.append(stream_id)
            records[stream_id] = record
            results.append(record)
        if added:
            self._space.claim(self._db, self._now, size, for_events=False)
            insert = """
                INSERT INTO streams (id, token, meta, topic, created_at, lease_until, expires_at)
                {rows} ON CONFLICT (id) DO NOTHING
            """
            if execute_for(self._db, insert, added) < len(added):  # an expired one has the id
                self._remove([row[0] for row in added], expired_at=self._now)
                execute_for(self._db, insert, added)
        take = """
            UPDATE streams SET lease_until = ?, expires_at = ?, token = column2
            FROM ({rows}) WHERE id = column1
        """
        execute_for(self._db, take, taken, *self._lease(self._limits.lease))
        return results

    def write(self, writes: Sequence[Write]) -> list[tuple[str, Record | None] | None]:
        """`None` for a write that applies, and otherwise its stream's id and record."""
        self._load_running([write.stream_id for write in writes])
        lease = self._lease(self._limits.lease)
        refused: dict[int, str] = {}
        renewed: dict[int, tuple[int, int, int]] = {}
        batch: _segments.Batch = []
        metas: dict[int, str] = {}
        endings: list[tuple[int, str, str, int]] = []
        for index, write in enumerate(writes):
            stream = self._running.get(write.stream_id)
            if stream is None or not self._admit(stream, write):
                refused[index] = write.stream_id
                continue
            if (segment := write.segment) is not None:
                batch.append((stream.key, segment))
                stream.next = segment.end
                stream.size += len(segment.data)
            if write.meta is not None:
                metas[stream.key] = write.meta
            if write.ending is not None:
                fields = structs.astuple(write.ending)
                endings.append((stream.key, as_json(fields[:3]), as_json(fields[3:]), stream.next))
                del self._running[write.stream_id]
            if segment is not None or write.ending is not None or write.meta is not None:
                self._written.append(write.stream_id)
            if not write.forced:
                stream.lease_until = lease[0]
                renewed[stream.key] = stream.key, stream.next, stream.size
        self._append(batch, renewed, lease)
        set_meta = "UPDATE streams SET meta = column2 FROM ({rows}) WHERE key = column1"
        execute_for(self._db, set_meta, list(metas.items()))
        # Whoever ends a stream, it is kept for its writer's retention.
        end = """
            UPDATE streams
            SET ended_at = max(created_at, ?), expires_at = ? + expires_at - lease_until,
                ending = column2, details = column3, next = column4
            FROM ({rows}) WHERE key = column1
        """
        execute_for(self._db, end, endings, self._time.wall, self._now)
        results: list[tuple[str, Record | None] | None] = [None] * len(writes)
        records = self._records(list(refused.values())) if refused else {}
        for index, stream_id in refused.items():
            results[index] = stream_id, records.get(stream_id)
        return results

    def delete(self, stream_ids: Sequence[str]) -> list[None]:
        self._remove(stream_ids)
        for stream_id in stream_ids:
            self._running.pop(stream_id, None)
            self._stopped.append(stream_id)
        return [None] * len(stream_ids)

    def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        values: dict[str, str | None] = {**self.bound([binding.name for binding in bindings])}
        results, rows = [], []
        size = 0
        for name, expected, value, seconds in map(structs.astuple, bindings):
            if (old := values.get(name)) in (expected, value):
                values[name] = value
                if value is None:
                    rows.append((name, "", 0))  # expired, and left to the sweep
                else:
                    rows.append((name, value, self._now + span(seconds)))
                    size += len(name) + len(value) if old is None else 0
            results.append(values.get(name))
        if size:
            self._space.claim(self._db, self._now, size, for_events=False)
        execute_for(self._db, "REPLACE INTO keys {rows}", rows)
        return results

    def put_tallies(self, tallies: Sequence[tuple[str, str, str]]) -> list[None]:
        """Each is a process, a stream's id and a text."""
        sql = """
            REPLACE INTO tallies SELECT key, column1, ?, column3
            FROM ({rows}) CROSS JOIN streams ON id = column2
        """
        execute_for(self._db, sql, tallies, self._now)
        return [None] * len(tallies)

    def sweep(self, calls: Sequence[None]) -> list[bool]:
        self._running.clear()  # or those whose writers are gone would stay
        return [self._space.sweep(self._db, self._now)] * len(calls)

    def _lease(self, seconds: float) -> tuple[int, int]:
        """When a lease that begins now runs out, and when its stream then expires."""
        lease_until = self._now + span(seconds)
        return lease_until, lease_until + self._retention

    def _load_running(self, stream_ids: Sequence[str]) -> None:
        """Read the rows that are not known, or that have lapsed and so may have expired."""
        unknown = []
        for stream_id in stream_ids:
            known = self._running.get(stream_id)
            if known is None or known.lease_until <= self._now:
                self._running.pop(stream_id, None)
                unknown.append(stream_id)
        if unknown:
            sql = f"""
                SELECT json_group_object(
                    streams.id, json_array(streams.key, token, next, size, lease_until)
                ) FROM {_LISTED} WHERE ended_at IS NULL
            """
            self._running |= _decode_running(scalar(self._db, sql, as_json(unknown), self._now))

    def _admit(self, stream: _RunningRow, write: Write) -> bool:
        if stream.token != write.token:
            return False
        if write.forced:
            stream.next = max(stream.next, write.seq)
            self._stopped.append(write.stream_id)
        elif stream.next != write.seq or stream.lease_until <= self._now:
            return False
        elif stream.lease_until < self._valid_until:
            self._valid_until = stream.lease_until
        return True

    def _append(
        self, batch: _segments.Batch, rows: dict[int, tuple[int, int, int]], lease: tuple[int, int]
    ) -> None:
        """Add segments, and give each stream in `rows` the lease and its new `next` and `size`."""
        size = sum([len(segment.data) for _, segment in batch])
        if batch:
            self._space.claim(self._db, self._now, size, for_events=True)
        renew = """
            UPDATE streams SET lease_until = ?, expires_at = ?, next = column2, size = column3
            FROM ({rows}) WHERE key = column1
        """
        execute_for(self._db, renew, list(rows.values()), *lease)
        if batch:
            _segments.append(self._db, batch, size, self._space.step)
        for key, _ in batch:
            _, end, stream_size = rows[key]
            if stream_size > self._limits.max_stream_bytes:
                _segments.trim(self._db, key, stream_size - self._limits.max_stream_bytes, end)

    def _remove(self, stream_ids: Sequence[str], expired_at: int | None = None) -> None:
        selection = """
            SELECT key FROM streams WHERE id IN (SELECT value FROM json_each(:ids))
                AND (:expired_at IS NULL OR expires_at <= :expired_at)
        """
        _space.remove(self._db, selection, ids=as_json(stream_ids), expired_at=expired_at)


class GroupCommit:
    """Commits all the calls that are waiting together, on one connection.

    It remembers the rows of the streams that it writes, for as long as no other connection commits
    and no commit fails.
    """

    def __init__(self, path: str, limits: Limits, space: _space.Space, author: int) -> None:
        self._path = path
        self._limits = limits
        self._space = space
        self._author = author
        self._prepared = False

    def connect(self) -> sqlite3.Connection:
        if not self._prepared:
            _file.prepare(self._path)
            self._prepared = True
        self._synced = True
        self._running: dict[str, _RunningRow] = {}
        self._data_version = None
        return _file.open_for_writing(self._path, self._space.log_bytes)

    def serve(
        self, db: sqlite3.Connection, calls: list[tuple[Change[Any, Any], Sequence[Any]]]
    ) -> list[list[Any]]:
        merged: defaultdict[Change[Any, Any], list[Any]] = defaultdict(list)
        for change, items in calls:
            merged[change].extend(items)
        # Tallies mean nothing after a power cut, so they alone are not worth a sync.
        synced = set(merged) != {Transaction.put_tallies}
        if synced != self._synced:
            db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._synced = synced
        try:
            while (results := self._try(db, merged)) is None:
                pass
        except sqlite3.Error as error:
            if _file.is_failed_write(error):  # the next commit can then reuse the log's room
                with suppress(sqlite3.Error):
                    self._space.checkpoint(db)
            raise
        return [list(islice(results[change], len(items))) for change, items in calls]

    def _try(
        self, db: sqlite3.Connection, changes: dict[Change[Any, Any], list[Any]]
    ) -> dict[Change[Any, Any], Iterator[Any]] | None:
        with _file.transaction(db, "IMMEDIATE"):
            data_version = scalar(db, "PRAGMA data_version")
            running = self._running if data_version == self._data_version else {}
            self._data_version = None
            transaction = Transaction(db, self._limits, self._space, running)
            results = {change: iter(change(transaction, changes[change])) for change in changes}
            if not transaction.commit(self._author):
                return None
        self._running, self._data_version = running, data_version
        return results
