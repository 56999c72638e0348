"""The command: how long `--help` takes, and how much memory `read` needs for a large file."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Options, Row, Spoiled, attempt, cost, member, row, take_turns
from tests.support.models import WORDS, chat_frames

COMMAND = [sys.executable, "-m", "midstream"]
MB = 1_000_000

# A child starts with its parent's peak memory, so a small parent has to stand in between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime)
"""


def measure(*arguments: str) -> tuple[float, float]:
    """The command's peak memory in bytes, and its CPU seconds."""
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *COMMAND, *arguments])
    memory, seconds = map(float, output.split())
    return memory, seconds


class Reading(NamedTuple):
    growth: float  # MB more than for a small file
    rate: float  # MB/s


def read(small: Path, large: Path, mode: list[str]) -> Reading:
    base, _ = measure("read", str(small), *mode)
    peak, seconds = measure("read", str(large), *mode)
    return Reading(max(0, peak - base) / MB, large.stat().st_size / MB / seconds)


def help_milliseconds() -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - started) * 1000


def write_stream(path: Path, size: int, words: list[str]) -> None:
    first, *middle, finish, usage, done = chat_frames(words)
    block = b"".join(middle)
    with path.open("wb") as file:
        file.write(first)
        file.writelines(block for _ in range(size // len(block) + 1))
        file.write(finish + usage + done)


def run(options: Options) -> Iterator[Row | Spoiled]:
    (milliseconds,) = take_turns(options.rounds, {"midstream": help_milliseconds}).values()
    yield cost("command", "--help", milliseconds, "ms", goal=200)

    size = options.size(100)
    # Empty deltas make a large file with no answer in it, which must cost no memory.
    cases = [("all text", WORDS, None), ("no text", [""] * 30, 5)]
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.sse"), Path(folder, "large.sse")
        for name, words, goal in cases:
            write_stream(small, 1, words)
            write_stream(large, size * MB, words)
            for mode in [], ["--json"], ["--events"]:
                case = " ".join(["read", *mode]) + f", {size} MB, {name}"
                reading = attempt("midstream", partial(read, small, large, mode))
                unit = "MB more than a small file"
                yield cost("command", case, member(reading, "growth"), unit, goal=goal)
                if any(words):
                    yield row("command", case, member(reading, "rate"), "MB/s")
