"""What can be read and changed in one transaction.

A thread gives up the GIL for every row that it steps over, and a busy event loop may keep it for
milliseconds each time. So statements are few and wide: each takes the rows of all the calls that
share the transaction, and returns one JSON text.
"""

import sqlite3
from collections.abc import Sequence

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
from midstream.stores.sqlite import _segments, _space
from midstream.stores.sqlite._clock import SECOND, StoreTime, span
from midstream.stores.sqlite._file import as_json, execute_for, scalar

# The streams that a JSON list of ids names, and that have not expired at a time.
_LISTED = """
    json_each(?) AS listed CROSS JOIN streams ON streams.id = listed.value AND expires_at > ?
"""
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
        parameters: dict[str, object] = {"now": self._now, "limit": min(search.limit, 1 << 62)}
        if search.before is not None:
            conditions.append("(created_at, id) < (:created_at, :id)")
            parameters |= {"created_at": round(search.before[0] * SECOND), "id": search.before[1]}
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
        self, db: sqlite3.Connection, limits: Limits, space: _space.Space, author: int
    ) -> None:
        super().__init__(db)
        self._limits = limits
        self._space = space
        self._author = author
        self._retention = span(limits.retention)
        self._leases: list[int] = []  # when those that its writes relied on run out
        self._written: list[str] = []
        self._stopped: list[str] = []

    def commit(self) -> bool:
        """Commit, unless the process was paused for so long that it must check again."""
        if self._written or self._stopped:
            self._db.execute(
                "INSERT INTO changes (author, at, written, stopped) VALUES (?, ?, ?, ?)",
                (self._author, self._now, as_json(self._written), as_json(self._stopped)),
            )
        self._time.save(self._db)
        if self._leases and self._time.has_reached(min(self._leases)):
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
        running = self._running([write.stream_id for write in writes])
        refused: list[str | None] = []
        renewed: dict[int, _RunningRow] = {}
        batch: _segments.Batch = []
        size = 0
        metas: dict[int, str] = {}
        endings: list[tuple[int, str, str]] = []
        for write in writes:
            stream = running.get(write.stream_id)
            if stream is None or not self._allows(stream, write):
                refused.append(write.stream_id)
                continue
            refused.append(None)
            renewed[stream.key] = stream
            if write.forced:
                stream.next = max(stream.next, write.seq)
                self._stopped.append(write.stream_id)
            else:
                self._leases.append(stream.lease_until)
            if (segment := write.segment) is not None:
                batch.append((stream.key, segment))
                stream.next = segment.end
                stream.size += len(segment.data)
                size += len(segment.data)
            if write.meta is not None:
                metas[stream.key] = write.meta
            if write.ending is not None:
                fields = structs.astuple(write.ending)
                endings.append((stream.key, as_json(fields[:3]), as_json(fields[3:])))
                del running[write.stream_id]
            if segment is not None or write.ending is not None or write.meta is not None:
                self._written.append(write.stream_id)
        self._append(list(renewed.values()), batch, size)
        set_meta = "UPDATE streams SET meta = column2 FROM ({rows}) WHERE key = column1"
        execute_for(self._db, set_meta, list(metas.items()))
        end = """
            UPDATE streams
            SET ended_at = max(created_at, ?), expires_at = ?, ending = column2, details = column3
            FROM ({rows}) WHERE key = column1
        """
        execute_for(self._db, end, endings, self._time.wall, self._now + self._retention)
        stream_ids = [stream_id for stream_id in refused if stream_id is not None]
        records = self._records(stream_ids) if stream_ids else {}
        return [None if id_ is None else (id_, records.get(id_)) for id_ in refused]

    def delete(self, stream_ids: Sequence[str]) -> list[None]:
        self._remove(stream_ids)
        self._stopped += stream_ids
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
        return [self._space.sweep(self._db, self._now)] * len(calls)

    def _lease(self, seconds: float) -> tuple[int, int]:
        """When a lease that begins now runs out, and when its stream then expires."""
        lease_until = self._now + span(seconds)
        return lease_until, lease_until + self._retention

    def _running(self, stream_ids: Sequence[str]) -> dict[str, _RunningRow]:
        sql = f"""
            SELECT json_group_object(
                streams.id, json_array(streams.key, token, next, size, lease_until)
            ) FROM {_LISTED} WHERE ended_at IS NULL
        """
        return _decode_running(scalar(self._db, sql, as_json(stream_ids), self._now))

    def _allows(self, stream: _RunningRow, write: Write) -> bool:
        return stream.token == write.token and (
            write.forced or (stream.next == write.seq and stream.lease_until > self._now)
        )

    def _append(self, streams: list[_RunningRow], batch: _segments.Batch, size: int) -> None:
        """Renew the streams' leases, and add their segments of `size` bytes in all."""
        if batch:
            self._space.claim(self._db, self._now, size, for_events=True)
        renew = """
            UPDATE streams SET lease_until = ?, expires_at = ?, next = column2, size = column3
            FROM ({rows}) WHERE key = column1
        """
        rows = [(stream.key, stream.next, stream.size) for stream in streams]
        execute_for(self._db, renew, rows, *self._lease(self._limits.lease))
        if not batch:
            return
        _segments.append(self._db, batch, size, self._space.step)
        limit = self._limits.max_stream_bytes
        if oversized := [stream for stream in streams if stream.size > limit]:
            grown = dict(batch)
            for stream in oversized:
                if stream.key in grown:
                    _segments.trim(self._db, stream.key, stream.size - limit, stream.next)

    def _remove(self, stream_ids: Sequence[str], expired_at: int | None = None) -> None:
        selection = """
            SELECT key FROM streams WHERE id IN (SELECT value FROM json_each(:ids))
                AND (:expired_at IS NULL OR expires_at <= :expired_at)
        """
        _space.remove(self._db, selection, ids=as_json(stream_ids), expired_at=expired_at)
