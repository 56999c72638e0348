"""What can be read in one transaction.

A thread gives up the GIL for every row that it steps over, and a busy event loop may keep it for
milliseconds each time. So lists go into a statement, and come out of it, as one JSON text.
"""

import sqlite3
import time
from collections.abc import Sequence

from msgspec import Struct, json

from midstream.stores.contract import Ending, Page, Record, State, Tally
from midstream.stores.sqlite._file import as_json, scalar
from midstream.stores.sqlite._segments import Segments

SECOND = 1_000_000  # the file's times are microseconds

# The streams that a JSON list of ids names, and that have not expired at a time.
LISTED = """
    json_each(?) AS listed CROSS JOIN streams ON streams.id = listed.value AND expires_at > ?
"""


def clock() -> int:
    return time.time_ns() // 1000


class _Stream(Struct, array_like=True, gc=False):
    key: int
    token: str
    meta: str
    created_at: int
    first: int
    next: int
    lease_until: int
    ended_at: int | None
    ending: tuple[State, str, str] | None

    def record(self, now: int) -> Record:
        return Record(
            self.token,
            self.meta,
            self.created_at / SECOND,
            self.first,
            self.next,
            None if self.ending is None else Ending(*self.ending),
            None if self.ended_at is None else self.ended_at / SECOND,
            self.ending is None and self.lease_until <= now,
        )


_decode_streams = json.Decoder(dict[str, _Stream]).decode


class Snapshot:
    """An open transaction, and the time at which it began."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.now = clock()

    def records(self, stream_ids: Sequence[str]) -> dict[str, Record]:
        streams = self._streams(stream_ids)
        return {stream_id: stream.record(self.now) for stream_id, stream in streams.items()}

    def read(
        self, segments: Segments, wanted: Sequence[tuple[str, int]], max_bytes: int
    ) -> list[Page | None]:
        streams = self._streams([stream_id for stream_id, _ in wanted])
        if max_bytes > 0:
            segments.catch_up(self.db)
        pages: list[Page | None] = []
        for stream_id, seq in wanted:
            if (stream := streams.get(stream_id)) is None:
                pages.append(None)
            elif seq >= stream.next or max_bytes <= 0:
                pages.append(Page(stream.record(self.now), []))
            else:
                found = segments.read(self.db, stream.key, max(seq, stream.first), max_bytes)
                pages.append(Page(stream.record(self.now), found))
        return pages

    def notes(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        sql = f"""
            SELECT json_group_array(json_array(listed.key, text, at))
            FROM {LISTED} CROSS JOIN notes ON stream = streams.key
        """
        notes: list[list[Tally]] = [[] for _ in stream_ids]
        for index, text, at in json.decode(scalar(self.db, sql, as_json(stream_ids), self.now)):
            notes[index].append(Tally(text, max(0, self.now - at) / SECOND))
        return notes

    def newest(self, limit: int) -> list[str]:
        sql = "SELECT id FROM streams WHERE expires_at > ? ORDER BY key DESC LIMIT ?"
        return [stream_id for (stream_id,) in self.db.execute(sql, (self.now, limit))]

    def _streams(self, stream_ids: Sequence[str]) -> dict[str, _Stream]:
        sql = f"""
            SELECT json_group_object(streams.id, json_array(
                streams.key, token, meta, created_at, first, next, lease_until, ended_at,
                json(ending)
            )) FROM {LISTED}
        """
        return _decode_streams(scalar(self.db, sql, as_json(stream_ids), self.now))
