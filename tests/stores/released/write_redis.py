"""Writes redis.json anew: what commit 53b5031 stores in Redis, and what it says of each stream.

Run `python -m tests.stores.released.write_redis` in a clone of the repository.
"""

import asyncio
import base64
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.redis import RedisServer

RELEASE = "53b5031"
DUMP = Path(__file__).with_name("redis.json")
STATUS = ("stream_id", "state", "error", "first", "events", "created_at", "ended_at")


async def write(server):
    from midstream import StreamEnded
    from midstream.hub import Hub
    from midstream.sse import Event

    async def send(writer, count):
        for number in range(count):
            await writer.send(Event(f"{number} é海\nsecond line", "token" if number % 2 else None))
            if number % 3 == 2 or number == count - 1:
                await writer.flush()

    async with Hub(server.url, max_stream_bytes=500) as hub:
        for stream_id, count in ("completed", 5), ("empty", 0), ("trimmed", 30), ("{odd} %é", 1):
            async with hub.writer(stream_id) as writer:
                await send(writer, count)
        with suppress(RuntimeError):
            async with hub.writer("failed") as writer:
                await send(writer, 4)
                raise RuntimeError("It broke.")
        with suppress(StreamEnded):
            async with hub.writer("cancelled") as writer:
                await send(writer, 2)
                await hub.cancel("cancelled")
        async with hub.writer("running") as writer:
            await send(writer, 4)
            streams = [await describe(hub, status) for status in await hub.streams()]
            keys = {
                key.decode(): base64.b64encode(server.command("DUMP", key)).decode()
                for key in sorted(server.command("KEYS", "*"))
            }
    DUMP.write_text(json.dumps({"streams": streams, "keys": keys}, indent=1) + "\n")


async def describe(hub, status):
    """A stream's status and its kept events, as JSON."""
    events = hub.events(status.stream_id, status.first - 1 if status.first else None)
    kept = [await anext(events) for _ in range(status.first, status.events)]
    await events.aclose()
    return {name: getattr(status, name) for name in STATUS} | {
        "kept": [f"{event.id} {event.event} {event.data}" for event in kept]
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sys.path.insert(0, f"{folder}/src")
        with RedisServer(folder) as running:
            asyncio.run(write(running))
        assert sys.modules["midstream"].__file__.startswith(folder)
