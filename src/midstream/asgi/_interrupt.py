"""A block that can be broken off from outside, without a task of its own."""

import asyncio
from types import TracebackType


class Interrupt:
    """`async with` this, once; `fire` then ends the block quietly at whatever it awaits."""

    __slots__ = ("_timeout", "fired")

    def __init__(self) -> None:
        self.fired = False
        self._timeout: asyncio.Timeout | None = None

    def fire(self) -> None:
        if not self.fired and self._timeout is not None:
            self._timeout.reschedule(0)
        self.fired = True

    async def __aenter__(self) -> None:
        self._timeout = asyncio.timeout(0 if self.fired else None)
        await self._timeout.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        try:
            await timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            return True
        return False
