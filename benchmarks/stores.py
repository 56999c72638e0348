"""The shared stores through `Hub`: committed events a second, latency, and the cost of a resume.

Rates and latencies are wall-clock figures, since they include waiting for the disk and for servers.
They need a quiet machine. A rate is the best of its rounds, and a p99 their median.
CPU figures are the hub's process alone, without the server. PostgreSQL syncs every commit.
"""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

import uvloop

from benchmarks.harness import Options, Row, Spoiled, attempt, cost, in_parts, member, row
from benchmarks.load.lineup import new_store, postgres
from midstream.hub import Hub
from tests.support.postgres import pgbouncer

STREAMS = 200
RATE = 50  # events a second in each paced stream
FILLER = "the river runs to the sea, é海 " * 6  # makes an event as large as a model's


Rows = Iterator[Row | Spoiled]


class Delivery(NamedTuple):
    p99: float  # ms
    cpu: float  # µs an event


def run(options: Options) -> Rows:
    return in_parts(options, on_sqlite, on_redis, on_postgres)


def on_sqlite(options: Options) -> Rows:
    with new_store("SQLite") as (url, _):
        yield from measure(options, "SQLite", url, 100_000, 50)


def on_redis(options: Options) -> Rows:
    with new_store("Redis") as (url, _):
        yield from measure(options, "Redis", url, 50_000, 50)


def on_postgres(options: Options) -> Rows:
    with postgres() as server:
        yield from measure(options, "PostgreSQL", server.url, 100_000, 30)
        with pgbouncer(server, pool_size=20) as pooled:
            yield from measure(options, "PgBouncer", f"{pooled}?schema=pooled", 100_000, 50)


def measure(options: Options, store: str, url: str, rate_goal: int, p99_goal: int) -> Rows:
    """The goals are events a second, and milliseconds to a reader in another process."""

    def best_rate() -> float:
        count = options.size(1000)
        return max(uvloop.run(throughput(url, count)) for _ in range(options.long_rounds))

    def under_load(elsewhere: bool) -> Delivery:
        count, started = options.size(2 * RATE), time.process_time()
        rounds = [
            uvloop.run(latency(url, STREAMS, count, elsewhere=elsewhere))
            for _ in range(options.long_rounds)
        ]
        cpu = (time.process_time() - started) / sum(map(len, rounds))
        return Delivery(statistics.median(map(p99, rounds)) * 1000, cpu * 1e6)

    def lone_token(elsewhere: bool) -> float:
        return statistics.median(uvloop.run(latency(url, 1, RATE, elsewhere=elsewhere))) * 1000

    def resume_growth(length: int) -> float:
        long, short = uvloop.run(resume_times(url, [length, 1000]))
        return long / short

    rate = attempt(store, best_rate)
    yield row(store, f"committed, {STREAMS} streams", rate, "events/s", goal=rate_goal)

    paced = f"{STREAMS * RATE:,} events/s"
    for place, elsewhere, goal in (("same", False, 25), ("another", True, p99_goal)):
        delivery = attempt(store, partial(under_load, elsewhere))
        delay = member(delivery, "p99")
        yield cost(store, f"{paced}, p99, {place} process", delay, "ms", goal=goal)
        if not elsewhere:
            yield cost(store, f"{paced}, written and read", member(delivery, "cpu"), "µs CPU/event")
        delay = attempt(store, partial(lone_token, elsewhere))
        yield cost(store, f"lone token, median, {place} process", delay, "ms")

    length = options.size(100_000)
    growth = attempt(store, partial(resume_growth, length))
    case = f"resume near the end of {length:,}"
    yield cost(store, case, growth, "times as long as of 1,000", goal=1.25)


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


async def throughput(url: str, count: int) -> float:
    """Events a second, from the first stream's start until the last one's end is committed."""

    async def write() -> str:
        async with hub.writer() as writer:
            for _ in range(count):
                await writer.send(FILLER)
                await asyncio.sleep(0)
        return writer.stream_id

    async with Hub(url) as hub:
        started = time.perf_counter()
        stream_ids = await asyncio.gather(*(write() for _ in range(STREAMS)))
        seconds = time.perf_counter() - started
        for stream_id in stream_ids:
            status = await hub.status(stream_id)
            assert (status.state, status.events) == ("completed", count)
            await hub.delete(stream_id)
    return STREAMS * count / seconds


async def latency(url: str, streams: int, count: int, *, elsewhere: bool) -> list[float]:
    """Each event's seconds from its source to a reader, in this process or in another."""
    loop = asyncio.get_running_loop()
    begin: asyncio.Future[float] = loop.create_future()

    async def source(offset: float) -> AsyncIterator[str]:
        first = await begin + offset
        for number in range(count):
            await asyncio.sleep(first + number / RATE - time.monotonic())
            yield f"{time.monotonic()} {FILLER}"

    async with Hub(url) as hub:
        ids = [await hub.start(source(index / streams / RATE)) for index in range(streams)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            if elsewhere:
                reading = loop.run_in_executor(pool, read_elsewhere, url, ids)
            else:
                reading = asyncio.ensure_future(read_delays(hub, ids))
            for stream_id in ids:
                while not (reading.done() or (await hub.status(stream_id)).readers):
                    await asyncio.sleep(0.05)
            begin.set_result(time.monotonic())
            delays = await reading
    assert len(delays) == streams * count
    return delays


async def read_delays(hub: Hub, stream_ids: list[str]) -> list[float]:
    delays = []

    async def read(stream_id: str) -> None:
        async for event in hub.events(stream_id):
            delays.append(time.monotonic() - float(event.data.partition(" ")[0]))

    await asyncio.gather(*map(read, stream_ids))
    return delays


def read_elsewhere(url: str, stream_ids: list[str]) -> list[float]:
    async def main() -> list[float]:
        async with Hub(url) as hub:
            return await read_delays(hub, stream_ids)

    return uvloop.run(main())


async def resume_times(url: str, lengths: list[int]) -> list[float]:
    """For streams of these lengths, the median seconds to get the last ten events."""
    async with Hub(url) as hub:
        streams = {}
        for length in lengths:
            async with hub.writer() as writer:
                for number in range(length):
                    await writer.send(f"token {number}")
                    if number % 100 == 99:  # so that both streams end in commits of one size
                        await writer.flush()
            streams[writer.stream_id] = length
        times: dict[str, list[float]] = {stream_id: [] for stream_id in streams}
        for _ in range(200):
            for stream_id, length in streams.items():
                started = time.perf_counter()
                async with aclosing(hub.events(stream_id, after=length - 11)) as events:
                    data = [event.data async for event in events]
                times[stream_id].append(time.perf_counter() - started)
                assert data == [f"token {number}" for number in range(length - 10, length)]
    return [statistics.median(seconds) for seconds in times.values()]
