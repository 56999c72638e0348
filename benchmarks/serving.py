"""Streams served over HTTP: the server's CPU time per delivered event, and memory per reader."""

import asyncio
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import (
    Contender,
    Options,
    Row,
    Spoiled,
    at_most_more,
    attempt,
    compare,
    cost,
)
from benchmarks.load import servers, workloads
from benchmarks.load.events import texts
from benchmarks.load.lineup import Lineup, apps, on_store
from midstream.hub import Hub

CPU = "µs CPU/event"
RATE = 50
EVENTS = 150  # of a paced stream
PEER = "sse-starlette"
BARE = "the bare route"

Rows = Iterator[Row | Spoiled]


def run(options: Options) -> Rows:
    servers.most_connections()
    for part in (in_memory, judging, idle_readers, stored, middleware):
        yield from part(options)


def burst(count: int) -> tuple[str, workloads.Workload]:
    workload = partial(workloads.answers, streams=10, count=count, rate=0)
    return f"a burst of {10 * count:,} events", workload


def paced(streams: int) -> tuple[str, workloads.Workload]:
    workload = partial(workloads.answers, streams=streams, count=EVENTS, rate=RATE)
    return f"{streams:,} streams at {RATE}/s", workload


def in_memory(options: Options) -> Rows:
    """`hub.start` and `ReplyResponse` as they come, beside a peer and beside their own variants."""
    wrapped, unchecked = "hub in StreamingResponse", "hub, unchecked"
    with Lineup(apps("hub", wrapped, unchecked, PEER)) as lineup:
        for (case, workload), rounds, goal in (
            (burst(options.size(1000)), options.rounds, None),
            (burst(options.size(10_000)), options.rounds, 12),
            (paced(options.size(200)), options.long_rounds, 1.5),
        ):
            cpu = lineup.race(rounds, workload, "hub", wrapped, unchecked, PEER)
            yield cost("hub.reply", case, cpu["hub"], CPU, PEER, cpu[PEER], goal)
            yield cost("hub.reply in StreamingResponse", case, cpu[wrapped], CPU, PEER, cpu[PEER])
            yield cost("ending check", case, cpu["hub"], CPU, "the check off", cpu[unchecked])

        readers = min(options.size(1000), servers.most_connections())
        case = f"one stream to {readers:,} readers"
        # At half the rate, with which sse-starlette keeps up.
        workload = partial(workloads.broadcast, readers=readers, count=EVENTS, rate=RATE / 2)
        cpu = lineup.race(options.long_rounds, workload, "hub", PEER)
        yield cost("hub.reply", case, cpu["hub"], CPU, PEER, cpu[PEER], 2.5)


def judging(options: Options) -> Rows:
    """All that `hub.start` spends on knowing a model's events.

    `check_endings=False` does not show that, since a hub then still looks for a provider's error.
    """

    async def write(events: list[str]) -> tuple[str, int]:
        async def source():
            for event in events:
                yield event

        ended = asyncio.Queue()
        async with Hub() as hub:
            await hub.start(source(), on_end=ended.put)
            status = await ended.get()
        return status.state, status.events

    def contender(name: str, events: list[str]) -> Contender:
        return Contender(name, lambda: asyncio.run(write(events)))

    for count in options.size(10_000), options.size(100_000):
        answer = list(texts(0, count))
        unknown = [text.replace("choices", "options").replace("chat", "quiz") for text in answer]
        ours, theirs = contender("midstream", answer), contender("events of no known kind", unknown)
        case = f"hub.start on {count:,} events"
        yield compare(options, "ending check", case, ours, [theirs], amount=count)


def idle_readers(options: Options) -> Rows:
    readers = min(options.size(5000), servers.most_connections())

    def weigh(name: str, shared: bool) -> float:
        with servers.app(name) as server:
            return workloads.once(partial(workloads.idle, readers=readers, shared=shared), server)

    for shared, streams, goal in ((True, "one stream", 2), (False, "a stream each", None)):
        ours, theirs = (attempt(name, partial(weigh, name, shared)) for name in ("hub", PEER))
        case = f"{readers:,} idle readers, {streams}"
        yield cost("hub.reply", case, ours, "kB/reader", PEER, theirs, goal)


def stored(options: Options) -> Rows:
    """Beside the peers that can resume."""
    rakaia, slow = "rakaia-streams", "fastapi-resumable-stream"
    stores = {store: partial(on_store, "hub", store) for store in ("SQLite", "Redis")}
    case, workload = paced(options.size(200))
    with Lineup(stores | apps(rakaia) | {slow: partial(on_store, slow, "Redis")}) as lineup:
        cpu = lineup.race(options.long_rounds, workload, *stores, rakaia)
        cpu |= lineup.race(1, workload, slow)  # it falls behind, so its one round is a long one
    for store in stores:
        yield cost("hub.reply", f"{case}, {store}", cpu[store], CPU, rakaia, cpu[rakaia], 2)
    yield cost("hub.reply", f"{case}, Redis", cpu["Redis"], CPU, slow, cpu[slow], 10)


def middleware(options: Options) -> Rows:
    goal = at_most_more(25)
    for name, route in ((PEER, PEER), ("bare", "StreamingResponse")):
        with Lineup(apps(f"resumable {name}", name)) as pair:
            for case, workload in (burst(options.size(10_000)), paced(options.size(200))):
                ours, theirs = pair.race(options.long_rounds, workload).values()
                yield cost("Resumable", f"{route}, {case}", ours, CPU, BARE, theirs, goal)
    with Lineup(apps("resumable bare", "bare")) as pair:
        workload = partial(workloads.plain, count=options.size(5000))
        ours, theirs = pair.race(options.rounds, workload).values()
    yield cost("Resumable", "a JSON route", ours, "µs CPU/request", BARE, theirs, at_most_more(10))
