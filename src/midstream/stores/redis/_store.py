"""The store contract, as calls of the Lua scripts."""

import logging
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import msgspec

from midstream.errors import InvalidStore, StoreFull, StoreUnavailable
from midstream.sse.wire import label
from midstream.stores.contract import (
    NO_WRITER,
    Binding,
    Creation,
    Ending,
    Page,
    PartlyUnavailable,
    Record,
    Search,
    Segment,
    Tally,
    Write,
)
from midstream.stores.limits import Limits
from midstream.stores.redis._catalog import Catalog
from midstream.stores.redis._continuity import Continuity
from midstream.stores.redis._link import Command
from midstream.stores.redis._nodes import Nodes
from midstream.stores.redis._scripts import (
    MICRO,
    KeyNames,
    Scripts,
    checked,
    microseconds,
    optional,
)
from midstream.stores.redis._subscriber import RedisSubscriber
from midstream.stores.redis._url import RedisUrl

logger = logging.getLogger("midstream.hub")

_RECORD_FIELDS = 9  # in a script's reply, before the entries
_DONE, _NO_ROOM = 1, 0  # the replies that are numbers

# A log entry is the MessagePack array [seq, end, at, data], with a header of one fixed size: Lua
# knows the data's length without parsing, and a whole page is decoded in one call.
_pack_header = struct.Struct(">BBQBQBdBI").pack
_decode_entries = msgspec.msgpack.Decoder(list[tuple[int, int, float, bytes]]).decode
_decode_ending = msgspec.json.Decoder(Ending).decode


class RedisStore:
    """One event loop's connections to Redis."""

    batch_window = 0.01

    def __init__(self, url: RedisUrl, limits: Limits) -> None:
        self._lease = microseconds(limits.lease)
        self._retention = microseconds(limits.retention)
        self._max_stream_bytes = int(limits.max_stream_bytes)
        self._keys = KeyNames(url.prefix)
        self._nodes = Nodes(url)
        self._scripts = Scripts(self._nodes, self._keys)
        self._catalog = Catalog(self._scripts, self._lease, int(limits.max_store_bytes))
        self._continuity = Continuity(self._nodes, self._catalog)
        self._subscriber = RedisSubscriber(url, self._keys, self._nodes)

    async def open(self, on_change: Callable[[str], None]) -> None:
        await self._scripts.open()
        await self._catalog.open()
        await self._continuity.keep_up()
        await self._subscriber.open(on_change)

    async def close(self) -> None:
        try:
            await self._catalog.close()
        finally:
            await self._subscriber.close()
            await self._nodes.close()

    async def sweep(self) -> None:
        await self._catalog.sweep()  # Redis expires the streams and keys themselves.
        await self._continuity.keep_up()

    async def create(self, creation: Creation) -> Record:
        stream_id, token = creation.stream_id, creation.token
        lease = microseconds(creation.wait) if token == NO_WRITER else self._lease
        full = await self._catalog.is_still_full()
        shared = (lease, self._retention, int(full), token, creation.meta, creation.topic)
        creating = self._scripts.on_streams("create", shared, [(stream_id, ())])
        (reply,) = await self._catalog.creating(stream_id, lease + self._retention, creating)
        return _record(self._needing_room([reply])[0])

    async def write(self, writes: Sequence[Write]) -> Mapping[str, Record | None]:
        full, endings = int(self._catalog.full), self._keys.endings
        shared = (self._lease, self._retention, self._max_stream_bytes, full, endings)
        # No local holds the copies of the data, which an error's traceback would keep alive.
        replies = await self._catalog.writing(
            writes,
            self._retention,
            self._scripts.on_streams(
                "write", shared, [(write.stream_id, _arguments(write)) for write in writes]
            ),
        )
        refused: dict[str, Record | None] = {}
        errors: dict[str, Exception] = {}
        for write, reply in zip(writes, replies, strict=True):
            if reply == _DONE:
                continue
            if isinstance(reply, InvalidStore):
                # Its keys now belong to something else, so the stream is gone for good.
                logger.error("Stream %s cannot be written: %s", label(write.stream_id), reply)
                refused[write.stream_id] = None
            elif isinstance(reply, Exception):
                errors[write.stream_id] = reply
            else:
                refused[write.stream_id] = reply and _record(reply)
        if errors:
            _fail(errors, len(writes), refused)
        return refused

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        streams = [(stream_id, (seq,)) for stream_id, seq in wanted]
        replies = await self._scripts.on_streams("read", (max_bytes,), streams)
        if errors := {
            stream_id: reply
            for (stream_id, _), reply in zip(wanted, replies, strict=True)
            if isinstance(reply, Exception)
        }:
            _fail(errors, len(wanted), {})
        return [
            reply and Page(_record(reply), _segments(reply[_RECORD_FIELDS:])) for reply in replies
        ]

    async def delete(self, stream_id: str) -> None:
        streams = [(stream_id, ("",))]
        checked(await self._scripts.on_streams("delete", (self._keys.endings,), streams))
        await self._catalog.forget(stream_id)

    async def find(self, search: Search) -> list[tuple[float, str]]:
        return await self._catalog.find(search)

    async def bind(self, bindings: Sequence[Binding]) -> list[str | None]:
        names = [
            (each.name, (optional(each.expected), optional(each.value), microseconds(each.seconds)))
            for each in bindings
        ]
        full = await self._catalog.is_still_full()
        replies = await self._scripts.on_names("bind", (int(full),), names)
        self._catalog.count_keys(
            each for each, reply in zip(bindings, replies, strict=True) if _took(each, reply)
        )
        return list(map(_text, self._needing_room(replies)))

    async def bound(self, names: Sequence[str]) -> list[str | None]:
        replies = await self._scripts.on_names("bound", (), [(name, ()) for name in names])
        return list(map(_text, checked(replies)))

    async def intact_for(self) -> float:
        return await self._continuity.seconds()

    def watch(self, stream_id: str) -> None:
        self._subscriber.watch(stream_id)

    def unwatch(self, stream_id: str) -> None:
        self._subscriber.unwatch(stream_id)

    async def put_tallies(self, process: str, texts: Mapping[str, str]) -> None:
        streams = [(stream_id, (text,)) for stream_id, text in texts.items()]
        for reply in await self._scripts.on_streams("put_tallies", (process,), streams):
            if isinstance(reply, StoreUnavailable):
                raise reply

    async def tallies(self, stream_ids: Sequence[str]) -> list[list[Tally]]:
        replies = await self._scripts.on_streams("tallies", (), [(each, ()) for each in stream_ids])
        return [
            [Tally(text.decode(), age / MICRO) for text, age in each] for each in checked(replies)
        ]

    def _needing_room(self, replies: list[Any]) -> list[Any]:
        if _NO_ROOM in checked(replies):
            raise StoreFull(
                f"running streams and keys fill the store's {self._catalog.max_bytes} bytes "
                "(max_store_bytes)"
            )
        return replies


def _fail(
    errors: Mapping[str, Exception], streams: int, refused: Mapping[str, Record | None]
) -> NoReturn:
    first = next(iter(errors.values()))
    if len(errors) == streams:
        raise first
    error = PartlyUnavailable(str(first))
    error.failed, error.refused = errors.keys(), refused
    raise error


def _text(reply: bytes | None) -> str | None:
    return None if reply is None else reply.decode()


def _took(binding: Binding, reply: object) -> bool:
    return binding.value is not None and reply == binding.value.encode()


def _arguments(write: Write) -> Command:
    ending = b"" if write.ending is None else msgspec.json.encode(write.ending)
    meta = optional(write.meta)
    if (segment := write.segment) is None:
        return write.token, write.seq, b"!" if write.forced else b"", b"", ending, meta
    seq, end, data = segment.seq, segment.end, segment.data
    header = _pack_header(0x94, 0xCF, seq, 0xCF, end, 0xCB, segment.at, 0xC6, len(data))
    return write.token, write.seq, b"%d-%d" % (end, seq), header + data, ending, meta


def _record(reply: list[Any]) -> Record:
    token, meta, created, first, next_seq, ending, ended, lapsed, topic = reply[:_RECORD_FIELDS]
    return Record(
        token.decode(),
        meta.decode(),
        created / MICRO,
        first,
        next_seq,
        ending and _decode_ending(ending),
        ended and ended / MICRO,
        bool(lapsed),
        topic.decode(),
    )


def _segments(entries: list[bytes]) -> list[Segment]:
    array = b"".join([struct.pack(">BI", 0xDD, len(entries)), *entries])
    return [Segment(seq, end, data, at) for seq, end, at, data in _decode_entries(array)]
