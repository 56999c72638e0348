"""A SQLite store that has run out of room gets going again, once its streams have expired."""

import asyncio
import resource
import shlex
import subprocess
import sys

import pytest

from midstream.errors import StoreUnavailable
from midstream.stores.limits import KIB, MIB
from midstream.stores.sqlite import _clock
from tests.stores.connections import COMPLETED, Connections, fill, ids_of, segment, segments_of
from tests.support.environment import ROOT

SIZES = [20 * KIB, 300 * KIB]


async def fill_up(store, prefix, size):
    """Returns how many bytes it took."""
    segments = [segment(seq, size=size) for seq in range(3)]
    number = 0
    while True:
        try:
            await fill(store, f"{prefix}{number}", segments, COMPLETED)
        except StoreUnavailable:
            assert await segments_of(store, f"{prefix}0") == segments
            return number * 3 * size
        number += 1


def wait_an_hour():
    for name in ("_wall", "_uptime"):
        clock = getattr(_clock, name)
        setattr(_clock, name, lambda clock=clock: clock() + 3600 * _clock.SECOND)


async def fill_and_recover(url, capacity, size):
    """Runs in a process of its own, on a store with little room."""
    async with Connections(url) as connections:
        store = await connections.open()
        assert capacity / 2 < await fill_up(store, "first", size) < capacity
        wait_an_hour()
        await store.sweep()
        assert await ids_of(store) == []
        assert await fill_up(store, "swept", size) > capacity / 2
    wait_an_hour()
    async with Connections(url) as connections:
        assert await fill_up(await connections.open(), "restarted", size) > capacity / 2


def command(*arguments):
    return [sys.executable, "-m", "tests.stores.test_sqlite_full", *map(str, arguments)]


@pytest.mark.parametrize("size", SIZES)
def test_on_a_full_disk(url, tmp_path, size):
    private = "unshare", "--map-root-user", "--mount", "sh", "-c"
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", str(tmp_path)])
    try:
        subprocess.run([*private, mount], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a process cannot mount a small disk of its own here")
    script = f"{mount} && {shlex.join(command(url, 16 * MIB, size))}"
    subprocess.run([*private, script], cwd=ROOT, check=True)


@pytest.mark.parametrize("size", SIZES)
def test_at_a_limit_on_the_size_of_files(url, size):
    subprocess.run(command(url, 4 * MIB, size, "limited"), cwd=ROOT, check=True)


if __name__ == "__main__":
    url, capacity, size, *limited = sys.argv[1:]
    if limited:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(capacity), int(capacity)))
    asyncio.run(fill_and_recover(url, int(capacity), int(size)))
