"""Where the events lie: first in the journal, then in packs.

A commit adds one row to the journal, with the new segments of all its streams. Once the journal
has grown, its segments are sorted by stream into packs, which are indexed. A row per segment would
cost a page of that index per stream and commit, and as much again to delete.

Both hold MessagePack, so the names of `Segment`'s fields are part of the file's format.
"""

import sqlite3
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import accumulate
from operator import attrgetter

from msgspec import msgpack

from midstream.stores.contract import Segment
from midstream.stores.limits import KIB
from midstream.stores.sqlite._file import execute_for, scalar

Batch = list[tuple[int, Segment]]  # with each stream's key
_Runs = defaultdict[int, list[Segment]]

_ROW_OVERHEAD = KIB  # counted per row, to bound their number too
_PACK_BYTES = 32 * KIB  # a read decodes whole packs

_decode_batch = msgpack.Decoder(Batch).decode
_decode_pack = msgpack.Decoder(list[Segment]).decode
_end = attrgetter("end")


def append(db: sqlite3.Connection, batch: Batch, size: int, journal_bytes: int) -> None:
    """Add segments of `size` bytes in all, which their streams' rows count already."""
    size += _ROW_OVERHEAD
    size += scalar(db, "SELECT size FROM journal ORDER BY number DESC LIMIT 1") or 0
    if size > journal_bytes:
        pack_journal(db, batch)
    else:
        db.execute("INSERT INTO journal (size, batch) VALUES (?, ?)", (size, msgpack.encode(batch)))


def pack_journal(db: sqlite3.Connection, newest: Iterable[tuple[int, Segment]] = ()) -> None:
    """Empty the journal into packs, leaving out the streams that were removed."""
    runs: _Runs = defaultdict(list)
    _load_journal(db, runs, after=0)
    for key, segment in newest:
        runs[key].append(segment)
    if not runs:
        return
    packs = []
    for key, run in runs.items():
        sizes = list(accumulate([len(segment.data) for segment in run], initial=0))
        start = 0
        while start < len(run):
            stop = min(bisect_left(sizes, sizes[start] + _PACK_BYTES), len(run))
            pack = msgpack.encode(run[start:stop])
            packs.append((key, run[stop - 1].end, sizes[-1] - sizes[stop], pack))
            start = stop
    db.execute("DELETE FROM journal")  # first, so that the packs take its pages
    sql = """
        INSERT INTO packs SELECT key, column2, size - column3, column4
        FROM ({rows}) CROSS JOIN streams ON key = column1
    """
    execute_for(db, sql, packs)


def trim(db: sqlite3.Connection, key: int, excess: int, end: int) -> None:
    """Drop the segments that begin in a stream's first `excess` bytes, but not its newest."""
    sql = "SELECT size, segments FROM packs WHERE stream = ? AND size > ? ORDER BY next LIMIT 1"
    if not (rows := db.execute(sql, (key, excess)).fetchall()):
        pack_journal(db)
        rows = db.execute(sql, (key, excess)).fetchall()
    [(position, blob)] = rows
    for segment in reversed(_decode_pack(blob)):
        position -= len(segment.data)
        if position < excess and segment.end < end:
            first = segment.end
            break
        first = segment.seq
    db.execute("UPDATE streams SET first = max(first, ?) WHERE key = ?", (first, key))
    db.execute("DELETE FROM packs WHERE stream = ? AND next <= ?", (key, first))


class SegmentCache:
    """Reads segments for one connection, which keeps a copy of the journal."""

    def __init__(self) -> None:
        self._runs: _Runs = defaultdict(list)
        self._newest = 0

    def catch_up(self, db: sqlite3.Connection) -> None:
        """Call this in each transaction, before `read`."""
        oldest = scalar(db, "SELECT min(number) FROM journal")
        if oldest is None or oldest > self._newest:  # all that was copied is in packs now
            self._runs.clear()
        try:
            self._newest = _load_journal(db, self._runs, after=self._newest)
        except BaseException:
            self._newest = 0  # half a copy is dropped next time
            raise

    def read(self, db: sqlite3.Connection, key: int, seq: int, max_bytes: int) -> list[Segment]:
        """A stream's segments that end after `seq`, while they hold less than `max_bytes`."""
        found = []
        for run in self._runs_after(db, key, seq):
            for segment in run[bisect_right(run, seq, key=_end) :]:
                found.append(segment)
                max_bytes -= len(segment.data)
                if max_bytes <= 0:
                    return found
        return found

    def _runs_after(self, db: sqlite3.Connection, key: int, seq: int) -> Iterator[list[Segment]]:
        recent = self._runs.get(key, [])
        if not recent or seq < recent[0].seq:
            sql = "SELECT segments FROM packs WHERE stream = ? AND next > ? ORDER BY next"
            with closing(db.execute(sql, (key, seq))) as rows:
                for (blob,) in rows:
                    yield _decode_pack(blob)
        yield recent


def _load_journal(db: sqlite3.Connection, runs: _Runs, *, after: int) -> int:
    """Add the rows after a number to `runs`, and return the last one's."""
    rows = db.execute("SELECT number, batch FROM journal WHERE number > ? ORDER BY 1", (after,))
    newest = after
    for number, batch in rows.fetchall():
        newest = number
        for key, segment in _decode_batch(batch):
            runs[key].append(segment)
    return newest
