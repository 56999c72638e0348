"""Takes each script call to the server that holds its keys."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    ClusterDownError,
    MovedError,
    NoScriptError,
    ResponseError,
    TryAgainError,
)

from midstream.hub._stores.redis._link import Command, Link
from midstream.hub._stores.redis._settings import Address, Settings

_ATTEMPTS = 6
_PAUSE = 0.05


class Script:
    """A Lua file of this package, after what all of them share."""

    def __init__(self, name: str, *, writes: bool) -> None:
        folder = files(__package__)
        self.source = (folder / "common.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest()
        self.writes = writes


class Call(NamedTuple):
    keys: Sequence[bytes]  # in a cluster, all of one slot
    args: Sequence[bytes | str | int]


class Nodes:
    """One server or a cluster. Each gets two links, so that commits never wait behind replays.

    redis-py's cluster client is not used: it opens a connection for each concurrent caller, and
    one silent node holds up, and then repeats, a pipeline for all the others.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._links: dict[tuple[Address, bool], Link] = {}
        self._owners: list[Address] = []  # by slot; empty unless this is a cluster
        self._silent: set[Address] = set()
        self._survey: asyncio.Task[None] | None = None
        self._closed = False
        self.sharded = settings.cluster
        self.addresses = [settings.address]

    async def open(self) -> Exception | None:
        """Find out whether this is a cluster, and return what kept the server from saying."""
        return await self._ask_for_slots(self._settings.address)

    async def close(self) -> None:
        self._closed = True
        if self._survey is not None:
            self._survey.cancel()
            await asyncio.wait([self._survey])
        while self._links:
            await self._links.popitem()[1].close()

    async def run(self, script: Script, calls: Sequence[Call]) -> list[Any]:
        """The reply to each call, or the exception that stands for it.

        A call is repeated only if Redis said that it did not run.
        """
        replies: list[Any] = [None] * len(calls)
        pending: Sequence[int] = range(len(calls))
        detours: dict[int, Address] = {}
        uncached: set[int] = set()
        for attempt in range(_ATTEMPTS):
            routes: dict[Address, list[tuple[int | None, Command]]] = defaultdict(list)
            for index in pending:
                keys, args = calls[index]
                route = routes[detours.get(index) or self._owner(keys[0])]
                if index in detours:
                    route.append((None, (b"ASKING",)))
                head = (b"EVAL", script.source) if index in uncached else (b"EVALSHA", script.sha)
                route.append((index, (*head, len(keys), *keys, *args)))
            sent = [
                (address, route, self._send(address, script.writes, [each for _, each in route]))
                for address, route in routes.items()
            ]
            pending = []
            for address, route, future in sent:
                for (at, _), reply in zip(route, await future, strict=True):
                    if at is None:
                        continue
                    replies[at] = reply
                    if not isinstance(reply, Exception):
                        continue
                    if isinstance(reply, NoScriptError):
                        uncached.add(at)
                    elif isinstance(reply, MovedError) and self._owners:
                        self._owners[reply.slot_id] = (reply.host or address[0], reply.port)
                        detours.pop(at, None)
                        self._start_survey()
                    elif isinstance(reply, AskError) and self._owners:
                        detours[at] = (reply.host or address[0], reply.port)
                    elif not isinstance(reply, TryAgainError):
                        self._suspect(address, reply)
                        continue
                    pending.append(at)
            if not pending:
                break
            if attempt > 1:  # a slot is on its way to another node
                await asyncio.sleep(_PAUSE)
        return replies

    def reconnect(self) -> None:
        """Connect anew, since the server's name may now lead to another machine."""
        for link in self._links.values():
            link.stale = True

    def _owner(self, key: bytes) -> Address:
        return self._owners[key_slot(key)] if self._owners else self._settings.address

    def _send(
        self, address: Address, writes: bool, commands: list[Command]
    ) -> asyncio.Future[list[Any]]:
        if not (self._closed or address in self._silent):
            return self._link(address, writes).send(commands)
        future = asyncio.get_running_loop().create_future()
        failure = OSError("the connection was closed") if self._closed else TimeoutError()
        future.set_result([failure] * len(commands))
        return future

    def _link(self, address: Address, writes: bool) -> Link:
        if (address, writes) not in self._links:
            self._links[address, writes] = Link(self._settings.connection(address))
        return self._links[address, writes]

    def _suspect(self, address: Address, error: Exception) -> None:
        if self._owners and (isinstance(error, ClusterDownError) or not _is_reply(error)):
            # Until it answers again, calls to it fail at once and do not delay their batches.
            if isinstance(error, TimeoutError):
                self._silent.add(address)
            self._start_survey()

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
        for address, writes in list(self._links):
            if address not in self.addresses and address not in self._owners:
                await self._links.pop((address, writes)).close()

    async def _ask_for_slots(self, address: Address) -> Exception | None:
        [ranges] = await self._link(address, False).send([(b"CLUSTER", b"SLOTS")])
        if isinstance(ranges, Exception):
            return None if _is_reply(ranges) else ranges
        self._silent.discard(address)
        self.sharded = True
        self._owners = [address] * REDIS_CLUSTER_HASH_SLOTS
        # The URL's own address stays known: it may be a name that follows the cluster.
        known = {self._settings.address: None}
        for first, last, (host, port, *_), *_replicas in ranges:
            owner = (host.decode() if host else address[0], port)
            self._owners[first : last + 1] = [owner] * (last + 1 - first)
            known[owner] = None
        self.addresses = list(known)
        return None


def _is_reply(error: Exception) -> bool:
    return isinstance(error, ResponseError)
