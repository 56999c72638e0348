"""Run the suites: the modules of this package that define `run(options)`, which yields rows."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import BUILD, FAILURES, Options, Row, Spoiled

HERE = Path(__file__).parent


def suite_names() -> list[str]:
    # Read, not imported, so that one suite's missing peer does not stop another suite.
    return sorted(
        path.stem
        for path in HERE.glob("*.py")
        if re.search(r"^def run\(options\b", path.read_text(encoding="utf-8"), re.MULTILINE)
    )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe(row: Row | Spoiled) -> str:
    if isinstance(row, Spoiled):
        return f"{row.work:<22} {row.case:<44} SPOILED: {row.reason}"
    line = f"{row.work:<22} {row.case:<44} {figure(row.ours):>11} {row.unit}"
    if row.ratio is not None:
        line += f"  {row.ratio:5.2f}x {row.peer} ({figure(row.theirs)})"
    if row.goal is not None:
        line += f"  goal {row.goal:g}{' MISSED' if row.missed else ''}"
    return line


def environment() -> dict[str, object]:
    packages = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "build": BUILD,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "packages": dict(sorted(packages.items())),
    }


def measure(suite: str, options: Options) -> dict:
    """Run a suite, printing each row as it comes. If it breaks off, the rows so far are kept."""
    print(f"# {suite}", flush=True)
    started, rows, spoiled = time.monotonic(), [], []
    try:
        for row in importlib.import_module(f"benchmarks.{suite}").run(options):
            print(describe(row), flush=True)
            (spoiled if isinstance(row, Spoiled) else rows).append(row)
    except FAILURES as error:
        traceback.print_exc()
        spoiled.append(Spoiled(suite, "its remaining rows", f"{type(error).__name__}: {error}"))
    seconds = round(time.monotonic() - started)
    print(f"# {suite} took {seconds} s", flush=True)
    return {
        **dataclasses.asdict(options),
        **environment(),
        "seconds": seconds,
        "rows": [
            {**dataclasses.asdict(row), "ratio": row.ratio, "missed": row.missed} for row in rows
        ],
        "spoiled": [dataclasses.asdict(row) for row in spoiled],
    }


def save(path: Path, suite: str, result: dict) -> None:
    """Replace one suite's result in the file, and keep the others."""
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(results | {suite: result}, indent=1) + "\n", encoding="utf-8")


def main() -> None:
    suites = suite_names()
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time midstream.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(suites)}")
    parser.add_argument("--scale", type=float, default=1, metavar="N", help="multiply input sizes")
    parser.add_argument("--quick", action="store_true", help="smaller inputs, fewer rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the results into FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(suites):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")

    options = Options(arguments.scale, arguments.quick)
    spoiled = []
    for name in arguments.names or suites:
        # In one process, every full collection would walk the SDKs that earlier suites imported.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            result = process.submit(measure, name, options).result()
        if arguments.json and result["rows"]:
            save(arguments.json, name, result)
        if result["spoiled"]:
            spoiled.append(name)
    if spoiled:
        sys.exit(f"These suites have spoiled rows: {' '.join(spoiled)}")


if __name__ == "__main__":
    main()
