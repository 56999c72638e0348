"""The Redis store's catalog: it heals, costs no round trip, and gives its memory back."""

import asyncio

import pytest

from midstream.stores.contract import Binding, Creation, Search, State
from tests.stores.connections import (
    COMPLETED,
    FAILED,
    TOKEN,
    Connections,
    appending,
    fill,
    forcing,
    ids_of,
    record_of,
    reserve,
    segment,
)
from tests.support.waiting import eventually

CATALOG = "midstream:{all}:catalog"


@pytest.fixture
async def connections(server):
    async with Connections(server.url) as connections:
        yield connections


def counter(server, name):
    with server.client() as client:
        return client.info("stats")[name]


def listed(server, kind):
    return server.command("ZRANGE", CATALOG, b"[" + kind, b"(" + kind + b"\xff", "BYLEX")


async def test_the_changes_of_a_process_that_never_files_them_are_found(
    server, connections, monkeypatch
):
    dying, other = await connections.open(), await connections.open()
    await reserve(dying, "taken")
    await fill(dying, "ended", topic="t")
    assert await ids_of(dying) == ["ended", "taken"]
    await fill(dying, "taken")
    await fill(dying, "new", topic="t")
    await dying.write([forcing("ended", FAILED)])

    assert await ids_of(other, state=State.RUNNING) == ["new", "taken"]
    assert await ids_of(other, state=State.FAILED, topic="t") == ["ended"]
    assert len(listed(server, b"m")) == 3
    monkeypatch.setattr("midstream.stores.redis._catalog._MARK_LIFETIME", 0)
    await other.sweep()
    assert listed(server, b"m") == []


async def test_a_change_whose_mark_was_lost_is_found_within_the_lease(server):
    async with Connections(server.url, lease=1) as connections:
        dying, other = await connections.open(), await connections.open()
        await fill(dying, "s")
        await dying.sweep()
        await dying.write([forcing("s", COMPLETED)])
        assert server.command("ZREM", CATALOG, *listed(server, b"m")) == 1
        await eventually(lambda: ids_of(other, state=State.COMPLETED))


async def test_running_streams_return_to_a_catalog_that_was_evicted(server, connections):
    store, other = await connections.open(), await connections.open()
    await fill(store, "s")
    await store.sweep()
    assert server.command("DEL", CATALOG) == 1
    await store.write([appending("s", segment(0))])
    await store.sweep()
    assert await ids_of(other, state=State.RUNNING) == ["s"]


async def test_a_stream_is_created_in_one_round_trip(server, connections):
    store = await connections.open()
    await fill(store, "loads the scripts")
    with server.client(single_connection_client=True) as client:
        before = client.info("stats")["total_reads_processed"]
        await store.create(Creation("s", TOKEN, topic="t"))
        assert client.info("stats")["total_reads_processed"] - before == 1 + 1


async def test_searches_reach_every_stream_and_ask_little_of_redis(server, connections):
    store = await connections.open()
    await fill(store, "job-running", topic="old")
    await fill(store, "job-failed", ending=FAILED)
    ids = [f"{kind}-{number}" for kind in ("job", "new") for number in range(2100)]
    await asyncio.gather(*(store.create(Creation(each, TOKEN, topic="many")) for each in ids))
    await store.write([forcing(each, COMPLETED) for each in ids])

    found, before = [], None
    while page := await store.find(Search(1000, before, topic="many", id_prefix="job-")):
        found, before = found + page, page[-1]
    assert found == sorted(found, reverse=True)
    assert sorted(stream_id for _, stream_id in found) == sorted(ids[:2100])
    assert await ids_of(store, 1, id_prefix="job-", topic="") == ["job-failed"]

    before = counter(server, "total_commands_processed")
    assert await ids_of(store, state=State.RUNNING) == ["job-running"]
    assert await ids_of(store, topic="old", state=State.RUNNING) == ["job-running"]
    assert await ids_of(store, id_prefix="job-f") == ["job-failed"]
    assert counter(server, "total_commands_processed") - before < 100


async def test_expired_streams_and_keys_leave_the_catalog_while_others_stay(server, connections):
    lasting = await connections.open()
    await fill(lasting, "lasting")
    await lasting.sweep()
    await lasting.intact_for()  # which adds a member of its own
    before = len(listed(server, b"")), listed(server, b"b")
    async with Connections(server.url, lease=0.5, retention=0.2) as brief:
        store = await brief.open()
        await fill(store, "ended", [segment(0)], COMPLETED, topic="t")
        await fill(store, "lapsed")
        await reserve(store, "never taken", wait=0.1)
        await store.bind([Binding("name", None, "ended", 0.2)])
    assert len(listed(server, b"")) > before[0]

    async def is_as_before():
        await lasting.sweep()
        return (len(listed(server, b"")), listed(server, b"b")) == before

    await eventually(is_as_before)


async def test_processes_that_never_sweep_keep_to_the_size(server):
    for number in range(30):
        async with Connections(server.url, max_store_bytes=500_000) as connections:
            store = await connections.open()
            await fill(store, f"s{number}", [segment(0, size=50_000)], COMPLETED)
    assert 5 <= len(server.command("KEYS", "*:log")) <= 11


async def test_a_running_stream_loses_nothing_while_an_ended_one_could_go(server):
    async with Connections(server.url, max_store_bytes=200_000) as connections:
        store, other = await connections.open(), await connections.open()
        await fill(store, "running")
        for seq in range(40):
            await fill(other, f"s{seq}", [segment(0, size=50_000)], COMPLETED)
            await fill(store, f"t{seq}", ending=COMPLETED)
            assert await store.write([appending("running", segment(seq))]) == {}
        await store.sweep()
        assert await record_of(store, "s0") is None
        assert (await record_of(store, "running")).first == 0
