"""python -m soak [--store sqlite|redis] [--short] [--seconds N] [--streams N] [--seed N]"""

import argparse
import sys
from dataclasses import replace

import uvloop

from soak.checker import check
from soak.report import report
from soak.running import soak
from soak.settings import FULL, SHORT

STORES = ("sqlite", "redis")


def main():
    parser = argparse.ArgumentParser("python -m soak", description="Exits with 1 on any anomaly.")
    parser.add_argument("--store", choices=STORES, help="default: one after the other")
    parser.add_argument("--short", action="store_true", help="the form that the test suite runs")
    parser.add_argument("--seconds", type=float, help=f"of load (default: {FULL.seconds})")
    parser.add_argument("--streams", type=int, help=f"at once (default: {FULL.streams})")
    parser.add_argument("--seed", type=int, help=f"default: {FULL.seed}")
    options = vars(parser.parse_args())
    store, settings = options.pop("store"), SHORT if options.pop("short") else FULL
    settings = replace(settings, **{k: v for k, v in options.items() if v is not None})
    if settings.streams < 1:
        parser.error("--streams must be at least 1")

    failed = False
    for name in [store] if store else STORES:
        print(f"Soaking {name} for {settings.seconds:g} s or more", flush=True)
        run = uvloop.run(soak(name, settings))
        anomalies = check(run)
        print(report(run, anomalies), end="\n\n", flush=True)
        failed |= bool(anomalies)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
