"""Topics through `start_topic` and `follow_topic`: what they add, and catching up."""

from functools import partial

from benchmarks.harness import Options, cost
from benchmarks.load.latency import awake, catch_up
from benchmarks.load.lineup import STORES, Lineup, apps, on_store
from benchmarks.serving import CPU, Rows, paced

PEER = "rakaia-streams"


def run(options: Options) -> Rows:
    with Lineup({name: partial(on_store, name, "SQLite") for name in ("topics", "hub")}) as pair:
        for streams in (20, 200):
            case, workload = paced(options.size(streams))
            ours, theirs = pair.race(options.long_rounds, workload).values()
            yield cost("topic", f"{case}, SQLite", ours, CPU, "hub.start", theirs)

    stores = {store: partial(on_store, "topics", store) for store in STORES}
    with Lineup(stores | apps(PEER)) as lineup:
        for usual, goal in ((10_000, 100), (100_000, None)):
            count = options.size(usual)
            times = lineup.race(options.long_rounds, partial(catch_up, count=count), run=awake)
            for store in STORES:
                case = f"catching up on {count:,} events, {store}"
                yield cost("topic", case, times[store], "ms", PEER, times[PEER])
                if goal:
                    yield cost("topic", case, times[store], "ms", goal=goal)
