"""The browser client in Node, beside both interfaces of eventsource-parser. Needs `make node`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Options, Row, Spoiled
from tests.support.node import client_size, run_script

PEERS = {"stream": "eventsource-parser, stream", "callback": "eventsource-parser, callback"}


def run(options: Options) -> Iterator[Row | Spoiled]:
    script = Path(__file__).with_suffix(".js")
    for row in run_script(script, options.size(50_000), options.rounds, timeout=600):
        if "failure" in row:
            yield Spoiled(row["work"], row["case"], row["failure"])
            continue
        for key, peer in PEERS.items():
            yield Row(
                row["work"], row["case"], row["midstream"], "events/s", peer, row[key], goal=1
            )
    for case, minify, goal in (("as shipped", False, None), ("minified", True, 4096)):
        yield Row("gzipped", case, client_size(minify), "bytes", goal=goal, lower_is_better=True)
