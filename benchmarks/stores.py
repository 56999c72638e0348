"""The shared stores through `Hub`: committed events a second, latency, and the cost of a resume.

Rates and latencies are wall-clock figures, since they include waiting for the disk and for servers.
They need a quiet machine. A rate is the best of three rounds, and a p99 their median.
CPU figures are the hub's process alone, without the server. PostgreSQL syncs every commit.
"""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing

import uvloop

from benchmarks.harness import Options, Row
from midstream.hub import Hub
from tests.support.postgres import PostgresServer, pgbouncer
from tests.support.redis import RedisServer

STREAMS = 200
RATE = 50  # events a second in each paced stream
FILLER = "the river runs to the sea, é海 " * 6  # makes an event as large as a model's


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, RedisServer(directory) as redis:
        yield from measure(options, "SQLite", f"sqlite:///{directory}/streams.db", 100_000, 50)
        yield from measure(options, "Redis", redis.url, 50_000, 50)
    with PostgresServer(fsync="on", shared_buffers="128MB") as postgres:  # its own defaults
        yield from measure(options, "PostgreSQL", postgres.url, 100_000, 30)
        with pgbouncer(postgres, pool_size=20) as pooled:
            yield from measure(options, "PgBouncer", f"{pooled}?schema=pooled", 100_000, 50)


def measure(options: Options, store: str, url: str, rate_goal: int, p99_goal: int) -> Iterator[Row]:
    """The goals are events a second, and milliseconds to a reader in another process."""

    def cost(case: str, value: float, unit: str, goal: float | None = None) -> Row:
        return Row(store, case, value, unit, goal=goal, lower_is_better=True)

    rate = max(uvloop.run(throughput(url, options.size(1500))) for _ in range(3))
    yield Row(store, f"committed, {STREAMS} streams", rate, "events/s", goal=rate_goal)

    count = options.size(5 * RATE)
    paced = f"{STREAMS * RATE:,} events/s"
    for place, elsewhere, goal in (("same", False, 25), ("another", True, p99_goal)):
        started = time.process_time()
        rounds = [uvloop.run(latency(url, STREAMS, count, elsewhere=elsewhere)) for _ in range(3)]
        cpu = (time.process_time() - started) / sum(map(len, rounds))
        yield cost(
            f"{paced}, p99, {place} process", statistics.median(map(p99, rounds)) * 1000, "ms", goal
        )
        if not elsewhere:
            yield cost(f"{paced}, written and read", cpu * 1e6, "µs CPU/event")

    for place, elsewhere in (("same", False), ("another", True)):
        delays = uvloop.run(latency(url, 1, 2 * RATE, elsewhere=elsewhere))
        yield cost(f"lone token, median, {place} process", statistics.median(delays) * 1000, "ms")

    long = options.size(1_000_000)
    ours, theirs = uvloop.run(resume_times(url, [long, 1000]))
    case = f"resume near the end of {long:,}"
    yield Row(store, case, ours * 1000, "ms", "of 1,000", theirs * 1000, 0.8, lower_is_better=True)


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
