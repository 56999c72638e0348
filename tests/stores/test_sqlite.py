"""How the SQLite store commits, waits, and gives space back."""

import asyncio
import shutil
import threading
import time

import pytest
import uvloop

from midstream.errors import StoreFull, StoreUnavailable
from midstream.hub import Hub
from midstream.stores import sqlite
from midstream.stores.contract import Binding, Creation, State, Write
from midstream.stores.limits import KIB, MIB
from midstream.stores.sqlite import _space, _worker
from midstream.stores.sqlite._file import scalar
from midstream.stores.sqlite._transaction import Transaction
from tests.hub.support import LEASE
from tests.stores.connections import (
    COMPLETED,
    FAILED,
    TOKEN,
    Connections,
    appending,
    blocks_writes,
    fill,
    forcing,
    ids_of,
    locked,
    record_of,
    segment,
    segments_of,
)
from tests.support.waiting import eventually


@pytest.fixture
async def store(url):
    async with Connections(url) as connections:
        yield await connections.open()


def disk_use(path):
    return sum(file.stat().st_size for file in path.parent.iterdir())


async def statements_of(worker):
    """A list that receives each statement that the worker's connection runs from now on."""
    statements = []
    await worker.run(lambda db: db.set_trace_callback(statements.append))
    return statements


async def test_calls_that_wait_together_share_a_commit(store, path):
    await fill(store, "s")
    statements = await statements_of(store._writing)
    with locked(path):
        calls = [store.create(Creation(f"new{number}", TOKEN)) for number in range(50)]
        calls += [store.bind([Binding(f"key{number}", None, "s", 60)]) for number in range(50)]
        calls += [store.put_tallies("me", {"s": "text"}), store.write([appending("s", segment(0))])]
        done = asyncio.gather(*calls)
        await asyncio.sleep(0)
    await done
    assert statements.count("COMMIT") <= 2
    assert sum("INTO streams" in sql or "INTO keys" in sql for sql in statements) <= 4
    assert len(await ids_of(store)) == 51


async def test_events_are_gathered_for_longer_only_while_many_streams_share_a_commit(store):
    ids = [f"s{number}" for number in range(64)]
    await asyncio.gather(*(store.create(Creation(stream_id, TOKEN)) for stream_id in ids))

    await store.write([appending(stream_id, segment(0)) for stream_id in ids])
    assert store.batch_window == 0.015
    await store.write([appending(stream_id, segment(1)) for stream_id in ids[1:]])
    assert store.batch_window == 0.01


async def test_every_commit_is_synced_but_one_of_tallies_alone(store):
    for call, synchronous in [
        (store.create(Creation("s", TOKEN)), 2),
        (store.put_tallies("me", {"s": "text"}), 1),
        (store.write([appending("s", segment(0))]), 2),
        (store.put_tallies("me", {"s": "text"}), 1),
        (store.bind([Binding("name", None, "s", 60)]), 2),
    ]:
        await call
        assert await store._writing.run(lambda db: scalar(db, "PRAGMA synchronous")) == synchronous
    assert await store._writing.run(lambda db: scalar(db, "PRAGMA fullfsync")) == 1


@pytest.mark.parametrize("here", [True, False])
async def test_a_write_sees_what_happened_since_the_last(store, url, here):
    async with Connections(url) as connections:
        other = store if here else await connections.open()
        for stream_id in ("ended", "replaced"):
            await fill(store, stream_id, [segment(0)])
        await other.write([forcing("ended", FAILED)])
        await other.delete("replaced")
        await fill(other, "replaced")
        refused = await store.write([appending(id_, segment(1)) for id_ in ("ended", "replaced")])
        assert (refused["ended"].ending, refused["replaced"].next) == (FAILED, 0)


async def test_a_call_that_fails_spoils_no_other_in_its_commit(store, path):
    with locked(path):
        calls = [store.create(Creation(id_, TOKEN, meta)) for id_, meta in ["a.", "b\ud800", "c."]]
        done = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
    assert [isinstance(result, Exception) for result in await done] == [False, True, False]
    assert await ids_of(store) == ["c", "a"]


async def test_a_locked_store_is_read_but_not_written_until_it_is_free(store, path, url):
    await fill(store, "ms_" + "0" * 32, [segment(0)])
    write = appending("ms_" + "0" * 32, segment(1))
    with locked(path):
        writing = asyncio.create_task(store.write([write]))
        await asyncio.sleep(0)
        async with Connections(url) as connections:
            for reader in (store, await connections.open()):
                assert await segments_of(reader, write.stream_id) == [segment(0)]
        assert not writing.done()
        with pytest.raises(StoreUnavailable, match="locked") as caught:
            await asyncio.wait_for(writing, 10)
    assert write.stream_id not in str(caught.value)
    assert await store.write([write]) == {}


async def test_a_disk_that_stops_answering_does_not_hang_the_caller(store, monkeypatch):
    await fill(store, "s")
    answering = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(_worker, "_CALL_WAIT", 0.1)
        patch.setattr(Transaction, "put_tallies", lambda *_: [answering.wait(20)])
        for call in (store.put_tallies("me", {}), store.write([appending("s", segment(0))])):
            with pytest.raises(StoreUnavailable, match="did not answer"):
                await call
    answering.set()
    assert await store.write([appending("s", segment(0))]) == {}


async def test_time_spent_waiting_for_the_lock_counts_against_the_lease(url, path):
    async with Connections(url, lease=0.2) as connections:
        store = await connections.open()
        await fill(store, "s")
        with locked(path):
            writing = asyncio.create_task(store.write([appending("s", segment(0))]))
            await asyncio.sleep(0.25)
        assert (await writing)["s"].lapsed


async def test_a_pause_between_the_lease_check_and_the_commit_adds_nothing(url, monkeypatch):
    write = Transaction.write
    refusals = []

    def write_then_pause(transaction, writes):
        refusals.append(write(transaction, writes))
        time.sleep(0 if any(refusals[-1]) else LEASE)
        return refusals[-1]

    async with Connections(url, lease=LEASE) as connections:
        store = await connections.open()
        await fill(store, "s")
        monkeypatch.setattr(Transaction, "write", write_then_pause)
        assert (await store.write([appending("s", segment(0))]))["s"].lapsed
        assert refusals[0] == [None]
        assert await segments_of(store, "s") == []


async def test_no_room_in_the_database_is_a_full_store(store):
    await fill(store, "s")
    large = appending("s", segment(0, size=2 * MIB))
    await store._writing.run(lambda db: db.execute("PRAGMA max_page_count = 100").fetchall())
    with pytest.raises(StoreFull, match="is full"):
        await store.write([large])
    assert (await record_of(store, "s")).next == 0
    await store._writing.run(lambda db: db.execute("PRAGMA max_page_count = 9999").fetchall())
    assert await store.write([large]) == {}


async def test_a_store_that_fills_its_disk_can_still_empty_it(url, path, monkeypatch):
    total = 48 * MIB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, None, total - disk_use(path)))

    async def append_until_full(store):
        for seq in range(100):
            await store.write([appending("s", segment(seq, size=MIB))])

    async def has_room(store):
        await store.sweep()
        assert disk_use(path) < total
        return disk_use(path) < total / 2

    async with Connections(url, retention=0.1) as connections:
        store = await connections.open()
        await fill(store, "s")
        with pytest.raises(StoreFull):
            await append_until_full(store)
        assert total / 2 < disk_use(path) < total
        assert await store.write([forcing("s", FAILED)]) == {}
        await eventually(lambda: has_room(store))
        await fill(store, "next", [segment(0, size=MIB)])


@pytest.mark.parametrize("way", ["expiry", "lapse", "deletion"])
async def test_the_space_of_a_stream_that_is_gone_is_given_back(url, path, way):
    limits = {"expiry": {"retention": 0.2}, "lapse": {"lease": 1, "retention": 0.2}}.get(way, {})
    async with Hub(url, lease=0.4) as hub, Connections(url) as connections:
        await fill(store := await connections.open(), "s")
        await store.write([appending("s", segment(0, size=20 * MIB))])
        assert disk_use(path) > 20 * MIB
        # Only the last write brings the short limits, or the stream could be gone before it.
        async with Connections(url, **limits) as hasty:
            last = appending("s", segment(1, size=100), None if way == "lapse" else COMPLETED)
            assert await (await hasty.open()).write([last]) == {}
        if way == "deletion":
            await hub.delete("s")
        await eventually(lambda: disk_use(path) < 200 * KIB)
    assert b"1;...." not in path.read_bytes()


async def test_a_trimmed_stream_does_not_grow_the_file(url, path):
    async with Connections(url, max_stream_bytes=MIB) as connections:
        await fill(await connections.open(), "s", [segment(n, size=200 * KIB) for n in range(150)])
    assert disk_use(path) < 4 * MIB


async def test_a_large_stream_is_removed_in_steps_between_appends(store):
    await fill(store, "large", [segment(seq, size=MIB) for seq in range(24)])
    await fill(store, "live")
    await store.delete("large")

    def packs(db):
        return db.execute("SELECT count(*) FROM packs WHERE stream = 1").fetchall()[0][0]

    counts = [await store._reading.run(packs)]
    while counts[-1]:
        await store._change(Transaction.sweep, [None])
        assert await store.write([appending("live", segment(len(counts) - 1))]) == {}
        counts.append(await store._reading.run(packs))
    assert counts == list(range(24, -1, -1))
    assert len(await segments_of(store, "live")) == 24


async def test_the_log_stays_short_and_no_commit_can_overlap_a_checkpoint(store, url, path):
    lock_was_held = []

    def on_statement(statement):
        if "wal_checkpoint" in statement:
            lock_was_held.append(blocks_writes(url))

    await store._writing.run(lambda db: db.set_trace_callback(on_statement))
    assert await store._writing.run(lambda db: scalar(db, "PRAGMA wal_autocheckpoint")) == 0
    await fill(store, "s", [segment(seq, size=MIB) for seq in range(20)])
    assert path.with_name("streams.db-wal").stat().st_size < 6 * MIB
    assert set(lock_was_held) == {True}


async def test_an_idle_store_is_not_written_and_seldom_polled(store, monkeypatch):
    monkeypatch.setattr(_space, "_CHANGES_KEPT", 0)
    await fill(store, "s", [segment(0)])
    await store.sweep()
    writes, reads = await statements_of(store._writing), await statements_of(store._reading)
    started = time.monotonic()
    await asyncio.sleep(0.3)
    assert len(reads) <= 1 + (time.monotonic() - started) / sqlite._POLL_IDLE
    await store.sweep()
    assert not [statement for statement in writes if "BEGIN" in statement]


async def test_a_stores_own_commits_and_others_renewals_give_no_hints(url):
    async with Connections(url) as connections:
        store, other = await connections.open(), await connections.open()
        for stream_id in ("own", "renewed", "last"):
            await fill(store, stream_id)
            store.watch(stream_id)
        await store.write([appending("own", segment(0))])
        await other.write([Write("renewed", TOKEN, 0)])
        await other.write([appending("last", segment(0))])
        await eventually(lambda: len(connections.hints[store]) > 3)
        assert connections.hints[store] == ["own", "renewed", "last", "last"]


async def test_a_search_reads_little_of_a_large_store(store):
    await asyncio.gather(*(fill(store, f"ms_{n:04}", topic=f"t{n % 1000}") for n in range(3000)))
    await store.write([forcing("ms_0007", FAILED)])
    deep = (await record_of(store, "ms_0020")).created_at, "ms_0020"
    steps = []
    await store._reading.run(lambda db: db.set_progress_handler(lambda: steps.append(1), 100))
    for filters, newest in [
        ({}, "ms_2999"),
        ({"before": deep}, "ms_0019"),
        ({"state": State.FAILED}, "ms_0007"),
        ({"topic": "t5"}, "ms_2005"),
        ({"id_prefix": "ms_001"}, "ms_0019"),
    ]:
        steps.clear()
        assert (await ids_of(store, 5, **filters))[0] == newest
        assert len(steps) * 100 < 3000, filters  # fewer of SQLite's instructions than streams
    assert await ids_of(store, 2, id_prefix="ms_", before=deep) == ["ms_0019", "ms_0018"]


async def test_a_store_far_over_a_lowered_limit_shrinks_as_it_is_written(store, url):
    for number in range(40):
        await fill(store, f"old{number}", [segment(0, size=100 * KIB)], COMPLETED)
    async with Connections(url, max_store_bytes=MIB) as connections:
        limited = await connections.open()
        await limited.sweep()
        assert len(await ids_of(store)) == 40
        await fill(limited, "new", [segment(seq) for seq in range(40)])
        assert 3 < len(await ids_of(store)) <= 10
        assert len(await segments_of(store, "new")) == 40


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("closed", [True, False])
def test_threads_and_descriptors_end_with_the_store_or_with_its_loop(url, path, closed, new_loop):
    before = set(threading.enumerate())
    loop = new_loop()
    store = loop.run_until_complete(Connections(url).open())
    threads = set(threading.enumerate()) - before
    assert [thread.daemon for thread in threads] == [True, True]
    loop.run_until_complete(fill(store, "s"))
    if closed:
        loop.run_until_complete(store.close())
        assert not any(thread.is_alive() for thread in threads)
        with pytest.raises(StoreUnavailable, match="closed"):
            loop.run_until_complete(ids_of(store))
    loop.close()
    assert not any(thread.is_alive() for thread in threads)
    assert list(path.parent.iterdir()) == [path]  # the last connection to close removes the log
