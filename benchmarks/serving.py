"""Streams served over HTTP: the server's CPU time per delivered event, and memory per reader."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import Options, Row
from benchmarks.load import servers, workloads
from benchmarks.load.servers import Server, app
from benchmarks.load.workloads import once, take_turns
from tests.support.redis import RedisServer

CPU = "µs CPU/event"
RATE = 50
EVENTS = 150  # of a paced stream
UNDER_30_PERCENT_MORE = 0.77
WITHIN_ONE_AND_A_HALF = 0.67
WAYS = "hub", "hub in StreamingResponse"
BARE = "the bare route"


def run(options: Options) -> Iterator[Row]:
    servers.most_connections()
    for part in (in_memory, idle_readers, stored, middleware):
        with ExitStack() as stack:
            yield from part(options, stack)


def row(work: str, case: str, ours: float, peer: str, theirs: float, goal=None, unit=CPU) -> Row:
    return Row(work, case, ours, unit, peer, theirs, goal, lower_is_better=True)


def rounds(options: Options) -> int:
    return 1 if options.quick else 3


def burst(options: Options) -> workloads.Workload:
    return partial(workloads.answers, streams=10, count=options.size(10_000), rate=0)


def paced(options: Options) -> tuple[str, workloads.Workload]:
    streams = options.size(200)
    workload = partial(workloads.answers, streams=streams, count=EVENTS, rate=RATE)
    return f"{streams:,} streams at {RATE}/s", workload


def both_ways(case: str, ours: list[float], theirs: float, goal=None, unit=CPU) -> Iterator[Row]:
    """Rows for the servers of `WAYS`. The goal is set for the way that the docs show first."""
    yield row("hub.reply", case, ours[0], "sse-starlette", theirs, goal, unit)
    yield row("hub.reply in StreamingResponse", case, ours[1], "sse-starlette", theirs, None, unit)


def in_memory(options: Options, stack: ExitStack) -> Iterator[Row]:
    contenders = [stack.enter_context(app(name)) for name in (*WAYS, "sse-starlette")]
    *ours, theirs = take_turns(options.rounds, burst(options), contenders)
    yield from both_ways("a burst", ours, theirs, 8)

    case, workload = paced(options)
    *ours, theirs = take_turns(rounds(options), workload, contenders)
    yield from both_ways(case, ours, theirs, 1.3)

    if servers.NGINX and servers.NCHAN.exists():
        contenders.append(stack.enter_context(servers.nchan()))
    else:
        print(f"Leaving out nchan, which needs nginx and {servers.NCHAN}")
    readers = min(options.size(1000), servers.most_connections())
    case = f"one stream to {readers:,} readers"
    workload = partial(workloads.broadcast, readers=readers, count=EVENTS, rate=RATE / 2)
    figures = take_turns(rounds(options), workload, contenders)
    yield from both_ways(case, figures[:2], figures[2], 2.5)
    for theirs in figures[3:]:
        yield row("hub.reply", case, figures[0], "nchan", theirs, WITHIN_ONE_AND_A_HALF)


def idle_readers(options: Options, stack: ExitStack) -> Iterator[Row]:
    readers = min(options.size(5000), servers.most_connections())

    def weigh(name: str, shared: bool) -> float:
        with app(name) as server:
            return once(partial(workloads.idle, readers=readers, shared=shared), server)

    for shared, streams, goal in ((True, "one stream", 2), (False, "a stream each", None)):
        *ours, theirs = (weigh(name, shared) for name in (*WAYS, "sse-starlette"))
        yield from both_ways(
            f"{readers:,} idle readers, {streams}", ours, theirs, goal, "kB/reader"
        )


def stored(options: Options, stack: ExitStack) -> Iterator[Row]:
    start = stack.enter_context
    directory = start(tempfile.TemporaryDirectory())

    def on_redis(name: str) -> Server:
        redis = start(RedisServer(f"{directory}/{name}"))
        return start(app(name, redis.url, redis_pid=redis.process.pid))

    stores = {
        "SQLite": start(app("hub", f"sqlite:///{directory}/streams.db")),
        "Redis": on_redis("hub"),
    }
    rakaia = start(app("rakaia-streams"))
    goals = {rakaia: 2, on_redis("fastapi-resumable-stream"): 10}

    case, workload = paced(options)
    contenders = [*stores.values(), *goals]
    cpu = dict(zip(contenders, take_turns(rounds(options), workload, contenders), strict=True))
    for store, server in stores.items():
        for peer, goal in goals.items():
            yield row("hub.reply", f"{case}, {store}", cpu[server], peer.name, cpu[peer], goal)

    stores["memory"] = start(app("hub"))
    count = options.size(100_000)
    workload = partial(workloads.replay, count=count)
    *ours, theirs = take_turns(rounds(options), workload, [*stores.values(), rakaia])
    for store, figure in zip(stores, ours, strict=True):
        case = f"replaying {count:,} events, {store}"
        yield row("hub.reply", case, figure, rakaia.name, theirs, 10)


def middleware(options: Options, stack: ExitStack) -> Iterator[Row]:
    for name, route in (("sse-starlette", "sse-starlette"), ("bare", "StreamingResponse")):
        pair = [stack.enter_context(app(each)) for each in (f"resumable {name}", name)]
        for case, workload in (("a burst", burst(options)), paced(options)):
            ours, theirs = take_turns(rounds(options), workload, pair)
            yield row("Resumable", f"{route}, {case}", ours, BARE, theirs, UNDER_30_PERCENT_MORE)
    workload = partial(workloads.plain, count=options.size(5000))
    ours, theirs = take_turns(rounds(options), workload, pair)
    yield row("Resumable", "a JSON route", ours, BARE, theirs, unit="µs CPU/request")
