"""Writes sqlite_format_1.db again, with the code of release 0.1: run it in a git checkout."""

import asyncio
import io
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

COMMIT = "53b5031"
FILE = Path(__file__).with_suffix(".db")
CENTURY = 100 * 365 * 24 * 3600


def released_environment(directory):
    """Unpacks the release there, and returns the environment of a process that imports it."""
    command = "git", "archive", COMMIT, "src"
    archive = subprocess.run(command, cwd=FILE.parents[3], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")
    return os.environ | {"PYTHONPATH": str(Path(directory, "src"))}


def text(stream_id, seq):
    return f"{stream_id} {seq} {'é海 ' * 10}"


async def write_store(path):
    from midstream.hub import Hub

    async def send(writer, seqs):
        for seq in seqs:
            await writer.send(text(writer.stream_id, seq))
            await writer.flush()

    async with AsyncExitStack() as stack:

        async def new_hub(**limits):
            hub = Hub(f"sqlite:///{path}", retention=CENTURY, **limits)
            return await stack.enter_async_context(hub)

        hub, hasty = await new_hub(lease=CENTURY), await new_hub()
        running = await stack.enter_async_context(hub.writer("running"))
        await send(running, range(3))
        for stream_id in ("completed", "deleted"):
            async with hub.writer(stream_id) as writer:
                await send(writer, range(5))
        with suppress(KeyError):
            async with hub.writer("failed") as writer:
                await send(writer, range(2))
                raise KeyError
        # Trimming moves all that was written so far from the journal into packs.
        async with (await new_hub(max_stream_bytes=1000)).writer("trimmed") as writer:
            await send(writer, range(30))
        await send(running, range(3, 6))
        await send(await stack.enter_async_context(hub.writer("cancelled")), range(4))
        await hub.cancel("cancelled")
        await send(await stack.enter_async_context(hasty.writer("lapsed")), range(1))
        await hub.delete("deleted")
        with closing(sqlite3.connect(path)) as db, closing(sqlite3.connect(FILE)) as copy:
            async for _ in hub.events("completed", after=1):
                pass
            while not db.execute("SELECT 1 FROM notes WHERE text LIKE '%after%'").fetchall():
                await asyncio.sleep(0.01)
            db.backup(copy)
        os._exit(0)  # as in a crash, since closing would end the running streams


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(write_store(sys.argv[1]))
    else:
        FILE.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as directory:
            command = sys.executable, __file__, f"{directory}/streams.db"
            subprocess.run(command, env=released_environment(directory), check=True)
