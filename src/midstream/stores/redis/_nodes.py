"""Takes each script call to the server that holds its keys.

A cluster is asked which node has which slots, and its redirections correct that map. A node that
fails starts a survey, which asks all nodes again until every owner of a slot answers. Meanwhile
calls to a silent node fail at once, so that the other streams of their batch go on.

That is why redis-py's cluster client is not used: there a silent node holds up every pipeline for
the whole timeout. It also opens a connection for each concurrent caller.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    MovedError,
    NoScriptError,
    ResponseError,
    TryAgainError,
)

from midstream.stores.redis._link import Command, Link, stop
from midstream.stores.redis._sentinels import Sentinels
from midstream.stores.redis._url import Address, RedisUrl

_TURNS = 6
_PAUSE = 0.05


class LuaScript(NamedTuple):
    source: bytes
    sha: str


class ScriptCall(NamedTuple):
    keys: list[bytes]  # in a cluster, all of one slot
    args: list[bytes | str | int]


@dataclass(slots=True)
class _Try:
    place: int  # of the call
    detour: Address | None = None  # the node that is taking its slot over
    uncached: bool = False  # the server does not have the script


class Nodes:
    """One server or a cluster. Each gets two links, so that commits never wait behind replays."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._entry = url.addresses[0]  # the only server, or the way into a cluster
        self._sentinels = Sentinels(url, self._move_to) if url.service else None
        self._links: dict[tuple[Address, bool], Link] = {}
        self._owners: list[Address] = []  # by slot; empty unless this is a cluster
        self._silent: set[Address] = set()
        self._survey: asyncio.Task[None] | None = None
        self._closed = False
        self.sharded = url.cluster
        self.listed = False  # a cluster has named all its primaries
        self.addresses = [self._entry]

    async def open(self) -> Exception | None:
        """Find out which servers there are, and return what kept them from saying."""
        if self._sentinels is not None:
            return await self._sentinels.open()
        return await self._ask_for_slots(self._entry)

    async def close(self) -> None:
        self._closed = True
        if self._sentinels is not None:
            await self._sentinels.close()
        await stop(self._survey)
        while self._links:
            await self._links.popitem()[1].close()

    async def run(self, script: LuaScript, calls: Sequence[ScriptCall], commits: bool) -> list[Any]:
        """The reply to each call, or the exception that stands for it.

        A call is repeated only if Redis said that it did not run.
        """
        replies: list[Any] = [None] * len(calls)
        tries = [_Try(place) for place in range(len(calls))]
        for turn in range(_TURNS):
            if turn > 2:  # a slot is on its way to another node
                await asyncio.sleep(_PAUSE)
            routes: dict[Address, list[_Try]] = defaultdict(list)
            for each in tries:
                routes[each.detour or self._owner(calls[each.place].keys[0])].append(each)
            sent = [
                self._send(address, commits, list(_commands(script, calls, route)))
                for address, route in routes.items()
            ]
            tries = []
            for (address, route), future in zip(routes.items(), sent, strict=True):
                answers = iter(await future)
                for each in route:
                    if each.detour:
                        next(answers)
                    reply = replies[each.place] = next(answers)
                    if isinstance(reply, Exception) and self._heed(reply, address, each):
                        tries.append(each)
            if not tries:
                break
        return replies

    def _heed(self, error: Exception, address: Address, failed: _Try) -> bool:
        """Learn from an error, and say whether the call should be made again."""
        if isinstance(error, NoScriptError):
            failed.uncached = True
        elif isinstance(error, MovedError):
            self._owners = self._owners or [address] * REDIS_CLUSTER_HASH_SLOTS
            self._owners[error.slot_id] = _announced(error.host, error.port, address)
            failed.detour = None
            self._start_survey()
        elif isinstance(error, AskError):
            failed.detour = _announced(error.host, error.port, address)
        elif isinstance(error, ClusterCrossSlotError):
            self.sharded = True  # behind a proxy, or one that would not list its slots
        elif self._owners and (isinstance(error, ClusterDownError) or not _is_reply(error)):
            # Until it answers again, calls to it fail at once and do not delay their batches.
            if isinstance(error, TimeoutError):
                self._silent.add(address)
            self._start_survey()
        return isinstance(error, NoScriptError | AskError | TryAgainError)

    async def ask_primaries(self, command: Command) -> list[Any]:
        """The reply or error of each server that is a primary just now."""
        if self._sentinels is not None and (error := await self._sentinels.ask()):
            return [error]
        if self.listed:
            await asyncio.gather(*map(self._ask_for_slots, set(self.addresses) - self._silent))
        sent = [self._send(each, False, [command]) for each in set(self._owners) or [self._entry]]
        return [(await future)[0] for future in sent]

    def reconnect(self) -> None:
        """Connect anew, since the server's name may now lead to another machine."""
        for link in self._links.values():
            link.stale = True

    async def _move_to(self, primary: Address) -> None:
        self._entry, self.addresses = primary, [primary]
        await self._close_unused_links()

    def _owner(self, key: bytes) -> Address:
        return self._owners[key_slot(key)] if self._owners else self._entry

    def _send(
        self, address: Address, commits: bool, commands: list[Command]
    ) -> asyncio.Future[list[Any]]:
        if not (self._closed or address in self._silent):
            return self._link(address, commits).send(commands)
        future = asyncio.get_running_loop().create_future()
        failure = OSError("the connection was closed") if self._closed else TimeoutError()
        future.set_result([failure] * len(commands))
        return future

    def _link(self, address: Address, commits: bool) -> Link:
        if (address, commits) not in self._links:
            self._links[address, commits] = Link(self._url, address)
        return self._links[address, commits]

    def _start_survey(self) -> None:
        if not self._closed and (self._survey is None or self._survey.done()):
            self._survey = asyncio.create_task(self._survey_nodes())

    async def _survey_nodes(self) -> None:
        while True:
            await asyncio.gather(*map(self._ask_for_slots, self.addresses))
            self._silent.intersection_update(self._owners)
            await asyncio.sleep(_PAUSE)
            if not self._silent:
                break
        await self._close_unused_links()

    async def _close_unused_links(self) -> None:
        used = {*self.addresses, *self._owners}
        while unused := next((key for key in self._links if key[0] not in used), None):
            await self._links.pop(unused).close()

    async def _ask_for_slots(self, address: Address) -> Exception | None:
        [ranges] = await self._link(address, False).send([(b"CLUSTER", b"SLOTS")])
        if isinstance(ranges, Exception):
            return None if _is_reply(ranges) else ranges
        self._silent.discard(address)
        self.sharded = self.listed = True
        self._owners = [address] * REDIS_CLUSTER_HASH_SLOTS
        # The URL's own address stays known: it may be a name that follows the cluster.
        known = {self._entry: None}
        for first, last, (host, port, *_), *_replicas in ranges:
            owner = _announced((host or b"").decode(), port, address)
            self._owners[first : last + 1] = [owner] * (last + 1 - first)
            known[owner] = None
        self.addresses = list(known)
        return None


def _commands(
    script: LuaScript, calls: Sequence[ScriptCall], tries: list[_Try]
) -> Iterator[Command]:
    for each in tries:
        if each.detour:
            yield (b"ASKING",)
        keys, args = calls[each.place]
        head = (b"EVAL", script.source) if each.uncached else (b"EVALSHA", script.sha)
        yield (*head, len(keys), *keys, *args)


def _announced(host: str, port: int, by: Address) -> Address:
    """A node leaves out the host where it is the one by which it was reached."""
    return host or (by[0] if by[1] else "localhost"), port


def _is_reply(error: Exception) -> bool:
    return isinstance(error, ResponseError)
