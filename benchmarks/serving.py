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


def run(options: Options) -> Iterator[Row]:
    servers.most_connections()
    for part in (answers, broadcast, idle_readers, middleware):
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


def answers(options: Options, stack: ExitStack) -> Iterator[Row]:
    start = stack.enter_context
    directory = start(tempfile.TemporaryDirectory())

    def on_redis(name: str) -> Server:
        redis = start(RedisServer(f"{directory}/{name}"))
        return start(app(name, redis.url, redis_pid=redis.process.pid))

    memory, plain, rakaia = (
        start(app(name)) for name in ("hub", "sse-starlette", "rakaia-streams")
    )
    sqlite, redis = start(app("hub", f"sqlite:///{directory}/streams.db")), on_redis("hub")
    on_redis_too = on_redis("fastapi-resumable-stream")

    ours, theirs = take_turns(options.rounds, burst(options), [memory, plain])
    yield row("hub.reply", "a burst, memory", ours, plain.name, theirs, 8)

    case, workload = paced(options)
    contenders = [memory, plain, sqlite, redis, rakaia, on_redis_too]
    cpu = dict(zip(contenders, take_turns(rounds(options), workload, contenders), strict=True))
    yield row("hub.reply", f"{case}, memory", cpu[memory], plain.name, cpu[plain], 1.3)
    for store, server in (("SQLite", sqlite), ("Redis", redis)):
        for peer, goal in ((rakaia, 2), (on_redis_too, 10)):
            yield row("hub.reply", f"{case}, {store}", cpu[server], peer.name, cpu[peer], goal)

    count = options.size(100_000)
    workload = partial(workloads.replay, count=count)
    *ours, theirs = take_turns(rounds(options), workload, [memory, sqlite, redis, rakaia])
    for store, figure in zip(("memory", "SQLite", "Redis"), ours, strict=True):
        yield row(
            "hub.reply", f"replaying {count:,} events, {store}", figure, rakaia.name, theirs, 10
        )


def broadcast(options: Options, stack: ExitStack) -> Iterator[Row]:
    readers = min(options.size(1000), servers.most_connections())
    contenders = [stack.enter_context(app(name)) for name in ("hub", "sse-starlette")]
    if servers.NGINX and servers.NCHAN.exists():
        contenders.append(stack.enter_context(servers.nchan()))
    else:
        print(f"Leaving out nchan, which needs nginx and {servers.NCHAN}")
    workload = partial(workloads.broadcast, readers=readers, count=EVENTS, rate=25)
    ours, *others = take_turns(rounds(options), workload, contenders)
    case = f"one stream to {readers:,} readers"
    for peer, theirs, goal in zip(
        contenders[1:], others, (2.5, WITHIN_ONE_AND_A_HALF), strict=False
    ):
        yield row("hub.reply", case, ours, peer.name, theirs, goal)


def idle_readers(options: Options, stack: ExitStack) -> Iterator[Row]:
    readers = min(options.size(5000), servers.most_connections())

    def weigh(name: str, shared: bool) -> float:
        with app(name) as server:
            return once(partial(workloads.idle, readers=readers, shared=shared), server)

    for shared, streams, goal in ((True, "one stream", 2), (False, "a stream each", None)):
        ours, theirs = weigh("hub", shared), weigh("sse-starlette", shared)
        case = f"{readers:,} idle readers, {streams}"
        yield row("hub.reply", case, ours, "sse-starlette", theirs, goal, "kB/reader")


def middleware(options: Options, stack: ExitStack) -> Iterator[Row]:
    pair = [stack.enter_context(app(name)) for name in ("resumable", "bare")]
    for case, workload in (("a burst", burst(options)), paced(options)):
        ours, theirs = take_turns(rounds(options), workload, pair)
        yield row("Resumable", case, ours, "the bare route", theirs, UNDER_30_PERCENT_MORE)
    workload = partial(workloads.plain, count=options.size(5000))
    ours, theirs = take_turns(options.rounds, workload, pair)
    yield row("Resumable", "a JSON route", ours, "the bare route", theirs, unit="µs CPU/request")
