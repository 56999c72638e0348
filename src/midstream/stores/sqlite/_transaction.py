"""What can be changed in one transaction. As in a snapshot, statements are few and wide."""

import sqlite3
from collections.abc import Mapping, Sequence

from msgspec import json

from midstream.stores.contract import Record, Write
from midstream.stores.limits import Limits
from midstream.stores.sqlite import _segments
from midstream.stores.sqlite._file import as_json, full, has_room, scalar
from midstream.stores.sqlite._snapshot import LISTED, SECOND, Snapshot

_LONGEST = 1 << 61  # a span of time, so that sums of them fit an integer column

_Running = tuple[int, str | None, int, int, int]  # key, token, next, size, lease_until
_ABSENT: _Running = 0, None, 0, 0, 0
_decode_running = json.Decoder(dict[str, _Running]).decode


class Transaction(Snapshot):
    """Begins once the write lock is held, so that time spent waiting counts against leases."""

    def __init__(self, db: sqlite3.Connection, path: str, limits: Limits) -> None:
        super().__init__(db)
        self._path = path
        self._max_stream_bytes = limits.max_stream_bytes
        self._retention = int(min(limits.retention * SECOND, _LONGEST))
        lease_until = self.now + int(min(limits.lease * SECOND, _LONGEST))
        self._lease = lease_until, lease_until + self._retention
        self.valid_until = _LONGEST  # when the first lease that it relied on runs out
        self.written: list[str] = []
        self.stopped: list[str] = []

    def create(self, stream_id: str, token: str, meta: str, reopen: bool) -> Record:
        record = self.records([stream_id]).get(stream_id)
        if record is None:
            self._need_room(len(meta))
            insert = """
                INSERT INTO streams (id, token, meta, created_at, lease_until, expires_at)
                VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING
            """
            row = stream_id, token, meta, self.now, *self._lease
            if not self.db.execute(insert, row).rowcount:  # an expired stream still has the id
                self.remove([stream_id])
                self.db.execute(insert, row)
            self.written.append(stream_id)
            return Record(token, meta, self.now / SECOND, 0, 0)
        if not reopen or record.ending is None:
            return record
        self.db.execute(
            """
            UPDATE streams
            SET token = ?, lease_until = ?, expires_at = ?, ended_at = NULL, ending = NULL
            WHERE id = ?
            """,
            (token, *self._lease, stream_id),
        )
        self.written.append(stream_id)
        return self.records([stream_id])[stream_id]

    def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        running = self._running([write.stream_id for write in writes])
        refused: list[str] = []
        batch: _segments.Batch = []
        added = 0
        oversized: list[tuple[int, int, int]] = []
        renewed: list[tuple[int, int, int]] = []
        ended: list[tuple[int, int, str]] = []
        for write in writes:
            key, token, seq, size, lease_until = running.get(write.stream_id, _ABSENT)
            if token != write.token:
                refused.append(write.stream_id)
                continue
            if write.forced:
                self.stopped.append(write.stream_id)
            elif seq != write.seq or lease_until <= self.now:
                refused.append(write.stream_id)
                continue
            elif lease_until < self.valid_until:
                self.valid_until = lease_until
            if (segment := write.segment) is not None:
                batch.append((key, segment))
                added += len(segment.data)
                seq, size = segment.end, size + len(segment.data)
                if size > self._max_stream_bytes:
                    oversized.append((key, seq, size))
            renewed.append((key, seq, size))
            if (ending := write.ending) is not None:
                ended.append((key, write.seq, as_json((ending.state, ending.type, ending.message))))
            if segment is not None or ending is not None:
                self.written.append(write.stream_id)
        self._renew(renewed)
        if batch:
            self._need_room(added)
            _segments.append(self.db, batch, added)
        for key, seq, size in oversized:
            _segments.trim(self.db, key, size - self._max_stream_bytes, seq)
        if ended:
            self._end(ended)
        records = self.records(refused) if refused else {}
        return {stream_id: records.get(stream_id) for stream_id in refused}

    def put_notes(self, author: str, texts: Mapping[str, str]) -> None:
        self.db.execute(
            """
            INSERT OR REPLACE INTO notes SELECT streams.key, ?, ?, note.value
            FROM json_each(?) AS note CROSS JOIN streams ON streams.id = note.key
            """,
            (author, self.now, as_json(dict(texts))),
        )

    def delete(self, stream_id: str) -> None:
        self.remove([stream_id])
        self.stopped.append(stream_id)

    def remove(self, stream_ids: Sequence[str]) -> None:
        """Make streams absent. Their segments, which may be many, are left to the sweep."""
        keys = "SELECT key FROM streams WHERE id IN (SELECT value FROM json_each(?))"
        for sql in (
            f"INSERT INTO garbage {keys}",
            f"DELETE FROM notes WHERE stream IN ({keys})",
            f"DELETE FROM streams WHERE key IN ({keys})",
        ):
            self.db.execute(sql, (as_json(stream_ids),))

    def _need_room(self, size: int) -> None:
        if not has_room(self._path, 2 * size):  # in the write-ahead log, then in the file
            raise full(self._path)

    def _running(self, stream_ids: Sequence[str]) -> dict[str, _Running]:
        sql = f"""
            SELECT json_group_object(
                streams.id, json_array(streams.key, token, next, size, lease_until)
            ) FROM {LISTED} WHERE ended_at IS NULL
        """
        return _decode_running(scalar(self.db, sql, as_json(stream_ids), self.now))

    def _renew(self, streams: list[tuple[int, int, int]]) -> None:
        self.db.execute(
            """
            UPDATE streams SET lease_until = ?, expires_at = ?,
                next = json_extract(value, '$[1]'), size = json_extract(value, '$[2]')
            FROM json_each(?) WHERE streams.key = json_extract(value, '$[0]')
            """,
            (*self._lease, as_json(streams)),
        )

    def _end(self, endings: list[tuple[int, int, str]]) -> None:
        self.db.execute(
            """
            UPDATE streams SET ended_at = ?, expires_at = ?,
                next = max(next, json_extract(value, '$[1]')), ending = json_extract(value, '$[2]')
            FROM json_each(?) WHERE streams.key = json_extract(value, '$[0]')
            """,
            (self.now, self.now + self._retention, as_json(endings)),
        )
