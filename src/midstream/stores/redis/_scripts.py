"""The Lua scripts, run on any number of streams, with Redis's errors turned into ours."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.crc import key_slot
from redis.exceptions import AuthenticationError, OutOfMemoryError, ReadOnlyError

from midstream.errors import InvalidStore, MidstreamError, StoreFull, StoreUnavailable
from midstream.stores.redis._keys import Keys
from midstream.stores.redis._link import Command, describe
from midstream.stores.redis._nodes import Call, Nodes, Script

_STREAMS_PER_CALL = 500  # Redis serves nobody else during a call

_NEWER = re.compile(r"FORMAT (\d+)")
_FOREIGN = re.compile(r"FORMAT |WRONGTYPE|The ID specified in XADD")


def _load(name: str, *, commits: bool = False) -> Script:
    folder = files(__package__)
    source = (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest(), commits)


CREATE = _load("create", commits=True)
WRITE = _load("write", commits=True)
DELETE = _load("delete", commits=True)
READ = _load("read")
BIND = _load("bind", commits=True)
BOUND = _load("bound")
PUT_TALLIES = _load("put_tallies")
TALLIES = _load("tallies")
SUMMARIZE = _load("summarize")
_CATALOG = _load("catalog", commits=True)


class Scripts:
    """Runs the scripts on the keys of one prefix."""

    def __init__(self, nodes: Nodes, keys: Keys) -> None:
        self._nodes = nodes
        self._keys = keys
        self.endings = keys.endings

    async def open(self) -> None:
        if isinstance(error := await self._nodes.open(), AuthenticationError):
            raise InvalidStore("Redis wants another user name or password than the URL has")
        if error is not None:
            raise self._translate(error)

    async def catalog(self, *args: bytes | str | int) -> Any:
        (reply,) = await self._nodes.run(_CATALOG, [Call([*self._keys.shared], [*args])])
        if isinstance(reply, Exception):
            raise self._translate(reply)
        return reply

    async def run(
        self, script: Script, shared: Command, streams: Sequence[tuple[str, Command]]
    ) -> list[Any]:
        """Like `attempt`, but raise if it failed for any stream."""
        replies = await self.attempt(script, shared, streams)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def attempt(
        self, script: Script, shared: Command, streams: Sequence[tuple[str, Command]]
    ) -> list[Any]:
        """Each stream's reply or error. The arguments are `shared`, then each stream's own."""
        keys_of = self._keys.of_name if script in (BIND, BOUND) else self._keys.of
        keys = [keys_of(stream_id) for stream_id, _ in streams]
        batches = [
            places[start : start + _STREAMS_PER_CALL]
            for places in self._by_slot(keys)
            for start in range(0, len(places), _STREAMS_PER_CALL)
        ]
        calls = [Call([], [*shared]) for _ in batches]
        for places, call in zip(batches, calls, strict=True):
            for place in places:
                call.keys.extend(keys[place])
                call.args.extend(streams[place][1])
        replies: list[Any] = [None] * len(streams)
        for places, result in zip(batches, await self._nodes.run(script, calls), strict=True):
            own = [result] * len(places) if isinstance(result, Exception) else result
            for place, reply in zip(places, own, strict=True):
                replies[place] = self._translate(reply) if isinstance(reply, Exception) else reply
        return replies

    def _by_slot(self, keys: Sequence[tuple[bytes, ...]]) -> Iterable[Sequence[int]]:
        if not self._nodes.sharded:
            return [range(len(keys))]
        slots: dict[int, list[int]] = defaultdict(list)
        for place, (state, *_) in enumerate(keys):
            slots[key_slot(state)].append(place)
        return slots.values()

    def _translate(self, error: Exception) -> MidstreamError:
        text = describe(error)
        if newer := _NEWER.search(text):
            return InvalidStore(
                f"Redis has streams of format {newer[1]} under this prefix, from a newer "
                "midstream: this one knows format 1"
            )
        if _FOREIGN.search(text):
            return InvalidStore("Redis has keys under this prefix that midstream did not write")
        if isinstance(error, ReadOnlyError):
            self._nodes.reconnect()
        if isinstance(error, OutOfMemoryError):
            return StoreFull("Redis is out of memory (maxmemory)")
        return StoreUnavailable(f"Redis is unavailable: {text}")
