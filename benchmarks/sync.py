"""What the blocking front costs: `SyncHub` against `Hub`, writing the same events.

A run is timed by the clock, since time spent waiting for another thread is part of that cost.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from queue import Queue

from benchmarks.harness import row, take_turns
from benchmarks.load.lineup import new_store
from midstream.hub import Hub, SyncHub

PAYLOAD = {"text": "a token or two"}


async def write_async(hub, count):
    async with hub.writer() as writer:
        for _ in range(count):
            await writer.send(PAYLOAD)
    return writer.stream_id


def write_sync(hub, count):
    with hub.writer() as writer:
        for _ in range(count):
            writer.send(PAYLOAD)
    return writer.stream_id


async def start_async(hub, count):
    async def source():
        for _ in range(count):
            yield PAYLOAD

    ended = asyncio.Queue()
    await hub.start(source(), on_end=ended.put)
    return (await ended.get()).stream_id


def start_sync(hub, count):
    ended = Queue()
    hub.start((PAYLOAD for _ in range(count)), on_end=ended.put)
    return ended.get().stream_id


async def hub_seconds(url, write, streams, count):
    async with Hub(url) as hub:
        started = time.perf_counter()
        ids = await asyncio.gather(*(write(hub, count) for _ in range(streams)))
        seconds = time.perf_counter() - started
        assert [(await hub.status(each)).events for each in ids] == [count] * streams
    return seconds


def sync_hub_seconds(url, write, streams, count):
    with SyncHub(url) as hub, ThreadPoolExecutor(streams) as threads:
        started = time.perf_counter()
        ids = list(threads.map(write, [hub] * streams, [count] * streams))
        seconds = time.perf_counter() - started
        assert [hub.status(each).events for each in ids] == [count] * streams
    return seconds


def events_a_second(seconds, store, write, streams, count):
    with new_store(store) as (url, _):
        return streams * count / seconds(url, write, streams, count)


def run(options):
    def in_a_loop(*arguments):
        return asyncio.run(hub_seconds(*arguments))

    events = options.size(100_000)
    ways = [("writer", write_sync, write_async), ("start", start_sync, start_async)]
    for store, (way, blocking, awaited), streams in product(["memory", "SQLite"], ways, [1, 50]):
        sizes = streams, max(1, events // streams)
        runs = {
            "SyncHub": partial(events_a_second, sync_hub_seconds, store, blocking, *sizes),
            "Hub": partial(events_a_second, in_a_loop, store, awaited, *sizes),
        }
        ours, theirs = take_turns(options.rounds, runs, best=max).values()
        case = f"{way}, {store}, {streams} at once"
        yield row("SyncHub writes", case, ours, "events/s", "Hub", theirs, goal=0.5)
