"""Waiting on conditions."""

import asyncio
import inspect
import time

POLL = 0.01


def wait_until(condition, timeout=20):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(POLL)
    return result


async def eventually(condition, timeout=20):
    """Like `wait_until`, inside an event loop; `condition` may be async."""
    async with asyncio.timeout(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(POLL)
