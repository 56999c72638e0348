"""The Redis store on a real cluster."""

import asyncio
import secrets
import time

import pytest

from midstream import StoreUnavailable, StreamFailed, UnknownStream
from midstream.hub import Hub
from tests.stores import test_contract
from tests.stores.connections import Connections
from tests.stores.redis_streams import (
    PATIENT,
    Reading,
    complete,
    count_to,
    count_until,
    go_on,
    is_intact_for,
)
from tests.support.redis import RedisCluster
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def url(cluster):
    return f"{cluster.url}?prefix={secrets.token_hex(4)}"


@pytest.fixture
def store_url(url):
    return url


shared_store_url = store_url

# The contract's cases and their fixtures, which get this module's URLs.
globals().update(
    (name, value)
    for name, value in vars(test_contract).items()
    if name.lower().startswith("test") or name in ("connect", "connections", "store")
)


def slot_of(cluster, stream_id):
    return cluster.nodes[0].command("CLUSTER", "KEYSLOT", stream_id)


def owner_of(cluster, stream_id):
    slot = slot_of(cluster, stream_id)
    for first, last, (_, port, *_), *_ in cluster.nodes[0].command("CLUSTER", "SLOTS"):
        if first <= slot <= last:
            return next(node for node in cluster.nodes if node.port == port)
    raise AssertionError(f"nobody owns slot {slot}")


async def live_streams(hub, other, done):
    ids = [await hub.start(count_until(done), stream_id=f"s{number}") for number in range(12)]
    readings = [Reading(other, stream_id) for stream_id in ids]
    await go_on(readings)
    return readings


@pytest.mark.parametrize("scheme", ["redis+cluster", "redis"])
async def test_streams_spread_over_the_nodes(cluster, scheme):
    url = f"{scheme}://127.0.0.1:{cluster.nodes[1].port}?prefix={{{scheme[-1]}}}{{}}"
    done = asyncio.Event()
    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other:
        cancelled, deleted, *readings = await live_streams(hub, other, done)
        odd = ["{}", "}", "}{", "{a}{b}", "%", "all", "ü ✓"]
        for stream_id in odd:
            readings.append(Reading(other, await hub.start(count_to(3), stream_id=stream_id)))
        await other.cancel(cancelled.stream_id)
        await hub.delete(deleted.stream_id)
        assert isinstance(await cancelled.error(), StreamFailed)
        assert isinstance(await deleted.error(), UnknownStream)
        done.set()
        await complete(hub, readings)
        assert [status.stream_id for status in await other.streams(len(odd))] == odd[::-1]
        for node in cluster.nodes[:3]:
            assert node.command("KEYS", f"%7B{scheme[-1]}*:log")
            assert len(node.command("CLIENT", "LIST", "TYPE", "normal").splitlines()) <= 2 * 2 + 1


async def test_a_cluster_that_keeps_its_slots_to_itself_is_learnt_from_its_errors(cluster):
    for node in cluster.nodes:
        node.command("ACL", "SETUSER", "blind", "on", ">secret", "~*", "&*", "+@all", "-cluster")
    url = f"redis://blind:secret@127.0.0.1:{cluster.nodes[0].port}?prefix=blind"
    done = asyncio.Event()
    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other:
        readings = await live_streams(hub, other, done)
        done.set()
        await complete(hub, readings)
    async with Connections(url) as connections:
        assert await (await connections.open()).intact_for() == 0


async def test_a_loss_on_any_node_ends_the_time_that_is_vouched_for(cluster, store):
    for node in cluster.nodes[:3]:
        await eventually(lambda: is_intact_for(store, 0.05))
        before = time.monotonic()
        node.command("FLUSHALL")
        assert await store.intact_for() <= time.monotonic() - before


async def test_a_stream_follows_its_slot_to_another_node(cluster, url):
    done = asyncio.Event()
    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other:
        readings = await live_streams(hub, other, done)
        slot, source = slot_of(cluster, "s0"), owner_of(cluster, "s0")
        target = next(node for node in cluster.nodes if node is not source)
        source_id, target_id = (node.command("CLUSTER", "MYID") for node in (source, target))
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        for key in source.command("CLUSTER", "GETKEYSINSLOT", slot, 100):
            source.command("MIGRATE", "127.0.0.1", target.port, key, 0, 10_000)
            await go_on(readings[1:])  # also while the stream's keys are on two nodes
        await go_on(readings)
        for node in target, *cluster.nodes[:3]:
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        await go_on(readings)
        done.set()
        await complete(hub, [*readings, Reading(other, "s0")])


async def test_a_paused_node_stops_only_its_own_streams(cluster, url):
    done = asyncio.Event()
    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other:
        readings = await live_streams(hub, other, done)
        paused = cluster.nodes[1]
        held = [each for each in readings if owner_of(cluster, each.stream_id) is paused]
        with paused.paused():
            with pytest.raises(StoreUnavailable):
                await other.status(held[0].stream_id)
            for _ in range(10):
                await go_on([each for each in readings if each not in held])
        await go_on(readings)
        done.set()
        await complete(hub, readings)


async def test_streams_survive_a_failover_or_say_what_they_lost(cluster, url):
    primary, replica = cluster.nodes[2], cluster.add_node()
    cluster.meet()
    replica.command("CLUSTER", "REPLICATE", primary.command("CLUSTER", "MYID"))
    await eventually(lambda: b"master_link_status:up" in replica.command("INFO", "replication"))
    done = asyncio.Event()
    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other:
        readings = await live_streams(hub, other, done)
        moved = [each for each in readings if owner_of(cluster, each.stream_id) is primary]
        rest = [each for each in readings if each not in moved]
        await eventually(lambda: replica.command("DBSIZE") == primary.command("DBSIZE"))
        primary.kill()
        await go_on(rest)
        replica.command("CLUSTER", "FAILOVER", "TAKEOVER")
        done.set()
        await complete(hub, rest)
        errors = [await each.error() for each in moved]
        assert moved
        assert all(error is None or "lost" in str(error) for error in errors), errors
        await hub.delete(moved[0].stream_id)
        fresh = await hub.start(count_to(3), stream_id=moved[0].stream_id)
        await complete(hub, [Reading(other, fresh)])
