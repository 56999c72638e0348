"""For how long Redis has certainly kept every key.

Each way to lose a key shows in `INFO`: a restart or a failover changes a primary's ids, and an
eviction, a flush or a reset of the counters moves a counter. These values of all primaries make a
fingerprint, and no key was lost between two looks that saw the same one. Processes pool their looks
in the catalog, so a new one knows what the others do. A server on which none of this ever happened
vouches for its uptime. Without `INFO` nothing would tell of an eviction, so the answer is 0.
"""

import asyncio
import math
import re
import time
from contextlib import suppress
from hashlib import sha256

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.stores.redis._catalog import Catalog
from midstream.stores.redis._nodes import Nodes

_LOOK_INTERVAL = 10.0
_LOOK_TIME = 0.5  # for a look that nobody asked for, which a silent node must not hold up
_INFO = ("INFO", "server", "stats", "replication", "cluster", "commandstats")
_FIELD = re.compile(r"^([\w|]+):(.*)\r", re.MULTILINE)
_IDENTITY = ("run_id", "master_replid")
_LOSSES = (
    "evicted_keys",
    "cmdstat_flushall",
    "cmdstat_flushdb",
    "cmdstat_swapdb",
    "cmdstat_config|resetstat",
)
_NEEDED = {
    *_IDENTITY,
    "evicted_keys",
    "total_commands_processed",
    "uptime_in_seconds",
    "server_time_usec",
}


class Continuity:
    """One process's looks at the servers."""

    def __init__(self, nodes: Nodes, catalog: Catalog) -> None:
        self._nodes = nodes
        self._catalog = catalog
        self._fingerprint = ""
        self._commands = 0  # that the servers had processed at the last look
        self._since = 0.0  # like the times below, on the monotonic clock
        self._reset_at = -math.inf
        self._last_seen = -math.inf
        self._next_look = -math.inf

    async def keep_up(self) -> None:
        """Look now and then, so that the time since a loss counts before anyone asks."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_INTERVAL
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_TIME):
                    await self.seconds()

    async def seconds(self) -> float:
        asked = time.monotonic()
        replies = await self._nodes.ask_primaries(_INFO)
        servers = [
            dict(_FIELD.findall(reply.decode(errors="replace")))
            for reply in replies
            if isinstance(reply, bytes)
        ]
        if len(servers) < len(replies) or not all(map(_can_vouch, servers)):
            return 0
        if not self._nodes.listed and (
            self._nodes.sharded or servers[0].get("cluster_enabled") == "1"
        ):
            return 0  # There may be other nodes.
        signs = sorted([each.get(name, "0") for name in _IDENTITY + _LOSSES] for each in servers)
        fingerprint = sha256(repr(signs).encode()).hexdigest()
        commands = sum(int(each["total_commands_processed"]) for each in servers)
        now = time.monotonic()
        if fingerprint != self._fingerprint:
            start = now - min(map(_spotless_for, servers))
            # If it began before the last look, the URL has since come to lead to another server.
            self._since = start if start > self._last_seen else now
            self._fingerprint = fingerprint
        elif commands < self._commands:  # A second reset may leave the same counters as the first.
            self._since = self._reset_at = now
        self._last_seen, self._commands = now, commands
        seconds = max(asked - self._since, 0)
        with suppress(StoreUnavailable, InvalidStore):
            seconds = await self._catalog.pool_continuity(fingerprint, seconds)
        return min(seconds, now - self._reset_at)


def _can_vouch(info: dict[str, str]) -> bool:
    counts_commands = any(name.startswith("cmdstat_") for name in info)
    return info.get("role") == "master" and info.keys() >= _NEEDED and counts_commands


def _spotless_for(info: dict[str, str]) -> float:
    """The server's uptime if it never lost a key and never was a replica, else 0."""
    blemishes = (*_LOSSES, "total_net_repl_input_bytes")
    if info.get("second_repl_offset") != "-1" or any(info.get(n, "0") != "0" for n in blemishes):
        return 0
    # Redis counts from the beginning of the second in which it started, and we from its end.
    fraction = int(info["server_time_usec"]) / 1e6 % 1
    return max(int(info["uptime_in_seconds"]) - 1 + fraction, 0)
