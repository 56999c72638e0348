"""A SQLite store that release 0.1 wrote, or is still writing."""

import asyncio
import shutil
import sqlite3
import subprocess
from contextlib import AsyncExitStack, closing

import pytest

from midstream.errors import StoreUnavailable, StreamFailed
from midstream.hub import Hub
from midstream.sse import Decoder
from midstream.stores.contract import Binding, State
from midstream.stores.sqlite import _clock
from tests.stores.connections import (
    Connections,
    appending,
    fill,
    ids_of,
    page_of,
    record_of,
    segment,
    segments_of,
)
from tests.stores.hub_process import hub_process
from tests.stores.readers import begin, stored
from tests.stores.released import sqlite_format_1 as released
from tests.support.waiting import eventually

# Oldest first, with the seqs that are kept.
STREAMS = {
    "running": (State.RUNNING, range(6)),
    "completed": (State.COMPLETED, range(5)),
    "failed": (State.FAILED, range(2)),
    "trimmed": (State.COMPLETED, range(20, 30)),
    "cancelled": (State.CANCELLED, range(4)),
    "lapsed": (State.RUNNING, range(1)),
}


@pytest.fixture
def old_store(path):
    shutil.copy(released.FILE, path)


def query(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


async def assert_whole(store):
    assert await ids_of(store) == list(reversed(STREAMS))
    for stream_id, (state, seqs) in STREAMS.items():
        page = await page_of(store, stream_id)
        assert (page.record.state, range(page.record.first, page.record.next)) == (state, seqs)
        assert stream_id in await ids_of(store, state=state, topic="")
        events = Decoder().push(b"".join(kept.data for kept in page.segments))
        assert [(event.id, event.data) for event in events] == [
            (f"{stream_id}:{seq}", released.text(stream_id, seq)) for seq in seqs
        ]
    failed = (await record_of(store, "failed")).ending
    assert failed.type == "stream_failed"
    assert failed.message == "The stream's source failed before it finished."
    [tallies] = await store.tallies(["completed"])
    assert ["after" in tally.text for tally in tallies].count(True) == 1  # the release's resume


@pytest.mark.usefixtures("old_store")
async def test_it_opens_whole_and_is_then_a_store_like_any_other(url, path):
    for table in ("journal", "packs", "garbage"):
        assert query(path, f"SELECT 1 FROM {table}")
    for _ in range(2):  # as it was found, and after a sweep
        async with Connections(url) as connections:
            await assert_whole(store := await connections.open())
            await store.sweep()
    async with Connections(url) as connections:
        store = await connections.open()
        assert await store.intact_for() < 600
        running = await record_of(store, "running")
        assert await store.write([appending("running", segment(6), token=running.token)]) == {}
        await fill(store, "new", [segment(0)], topic="t")
        assert await ids_of(store, topic="t") == ["new"]
        assert await segments_of(store, "new") == [segment(0)]
        assert await store.bind([Binding("name", None, "new", 60)]) == ["new"]
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.usefixtures("old_store")
async def test_an_upgrade_that_fails_at_its_end_changes_nothing(url, path, monkeypatch):
    def fail(db):
        raise sqlite3.DatabaseError("no luck")

    before = path.read_bytes()
    async with Connections(url) as connections:
        with monkeypatch.context() as patch:
            patch.setattr(_clock, "start", fail)
            with pytest.raises(StoreUnavailable, match="no luck"):
                await connections.open()
        assert path.read_bytes() == before
        await assert_whole(await connections.open())


@pytest.mark.usefixtures("old_store")
async def test_processes_that_open_it_together_upgrade_it_once(url, path):
    async with AsyncExitStack() as stack:
        starting = [stack.enter_async_context(hub_process(url)) for _ in range(4)]
        readers = await asyncio.gather(*starting)
        for reader in readers:
            reader.tell("read", "completed")
        for reader in readers:
            await reader.says("completed")
            assert len(reader.said("event")) == 5
    assert query(path, "SELECT count(*) FROM clock") == [(1,)]
    async with Connections(url) as connections:
        await assert_whole(await connections.open())


async def test_a_process_of_the_release_goes_on_working(url, path, tmp_path, monkeypatch):
    try:
        environment = released.released_environment(tmp_path / "released")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("the project's git history is absent")
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])

    async def has_reader(hub):
        return (await hub.status("new")).readers == 1

    async with hub_process(url) as old:
        old.tell("write", "before", 0.002)
        await old.says("started", "before")
        assert query(path, "PRAGMA user_version") == [(1,)]
        async with Hub(url) as hub:
            after = await begin(hub, old, "after")
            cancelled = await begin(hub, old, "cancelled")
            await hub.cancel("cancelled")
            await old.says("closed", "cancelled")
            assert isinstance(await cancelled, StreamFailed)

            async with hub.writer("new") as writer:
                await writer.send("text")
                old.tell("read", "new")
                await eventually(lambda: has_reader(hub))
            await old.says("completed", "new")
            assert old.said("event", "new") == [("new:0", "text")]

            old.tell("finish")
            assert await after is None
            for stream_id in ("before", "after"):
                assert (await stored(hub, stream_id))[1] is None
        await old.stop()
    async with Connections(url) as connections:
        completed = await ids_of(await connections.open(), state=State.COMPLETED)
        assert completed == ["new", "after", "before"]
    assert query(path, "PRAGMA integrity_check") == [("ok",)]
