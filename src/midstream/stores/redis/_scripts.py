"""Runs the Lua scripts on any number of streams or names, and turns Redis's errors into ours."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, TypeVar
from urllib.parse import unquote

from redis.crc import key_slot
from redis.exceptions import AuthenticationError, OutOfMemoryError, ReadOnlyError

from midstream.errors import InvalidStore, MidstreamError, StoreFull, StoreUnavailable
from midstream.stores.redis._link import Command, describe
from midstream.stores.redis._nodes import LuaScript, Nodes, ScriptCall

_Item = TypeVar("_Item")

MICRO = 1_000_000  # the scripts count time in microseconds

# Streams in one command, during which Redis serves nobody else. A write has eight arguments for
# each, and ElastiCache Serverless takes 3,999 at most.
BATCH_SIZE = 400

_NEWER = re.compile(r"FORMAT (\d+)")
_FOREIGN = re.compile(r"FORMAT |WRONGTYPE|The ID specified in XADD")

# These actions take a server's link for commits. The rest may be slow, and take the other.
_COMMITS = {"create", "write", "delete", "bind", "mark", "count_keys"}


def _load(name: str) -> LuaScript:
    folder = files(__package__)
    source = (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
    return LuaScript(source, sha1(source, usedforsecurity=False).hexdigest())


_STREAMS, _KEYS, _CATALOG = map(_load, ("streams", "keys", "catalog"))


class KeyNames:
    """The keys and channels under one prefix. A stream's state key also names its channel."""

    def __init__(self, prefix: str) -> None:
        self._prefix = _escape(prefix)
        shared = self._prefix + b":{all}:"
        self.of_catalog = [shared + b"format", shared + b"catalog", shared + b"index"]
        self.endings = shared + b"endings"

    def of(self, stream_id: str) -> tuple[bytes, bytes]:
        """A stream's state and its log."""
        stem = b"%b:{%b}" % (self._prefix, _escape(stream_id))
        return stem + b":state", stem + b":log"

    def of_name(self, name: str) -> bytes:
        return b"%b:{%b}:key" % (self._prefix, _escape(name))

    def stream_id(self, state: bytes) -> str:
        return unquote(state[len(self._prefix) + len(":{") : -len("}:state")].decode())


class Scripts:
    """Runs the scripts' actions on the keys of one prefix.

    An action gets the `shared` arguments, then each stream's or name's own. It gives a reply or an
    error for each.
    """

    def __init__(self, nodes: Nodes, keys: KeyNames) -> None:
        self._nodes = nodes
        self.keys = keys

    async def open(self) -> None:
        if isinstance(error := await self._nodes.open(), AuthenticationError):
            raise InvalidStore("Redis wants another user name or password than the URL has")
        if error is not None:
            raise error if isinstance(error, MidstreamError) else self._translate(error)

    async def on_streams(
        self, action: str, shared: Command, streams: Sequence[tuple[str, Command]]
    ) -> list[Any]:
        keys = [self.keys.of(stream_id) for stream_id, _ in streams]
        return await self._run(_STREAMS, action, shared, keys, [own for _, own in streams])

    async def on_names(
        self, action: str, shared: Command, names: Sequence[tuple[str, Command]]
    ) -> list[Any]:
        keys = [(self.keys.of_name(name),) for name, _ in names]
        return await self._run(_KEYS, action, shared, keys, [own for _, own in names])

    async def on_catalog(self, action: str, *args: bytes | str | int) -> Any:
        call = ScriptCall(self.keys.of_catalog, [action, *args])
        (reply,) = await self._nodes.run(_CATALOG, [call], action in _COMMITS)
        if isinstance(reply, Exception):
            raise self._translate(reply)
        return reply

    async def _run(
        self,
        script: LuaScript,
        action: str,
        shared: Command,
        keys: Sequence[tuple[bytes, ...]],
        args: Sequence[Command],
    ) -> list[Any]:
        batches = [batch for places in self._by_slot(keys) for batch in in_batches(places)]
        calls = [ScriptCall([], [action, *shared]) for _ in batches]
        for places, call in zip(batches, calls, strict=True):
            for place in places:
                call.keys.extend(keys[place])
                call.args.extend(args[place])
        results = await self._nodes.run(script, calls, action in _COMMITS)
        replies: list[Any] = [None] * len(keys)
        for places, result in zip(batches, results, strict=True):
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


def checked(replies: list[Any]) -> list[Any]:
    """The replies, unless one is an error, which is raised."""
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def in_batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE))


def microseconds(seconds: float) -> int:
    # Lua's numbers are exact up to 2**53, which leaves room for decades.
    return round(min(seconds, 1e9) * MICRO)


def optional(text: str | None) -> str:
    """Redis has no argument for `None`, so a text is told from it by a leading "="."""
    return "" if text is None else "=" + text


def _escape(text: str) -> bytes:
    """Without braces, the text can neither begin nor end a hash tag."""
    return text.replace("%", "%25").replace("{", "%7B").replace("}", "%7D").encode()
