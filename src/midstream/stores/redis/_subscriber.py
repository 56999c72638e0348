"""News of other processes' writes, over one subscriber connection.

redis-py's `PubSub` is not used: after a reconnection it subscribes to all channels in one command,
which some servers refuse as too long, and it never notices a server that has gone silent.
"""

import asyncio
import logging
from collections.abc import Callable
from itertools import count

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from midstream.stores.redis._link import (
    FAILURES,
    Command,
    connected,
    describe,
    pack,
    patience,
    stop,
)
from midstream.stores.redis._nodes import Nodes
from midstream.stores.redis._scripts import KeyNames, in_batches
from midstream.stores.redis._url import Address, RedisUrl

logger = logging.getLogger("midstream.hub")

_PING_INTERVAL = 1.0
_RETRY_INTERVAL = 0.25
_REFUSED_INTERVAL = 30.0


class RedisSubscriber:
    """Subscribes to the watched streams' channels and to the one for endings, and stays so.

    A cluster passes every message to every node, so any one of them will do.
    """

    def __init__(self, url: RedisUrl, keys: KeyNames, nodes: Nodes) -> None:
        self._url = url
        self._keys = keys
        self._nodes = nodes
        self._watched: dict[bytes, str] = {}  # stream ids by channel
        self._changed: set[bytes] = set()  # channels whose state Redis has yet to be told
        self._wake = asyncio.Event()
        self._tried = asyncio.Event()
        self._heard = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._task = asyncio.create_task(self._run())
        await self._tried.wait()

    async def close(self) -> None:
        await stop(self._task)

    def watch(self, stream_id: str) -> None:
        channel, _ = self._keys.of(stream_id)
        self._watched[channel] = stream_id
        self._changed.add(channel)
        self._wake.set()

    def unwatch(self, stream_id: str) -> None:
        channel, _ = self._keys.of(stream_id)
        if self._watched.pop(channel, None) is not None:
            self._changed.add(channel)
            self._wake.set()

    async def _run(self) -> None:
        for turn in count():
            addresses = self._nodes.addresses
            pause = _RETRY_INTERVAL
            try:
                await self._subscribe(addresses[turn % len(addresses)])
            except ResponseError as error:
                logger.warning(
                    "Live readers will lag: Redis refused to subscribe: %s", describe(error)
                )
                pause = _REFUSED_INTERVAL
            except FAILURES:
                pass  # The store's calls fail too, and their callers report it.
            finally:
                self._tried.set()
            self._changed.clear()
            await asyncio.sleep(pause)

    async def _subscribe(self, address: Address) -> None:
        async with connected(self._url, address) as connection:
            self._changed = {self._keys.endings, *self._watched}
            self._wake.set()
            jobs = self._listen(connection), self._tell(connection), self._ping(connection, address)
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _listen(self, connection: AbstractConnection) -> None:
        while True:
            kind, channel, *rest = await connection.read_response()
            self._heard.set()
            if (stream_id := self._watched.get(channel)) is not None:
                # A subscription's confirmation is the first hint.
                self._on_change(stream_id)
            elif channel == self._keys.endings:
                self._tried.set()
                if kind == b"message":
                    self._on_change(self._keys.stream_id(rest[0]))

    async def _tell(self, connection: AbstractConnection) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            changed, self._changed = self._changed, set()
            wanted = {
                each for each in changed if each in self._watched or each == self._keys.endings
            }
            for verb, channels in (b"SUBSCRIBE", wanted), (b"UNSUBSCRIBE", changed - wanted):
                for batch in in_batches(list(channels)):
                    await _send(connection, (verb, *batch))

    async def _ping(self, connection: AbstractConnection, address: Address) -> None:
        """Raise if the server has gone without closing the connection, or is no longer used."""
        while address in self._nodes.addresses:
            self._heard.clear()
            await asyncio.sleep(_PING_INTERVAL)
            if not self._heard.is_set():
                await _send(connection, (b"PING",))
                async with patience():
                    await self._heard.wait()
        raise ConnectionError


async def _send(connection: AbstractConnection, command: Command) -> None:
    # redis-py would connect anew, without the subscriptions.
    if not connection.is_connected:
        raise ConnectionError
    async with patience():
        await connection.send_packed_command(pack(command), check_health=False)
