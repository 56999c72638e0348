"""Takes each script call to the server that holds its keys."""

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

from midstream.stores.redis._link import Command, Link
from midstream.stores.redis._settings import Address, Settings

_TURNS = 6
_PAUSE = 0.05


class Script(NamedTuple):
    source: bytes
    sha: str
    commits: bool  # which of a server's two links it takes


class Call(NamedTuple):
    keys: list[bytes]  # in a cluster, all of one slot
    args: list[bytes | str | int]


@dataclass(slots=True)
class _Try:
    place: int  # of the call
    detour: Address | None = None  # the node that is taking its slot over
    uncached: bool = False  # the server does not have the script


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
        self._listed = False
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
        tries = [_Try(place) for place in range(len(calls))]
        for turn in range(_TURNS):
            if turn > 2:  # a slot is on its way to another node
                await asyncio.sleep(_PAUSE)
            routes: dict[Address, list[_Try]] = defaultdict(list)
            for each in tries:
                routes[each.detour or self._owner(calls[each.place].keys[0])].append(each)
            sent = [
                self._send(address, script.commits, list(_commands(script, calls, route)))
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
            self._owners[error.slot_id] = (error.host or address[0], error.port)
            failed.detour = None
            self._start_survey()
        elif isinstance(error, AskError):
            failed.detour = (error.host or address[0], error.port)
        elif isinstance(error, ClusterCrossSlotError):
            self.sharded = True  # behind a proxy, or one that would not list its slots
        elif self._owners and (isinstance(error, ClusterDownError) or not _is_reply(error)):
            # Until it answers again, calls to it fail at once and do not delay their batches.
            if isinstance(error, TimeoutError):
                self._silent.add(address)
            self._start_survey()
        return isinstance(error, NoScriptError | AskError | TryAgainError)

    async def ask_primaries(self, command: Command) -> list[Any]:
        """Each primary's reply or error, or nothing if they are not all known."""
        if self.sharded and not self._listed:
            return []
        primaries = set(self._owners) or {self._settings.address}
        sent = [self._send(address, False, [command]) for address in primaries]
        return [(await future)[0] for future in sent]

    def reconnect(self) -> None:
        """Connect anew, since the server's name may now lead to another machine."""
        for link in self._links.values():
            link.stale = True

    def _owner(self, key: bytes) -> Address:
        return self._owners[key_slot(key)] if self._owners else self._settings.address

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
            self._links[address, commits] = Link(self._settings.connection(address))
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
        for address, commits in list(self._links):
            if address not in self.addresses and address not in self._owners:
                await self._links.pop((address, commits)).close()

    async def _ask_for_slots(self, address: Address) -> Exception | None:
        [ranges] = await self._link(address, False).send([(b"CLUSTER", b"SLOTS")])
        if isinstance(ranges, Exception):
            return None if _is_reply(ranges) else ranges
        self._silent.discard(address)
        self.sharded = self._listed = True
        self._owners = [address] * REDIS_CLUSTER_HASH_SLOTS
        # The URL's own address stays known: it may be a name that follows the cluster.
        known = {self._settings.address: None}
        for first, last, (host, port, *_), *_replicas in ranges:
            owner = (host.decode() if host else address[0], port)
            self._owners[first : last + 1] = [owner] * (last + 1 - first)
            known[owner] = None
        self.addresses = list(known)
        return None


def _commands(script: Script, calls: Sequence[Call], tries: list[_Try]) -> Iterator[Command]:
    for each in tries:
        if each.detour:
            yield (b"ASKING",)
        keys, args = calls[each.place]
        head = (b"EVAL", script.source) if each.uncached else (b"EVALSHA", script.sha)
        yield (*head, len(keys), *keys, *args)


def _is_reply(error: Exception) -> bool:
    return isinstance(error, ResponseError)
