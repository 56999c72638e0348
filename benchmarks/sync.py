"""What the blocking front costs: `SyncHub` against `Hub`, writing the same events.

A run is timed by the clock, since time spent waiting for another thread is part of that cost.
"""

import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from queue import Queue

from benchmarks.harness import Row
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


def run(options):
    events = options.size(200_000)
    ways = [("writer", write_sync, write_async), ("start", start_sync, start_async)]
    for store, (way, blocking, awaited), streams in product(["memory", "sqlite"], ways, [1, 50]):
        count, ours, theirs = max(1, events // streams), [], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as directory:
                url = "memory://" if store == "memory" else f"sqlite:///{directory}/"
                ours.append(sync_hub_seconds(f"{url}a.db", blocking, streams, count))
                theirs.append(asyncio.run(hub_seconds(f"{url}b.db", awaited, streams, count)))
        case = f"{way}, {store}, {streams} at once"
        rate, peer_rate = (count * streams / min(times) for times in (ours, theirs))
        yield Row("SyncHub writes", case, rate, "events/s", "Hub", peer_rate, goal=0.5)
