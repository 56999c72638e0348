"""python -m soak [--store NAME] [--short] [--seconds N] [--streams N] [--seed N]"""

import argparse
import logging
import multiprocessing
import pickle
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from tempfile import NamedTemporaryFile

from soak.checker import check
from soak.report import report
from soak.running import STORES, soak
from soak.settings import FULL, SHORT


def main():
    parser = argparse.ArgumentParser("python -m soak", description="Exits with 1 on any anomaly.")
    parser.add_argument("--store", choices=STORES, help="default: all at the same time")
    parser.add_argument("--short", action="store_true", help="the form that the test suite runs")
    parser.add_argument("--seconds", type=float, help=f"of load (default: {FULL.seconds})")
    parser.add_argument("--streams", type=int, help=f"at once, per store (default: {FULL.streams})")
    parser.add_argument(
        "--fault-gap",
        type=float,
        nargs=2,
        metavar=("LEAST", "MOST"),
        help=f"seconds between two faults (default: {FULL.fault_gap})",
    )
    parser.add_argument("--seed", type=int, help=f"default: {FULL.seed}")
    options = vars(parser.parse_args())
    store, settings = options.pop("store"), SHORT if options.pop("short") else FULL
    settings = replace(settings, **{k: v for k, v in options.items() if v is not None})
    if settings.streams < 1:
        parser.error("--streams must be at least 1")

    stores = [store] if store else STORES
    print(f"Soaking {', '.join(stores)} for {settings.seconds:g} s or more", flush=True)
    # The clients warn of each cancellation that a fault kept from its server.
    quiet = {"initializer": logging.disable, "initargs": [logging.WARNING]}
    with ProcessPoolExecutor(len(stores), multiprocessing.get_context("spawn"), **quiet) as pool:
        runs = [pool.submit(soak, name, settings) for name in stores]
        passed = [_judge(outcome) for outcome in as_completed(runs)]
    return int(not all(passed))


def _judge(outcome):
    if (error := outcome.exception()) is not None:  # the other stores' runs still count
        traceback.print_exception(error)
        return False
    run = outcome.result()
    anomalies = check(run)
    print("\n" + report(run, anomalies), flush=True)
    if anomalies:
        with NamedTemporaryFile(
            prefix=f"soak-{run.store}-", suffix=".pickle", delete=False
        ) as file:
            pickle.dump(run, file)
        print(f"The run's records and the servers' logs are in {file.name}", flush=True)
    return not anomalies


if __name__ == "__main__":
    sys.exit(main())
