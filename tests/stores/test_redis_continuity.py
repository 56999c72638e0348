"""The Redis store vouches for its keys only since the last time that it may have lost one."""

import time

import pytest

from midstream.stores.contract import Binding
from tests.stores.connections import Connections, fill
from tests.stores.redis_streams import is_intact_for
from tests.support.servers import free_port
from tests.support.waiting import eventually


def restart(server):
    server.kill()
    server.start()


def restart_from_a_snapshot(server):
    server.command("SAVE")
    restart(server)


def flush(server):
    server.command("FLUSHALL")


def flush_the_database(server):
    server.command("FLUSHDB")


def flush_and_reset_the_counters(server):
    server.command("FLUSHALL")
    server.command("CONFIG", "RESETSTAT")


def swap_databases(server):
    server.command("SWAPDB", 0, 1)


def evict(server):
    server.command("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", 1)
    server.command("CONFIG", "SET", "maxmemory", 0)


def take_over(server):
    server.command("REPLICAOF", "127.0.0.1", free_port())
    server.command("REPLICAOF", "NO", "ONE")


@pytest.fixture
async def connections(server):
    async with Connections(server.url) as connections:
        yield connections


async def test_each_kind_of_loss_is_noticed_by_old_and_new_connections(server, connections):
    store = await connections.open()
    losses = [flush, flush_the_database, swap_databases, evict, take_over]
    losses += [flush_and_reset_the_counters] * 2 + [restart_from_a_snapshot, restart]
    for lose in losses:
        await eventually(lambda: is_intact_for(store, 0.05))
        await fill(store, lose.__name__)
        await store.bind([Binding("name", None, "s", 60)])
        await store.sweep()
        await store.intact_for()
        before = time.monotonic()
        lose(server)
        for each in await connections.open(), store:
            assert await each.intact_for() <= time.monotonic() - before, lose.__name__


async def test_a_spotless_server_vouches_for_its_uptime_until_it_loses_keys(server, connections):
    await eventually(lambda: b"uptime_in_seconds:2" in server.command("INFO", "server"))
    assert await (await connections.open()).intact_for() >= 1
    before = time.monotonic()
    flush_and_reset_the_counters(server)
    assert await (await connections.open()).intact_for() <= time.monotonic() - before


async def test_a_new_connection_knows_what_the_others_have_seen(server, connections):
    flush(server)
    first = await connections.open()
    await fill(first, "s")
    await first.sweep()
    await eventually(lambda: is_intact_for(first, 0.3))
    async with Connections(server.url) as later:
        assert await (await later.open()).intact_for() >= 0.3


async def test_nothing_is_vouched_for_without_info_or_by_a_replica(server, connections):
    store = await connections.open()
    await eventually(lambda: is_intact_for(store, 0.01))
    server.command("ACL", "SETUSER", "default", "-info")
    assert await store.intact_for() == 0
    server.command("ACL", "SETUSER", "default", "+info")
    server.command("REPLICAOF", "127.0.0.1", free_port())
    assert [await store.intact_for(), await store.intact_for()] == [0, 0]
