"""The events that every server sends, and that every reader must get."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from functools import cache

from benchmarks.sse_inputs import to_json, values

POOL = 10_007


@cache
def pool(template: str = "{}") -> list[str]:
    """Chat Completions chunks that all differ in their text, each put into `template`."""
    chunks = values(POOL)
    for number, chunk in enumerate(chunks):
        chunk["choices"][0]["delta"]["content"] += str(number)
    return [template.format(to_json(chunk)) for chunk in chunks]


@cache
def ending(template: str = "{}") -> list[str]:
    """What makes an answer whole. Without it, midstream would fail the stream."""
    (last,) = values(1)
    last["choices"][0] |= {"delta": {}, "finish_reason": "stop"}
    return [template.format(to_json(last)), template.format("[DONE]")]


def texts(key: int, count: int, template: str = "{}") -> Iterator[str]:
    """The `count` events of answer `key`. Each begins elsewhere, so that a mix-up shows."""
    items, last = pool(template), ending(template)
    indexes = range(key, key + count - len(last))
    return itertools.chain((items[index % POOL] for index in indexes), last)


async def produce(
    key: int, count: int, rate: float, template: str = "{}", gate: Awaitable[object] | None = None
) -> AsyncIterator[str]:
    """`texts`, once `gate` is done: `rate` a second, or with a rate of 0 all at once."""
    if gate is not None:
        await gate
    if not rate:
        for text in texts(key, count, template):
            yield text
        return
    # Streams are spread evenly over the interval, as unrelated answers would be.
    due = time.monotonic() + (key * 0.618 % 1 - time.monotonic() * rate % 1) / rate
    for text in texts(key, count, template):
        due += 1 / rate
        await asyncio.sleep(due - time.monotonic())
        yield text
