"""The command: how long `--help` takes, and how much memory `read` needs for a large file."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Options, Row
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


def help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def write_stream(path: Path, size: int, words: list[str]) -> None:
    first, *middle, finish, usage, done = chat_frames(words)
    block = b"".join(middle)
    with path.open("wb") as file:
        file.write(first)
        file.writelines(block for _ in range(size // len(block) + 1))
        file.write(finish + usage + done)


def run(options: Options) -> Iterator[Row]:
    milliseconds = 1000 * min(help_seconds() for _ in range(options.rounds))
    yield Row("command", "--help", milliseconds, "ms", goal=200, lower_is_better=True)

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
                base, _ = measure("read", str(small), *mode)
                peak, seconds = measure("read", str(large), *mode)
                growth, unit = max(0, peak - base) / MB, "MB more than a small file"
                yield Row("command", case, growth, unit, goal=goal, lower_is_better=True)
                if any(words):
                    yield Row("command", case, size / seconds, "MB/s")
