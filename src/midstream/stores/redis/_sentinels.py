"""Follows the primary that a group of sentinels has elected.

A deposed primary goes on taking writes for some seconds, or for as long as it is cut off, and they
are all lost. redis-py asks the sentinels only when it connects, and believes the first. Here each
is asked twice a second, and the one that knows of the latest election is believed.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context

from midstream.errors import InvalidStore
from midstream.stores.redis._link import Link, stop
from midstream.stores.redis._url import Address, RedisUrl

_INTERVAL = 0.5


class Sentinels:
    """Calls `on_primary` with the first primary, and with each that follows it."""

    def __init__(self, url: RedisUrl, on_primary: Callable[[Address], Awaitable[None]]) -> None:
        self._service = url.service
        self._on_primary = on_primary
        self._links = [Link(url, address) for address in url.addresses]
        self._answers: dict[Link, tuple[int, Address]] = {}  # an election's number and its winner
        self._primary: Address | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> Exception | None:
        error = await self.ask()
        if error is None:
            self._tasks = [
                asyncio.create_task(self._follow(link), context=Context()) for link in self._links
            ]
        return error

    async def close(self) -> None:
        for task in self._tasks:
            await stop(task)
        for link in self._links:
            await link.close()

    async def ask(self) -> Exception | None:
        """Wait until most sentinels have named the primary, and return an error if none can."""
        tasks = [asyncio.create_task(self._ask_one(link)) for link in self._links]
        errors: list[Exception] = []
        try:
            for heard, answer in enumerate(asyncio.as_completed(tasks), 1):
                if (error := await answer) is not None:
                    errors.append(error)
                elif heard - len(errors) > len(tasks) // 2:
                    break
        finally:
            for task in tasks:
                task.cancel()
        if len(errors) == len(tasks):
            return errors[0]
        await self._heed_latest()
        return None

    async def _follow(self, link: Link) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            await self._ask_one(link)
            await self._heed_latest()

    async def _ask_one(self, link: Link) -> Exception | None:
        # During a failover, only the first of these has the new address.
        verbs = (b"GET-MASTER-ADDR-BY-NAME", b"MASTER")
        address, facts = await link.send([(b"SENTINEL", verb, self._service) for verb in verbs])
        self._answers.pop(link, None)
        if address is None:
            return InvalidStore("the sentinels know no service of the name that the URL has")
        for reply in address, facts:
            if isinstance(reply, Exception):
                return reply
        election = int(facts[facts.index(b"config-epoch") + 1])
        self._answers[link] = election, (address[0].decode(), int(address[1]))
        return None

    async def _heed_latest(self) -> None:
        if self._answers and (primary := max(self._answers.values())[1]) != self._primary:
            self._primary = primary
            await self._on_primary(primary)
