"""What it costs to start an answer: the time to the first token, and an `Idempotency-Key`.

The model answers at once, so none of this hides behind its wait. PostgreSQL's CPU is not counted.
"""

from functools import partial

from benchmarks import relay
from benchmarks.harness import Options, cost, member, take_turns
from benchmarks.load.latency import RequestCost, awake, short_answers
from benchmarks.load.lineup import STORES, Lineup, apps, on_store
from benchmarks.serving import BARE, Rows

SERVE = "midstream serve"
KEYED = ", with a key"
MEASURES = {"first_token": "ms to the first token", "cpu": "µs CPU/request"}


def run(options: Options) -> Rows:
    resumable = {
        f"Resumable, {store}": partial(on_store, "resumable model", store) for store in STORES
    }
    proxies = {
        SERVE: lambda: relay.midstream(lineup.server("model")),
        "nginx": lambda: relay.nginx(lineup.server("model")),
    }
    ours = [*resumable, SERVE]

    def turn(name: str, at_once: int, keyed: bool) -> RequestCost:
        workload = partial(short_answers, count=options.size(100), at_once=at_once, keyed=keyed)
        return awake(workload, lineup.server(name))

    with Lineup(apps("model") | resumable | proxies) as lineup:
        for at_once in (1, 10):
            runs = {name: partial(turn, name, at_once, False) for name in ("model", "nginx", *ours)}
            runs |= {name + KEYED: partial(turn, name, at_once, True) for name in ours}
            results = take_turns(options.rounds, runs, best=lowest_of_each)
            for work in ours:
                yield from rows(work, f"{at_once} at once", results)


def lowest_of_each(rounds: list[RequestCost]) -> RequestCost:
    return RequestCost(*map(min, zip(*rounds, strict=True)))


def rows(work: str, case: str, results: dict) -> Rows:
    peer, name = ("nginx", "nginx") if work == SERVE else (BARE, "model")
    plain, keyed = results[work], results[work + KEYED]
    for measure, unit in MEASURES.items():
        ours, with_key, theirs = (member(each, measure) for each in (plain, keyed, results[name]))
        yield cost(work, case, ours, unit, peer, theirs)
        yield cost(work, case + KEYED, with_key, unit, "no key", ours)
    if work.endswith("SQLite"):
        ours, with_key = (member(each, "commits") for each in (plain, keyed))
        yield cost(work, case + KEYED, with_key, "commits/request", "no key", ours)
