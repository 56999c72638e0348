"""The store contract, as calls of the Lua scripts."""

import logging
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from redis.crc import key_slot
from redis.exceptions import AuthenticationError, ReadOnlyError

from midstream.errors import InvalidStore, MidstreamError, StoreUnavailable
from midstream.hub._ids import label
from midstream.hub._limits import MIB, Limits
from midstream.hub._store import Ending, Note, Page, Record, Segment, Write
from midstream.hub._stores.redis._hints import Hints
from midstream.hub._stores.redis._keys import Keys
from midstream.hub._stores.redis._link import Command
from midstream.hub._stores.redis._nodes import Call, Nodes, Script
from midstream.hub._stores.redis._settings import Settings

_log = logging.getLogger("midstream.hub")

_CREATE = Script("create", writes=True)
_WRITE = Script("write", writes=True)
_DELETE = Script("delete", writes=True)
_PUT_NOTES = Script("put_notes", writes=True)
_READ = Script("read", writes=False)
_NOTES = Script("notes", writes=False)
_INDEX = Script("index", writes=False)

# Redis serves nobody else during a call.
_CALL_STREAMS = 500
_CALL_BYTES = 16 * MIB

_INDEX_SIZE = 10_000
_MICRO = 1_000_000

# A log entry is the MessagePack array [seq, end, at, data], with a header of one fixed size: Lua
# knows the data's length without parsing, and a whole page is decoded in one call.
_pack_header = struct.Struct(">BBQBQBdBI").pack
_decode_entries = msgspec.msgpack.Decoder(list[tuple[int, int, float, bytes]]).decode
_decode_ending = msgspec.json.Decoder(Ending).decode


class RedisStore:
    """One event loop's connections to Redis."""

    batch_window = 0.005

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self._settings = settings
        self._keys = Keys(settings.prefix)
        self._nodes = Nodes(settings)
        self._hints = Hints(settings, self._keys, self._nodes)
        self._lease = _microseconds(limits.lease)
        self._retention = _microseconds(limits.retention)
        self._max_stream_bytes = int(limits.max_stream_bytes)
        self._index_due = 0.0
        self._sweep_rank = 0
        self.watch = self._hints.watch
        self.unwatch = self._hints.unwatch

    async def open(self, on_change: Callable[[str], None]) -> None:
        if (error := await self._nodes.open()) is not None:
            if isinstance(error, AuthenticationError):
                raise InvalidStore("Redis wants another user name or password than the URL has")
            raise self._translate(error)
        await self._index("list", 0, 0)
        await self._hints.open(on_change)

    async def close(self) -> None:
        await self._hints.close()
        await self._nodes.close()

    async def create(self, stream_id: str, token: str, meta: str, reopen: bool) -> Record:
        shared = (self._lease, self._retention, token, meta, int(reopen))
        [reply] = _raise_first(await self._each(_CREATE, shared, [(stream_id, ())]))
        await self._add_to_index(reply[2], stream_id)
        return _record(reply)

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        shared = (self._lease, self._retention, self._max_stream_bytes, self._keys.endings)
        replies = await self._each(
            _WRITE, shared, [(write.stream_id, _arguments(write)) for write in writes]
        )
        refused: dict[str, Record | None] = {}
        for write, reply in zip(writes, replies, strict=True):
            if isinstance(reply, InvalidStore):
                _log.error("Stream %s cannot be written: %s", label(write.stream_id), reply)
                refused[write.stream_id] = None
            elif isinstance(reply, Exception):
                raise reply
            elif reply != 1:
                refused[write.stream_id] = reply and _record(reply)
        if time.monotonic() >= self._index_due and len(refused) < len(writes):
            await self._add_to_index()
        return refused

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        streams = [(stream_id, (seq,)) for stream_id, seq in wanted]
        replies = _raise_first(await self._each(_READ, (max_bytes,), streams))
        return [reply and Page(_record(reply), _segments(reply[8:])) for reply in replies]

    async def delete(self, stream_id: str) -> None:
        _raise_first(await self._each(_DELETE, (self._keys.endings,), [(stream_id, ())]))

    async def put_notes(self, author: str, texts: Mapping[str, str]) -> None:
        streams = [(stream_id, (text,)) for stream_id, text in texts.items()]
        _raise_first(await self._each(_PUT_NOTES, (author,), streams))

    async def notes(self, stream_ids: Sequence[str]) -> list[list[Note]]:
        replies = _raise_first(await self._each(_NOTES, (), [(each, ()) for each in stream_ids]))
        return [[Note(text.decode(), age / _MICRO) for text, age in notes] for notes in replies]

    async def newest(self, limit: int) -> list[str]:
        found: dict[str, None] = {}
        rank = 0
        while len(found) < limit:
            alive, gone = await self._look_up(rank, limit)
            found |= dict.fromkeys(alive)
            if len(alive) + len(gone) < limit:
                break
            rank += limit
        return list(found)[:limit]

    async def sweep(self) -> None:
        """Redis expires the streams. This takes their ids off the index, a part at a time."""
        alive, gone = await self._look_up(self._sweep_rank, _CALL_STREAMS)
        more = len(alive) + len(gone) == _CALL_STREAMS
        self._sweep_rank = self._sweep_rank + len(alive) if more else 0
        if gone:
            await self._index("remove", *(part for entry in gone for part in entry))

    async def _look_up(self, rank: int, count: int) -> tuple[list[str], list[tuple[bytes, str]]]:
        """Of a part of the index, the ids of streams that exist, and the entries of the others."""
        listed = await self._index("list", rank, rank + count - 1)
        ids = [each.decode() for each in listed[::2]]
        replies = await self._each(_READ, (0,), [(stream_id, (0,)) for stream_id in ids])
        entries = list(zip(listed[1::2], ids, _raise_first(replies, StoreUnavailable), strict=True))
        return (
            [stream_id for _, stream_id, reply in entries if isinstance(reply, list)],
            [(at, stream_id) for at, stream_id, reply in entries if not isinstance(reply, list)],
        )

    async def _add_to_index(self, *entry: int | str) -> None:
        """This also makes the shared keys outlast whatever is written in the next half lease."""
        self._index_due = time.monotonic() + self._lease / _MICRO / 2
        with suppress(StoreUnavailable):  # No guarantee rests on the index.
            await self._index("add", self._lease * 3 // 2 + self._retention, _INDEX_SIZE, *entry)

    async def _index(self, *args: bytes | str | int) -> Any:
        [reply] = await self._nodes.run(_INDEX, [Call(self._keys.shared, args)])
        if isinstance(reply, Exception):
            raise self._translate(reply)
        return reply

    async def _each(
        self, script: Script, shared: Command, streams: Iterable[tuple[str, Command]]
    ) -> list[Any]:
        """Run `script` on streams in few calls, and return each one's reply or error."""
        batches: list[_Batch] = []
        filling: dict[int, _Batch] = {}
        replies: list[Any] = []
        keys_of, sharded = self._keys.of, self._nodes.sharded
        for stream_id, args in streams:
            keys = keys_of(stream_id)
            slot = key_slot(keys[0]) if sharded else 0
            batch = filling.get(slot)
            if batch is None or len(batch.places) == _CALL_STREAMS or batch.size > _CALL_BYTES:
                batch = filling[slot] = _Batch([], list(shared), [])
                batches.append(batch)
            batch.keys += keys
            batch.args += args
            batch.places.append(len(replies))
            if script is _WRITE:
                batch.size += len(args[3])  # type: ignore[arg-type]
            replies.append(None)
        results = await self._nodes.run(script, [Call(each.keys, each.args) for each in batches])
        for batch, result in zip(batches, results, strict=True):
            if isinstance(result, Exception):
                result = [result] * len(batch.places)
            for place, reply in zip(batch.places, result, strict=True):
                replies[place] = self._translate(reply) if isinstance(reply, Exception) else reply
        return replies

    def _translate(self, error: Exception) -> MidstreamError:
        text = str(error)
        where = f"under the prefix {self._settings.prefix!r}"
        if text.startswith("FORMAT ") and (version := text.split()[1]) != "nil":
            return InvalidStore(
                f"Redis has streams of format {version} {where}, and this release knows only "
                "format 1: a newer midstream wrote them"
            )
        if text.startswith(("FORMAT ", "WRONGTYPE", "ERR The ID specified", "The ID specified")):
            return InvalidStore(f"Redis has data {where} that midstream did not write")
        if isinstance(error, ReadOnlyError):
            self._nodes.reconnect()
        return self._settings.unavailable(error)


class _Batch(msgspec.Struct):
    keys: list[bytes]
    args: list[bytes | str | int]
    places: list[int]
    size: int = 0


def _microseconds(seconds: float) -> int:
    # Lua's numbers are exact up to 2**53, which leaves room for decades.
    return round(min(seconds, 1e9) * _MICRO)


def _raise_first(replies: list[Any], kind: type[Exception] = MidstreamError) -> list[Any]:
    for reply in replies:
        if isinstance(reply, kind):
            raise reply
    return replies


def _arguments(write: Write) -> Command:
    ending = b"" if write.ending is None else msgspec.json.encode(write.ending)
    if (segment := write.segment) is None:
        return write.token, write.seq, b"!" if write.forced else b"", b"", ending
    seq, end, data = segment.seq, segment.end, segment.data
    header = _pack_header(0x94, 0xCF, seq, 0xCF, end, 0xCB, segment.at, 0xC6, len(data))
    return write.token, write.seq, b"%d-%d" % (end, seq), header + data, ending


def _record(reply: list[Any]) -> Record:
    token, meta, created, first, next_seq, ending, ended, lapsed = reply[:8]
    return Record(
        token.decode(),
        meta.decode(),
        created / _MICRO,
        first,
        next_seq,
        ending and _decode_ending(ending),
        ended and ended / _MICRO,
        bool(lapsed),
    )


def _segments(entries: list[bytes]) -> list[Segment]:
    array = b"".join([struct.pack(">BI", 0xDD, len(entries)), *entries])
    return [Segment(seq, end, data, at) for seq, end, at, data in _decode_entries(array)]
