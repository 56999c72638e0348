"""Real processes on one SQLite file: starting together, forking, locked out, and out of disk."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing

import pytest

from midstream.errors import StoreUnavailable, StreamFailed
from midstream.hub import Hub
from midstream.stores.limits import KIB, MIB
from tests.stores.connections import blocks_writes, locked
from tests.stores.hub_process import hub_process, payload
from tests.stores.readers import begin, stored


@pytest.fixture(params=["locked", "full"])
def outage(request, path):
    """Keeps a process from writing, for the length of an `async with` block."""

    @asynccontextmanager
    async def lock(writer):
        with locked(path):
            yield

    @asynccontextmanager
    async def fill_disk(writer):
        await writer.ask("limit_files", 5000)  # every commit is cut off part way
        yield
        await writer.ask("limit_files", None)

    return lock if request.param == "locked" else fill_disk


def run_script(script, url):
    subprocess.run([sys.executable, "-W", "ignore", "-c", script, url], check=True, timeout=60)


async def test_processes_that_start_together_share_a_new_file(url, path):
    async with AsyncExitStack() as stack:
        starting = [stack.enter_async_context(hub_process(url)) for _ in range(6)]
        writers = dict(zip("abcdef", await asyncio.gather(*starting), strict=True))
        for stream_id, writer in writers.items():
            writer.tell("write", stream_id, 0, 3000)
        for stream_id, writer in writers.items():
            await writer.says("closed", stream_id)
        await asyncio.gather(*(writer.stop() for writer in writers.values()))
    async with Hub(url) as hub:
        for stream_id in writers:
            events, error = await stored(hub, stream_id)
            assert (len(events), error) == (3000, None)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_stream_outlasts_an_outage_shorter_than_its_lease(url, outage):
    async with Hub(url, lease=60) as hub, hub_process(url, lease=60) as writer:
        reading = await begin(hub, writer, "s", pause=0)
        async with outage(writer):
            produced, memory = await writer.ask("usage")
            writer.tell("write", "refused", 0)
            kind, _ = await writer.says("error", "refused")
            assert kind == "StoreUnavailable"
            await asyncio.sleep(0.3)
            produced_later, memory_later = await writer.ask("usage")
            assert (produced_later - produced) * len(payload(0)) < 256 * KIB
            assert memory_later - memory < 10 * MIB
        await reading.gets(3000)
        writer.tell("finish")
        assert await reading is None
        assert await stored(hub, "s") == (reading.events, None)
        assert len(reading.events) == (await writer.ask("usage"))[0]


async def test_a_longer_outage_fails_the_stream_and_then_service_returns(url, outage):
    async with Hub(url, lease=1.5) as hub, hub_process(url, lease=1.5) as writer:
        elsewhere = await begin(hub, writer, "s")
        writer.tell("read", "s")
        await writer.says("event", "s", "s:30")
        async with outage(writer):
            await writer.says("closed", "s")
            kind, _ = await writer.says("error", "s")
            assert kind == "StreamFailed"
            assert isinstance(await elsewhere, StreamFailed | StoreUnavailable)
        events, error = await stored(hub, "s")
        assert isinstance(error, StreamFailed)
        assert events == elsewhere.events == writer.said("event", "s")

        reading = await begin(hub, writer, "next")
        writer.tell("finish")
        assert await reading is None


async def test_a_writer_paused_with_the_lock_hangs_no_reader(url):
    async with Hub(url, lease=1.5) as hub, hub_process(url, lease=1.5) as writer:
        reading = await begin(hub, writer, "s", pause=0.0002)
        writer.pause()
        while not blocks_writes(url):
            writer.resume()
            await asyncio.sleep(0.002)
            writer.pause()
        assert isinstance(await reading, StoreUnavailable)
        writer.resume()
        await writer.says("closed", "s")
        events, error = await stored(hub, "s")
        assert isinstance(error, StreamFailed)
        assert reading.events == events[: len(reading.events)]


def test_a_store_left_open_does_not_keep_the_interpreter_alive(url, path):
    script = """
import asyncio, sys
from midstream.hub import Hub
asyncio.new_event_loop().run_until_complete(Hub(sys.argv[1]).streams())
"""
    run_script(script, url)
    assert path.exists()


async def test_a_forked_childs_commits_survive_its_parents_close(url):
    script = """
import asyncio, multiprocessing, os, sys
from midstream.hub import Hub
fork = multiprocessing.get_context("fork")
opened, parent_closed = fork.Event(), fork.Event()

async def child():
    async with Hub(sys.argv[1]).writer("child") as writer:
        opened.set()
        await asyncio.to_thread(parent_closed.wait)
        await writer.send("late")
    os._exit(0)  # without closing, so only what was really committed remains

async def parent():
    async with Hub(sys.argv[1]) as hub, hub.writer("parent") as writer:
        process = fork.Process(target=lambda: asyncio.run(child()))
        process.start()
        await asyncio.to_thread(opened.wait)
        await writer.send("after the fork")
    parent_closed.set()
    process.join()

asyncio.run(parent())
"""
    run_script(script, url)
    async with Hub(url) as hub:
        assert [event.data async for event in hub.events("parent")] == ["after the fork"]
        assert [event.data async for event in hub.events("child")] == ["late"]
