"""The Redis store behind real sentinels."""

import asyncio
import time
from contextlib import ExitStack, suppress

import pytest
import redis

from midstream import InvalidStore, StoreUnavailable
from midstream.hub import Hub
from tests.stores.connections import Connections
from tests.stores.redis_streams import (
    PATIENT,
    Reading,
    complete,
    count_until,
    go_on,
    is_intact_for,
    round_trip,
)
from tests.support.redis import Certificate, RedisServer
from tests.support.servers import free_port
from tests.support.waiting import eventually, wait_until


def watching(port, *more):
    return [f"sentinel monitor chat 127.0.0.1 {port} 1", *more]


def url_of(*sentinels):
    return f"redis+sentinel://{','.join(f'127.0.0.1:{each.port}' for each in sentinels)}/chat"


@pytest.fixture
def group(tmp_path):
    """A primary, its replica, and a sentinel that is ready to swap them."""
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer(tmp_path / "a", "--repl-diskless-sync-delay", 0))
        following = ["--replicaof", "127.0.0.1", primary.port]
        replica = stack.enter_context(RedisServer(tmp_path / "b", *following))
        wait_until(lambda: b"link_status:up" in replica.command("INFO", "replication"))
        lines = watching(primary.port, "sentinel down-after-milliseconds chat 1000")
        sentinel = stack.enter_context(RedisServer(tmp_path / "s", sentinel=lines))
        wait_until(lambda: "b'ok'" in str(sentinel.command("SENTINEL", "REPLICAS", "chat")))
        yield primary, replica, sentinel


@pytest.mark.parametrize("cause", ["death", "order"])
async def test_streams_follow_a_failover_or_say_what_they_lost(group, cause):
    primary, replica, sentinel = group
    url, done = url_of(sentinel), asyncio.Event()

    # The sentinel kills the replica's connections as it promotes it, this test's own included.
    def is_watched():
        with suppress(redis.ConnectionError):
            return len(replica.command("PUBSUB", "CHANNELS", "mid*")) > 1

    async def writes_to_the_replica():
        with suppress(StoreUnavailable, redis.ConnectionError):
            return replica.command("EXISTS", f"midstream:{{{await hub.reserve()}}}:state")

    async with Hub(url, **PATIENT) as hub, Hub(url, **PATIENT) as other, Connections(url) as more:
        store = await more.open()
        busy = [Reading(other, await hub.start(count_until(done))) for _ in range(3)]
        async with hub.writer("quiet") as writer:
            quiet = Reading(other, "quiet")
            await go_on(busy)
            await eventually(lambda: replica.command("EXISTS", "midstream:{quiet}:state"))
            await eventually(lambda: is_intact_for(store, 0.05))
            before = time.monotonic()
            if cause == "death":
                primary.kill()
            else:  # The old primary goes on taking writes.
                sentinel.command("SENTINEL", "FAILOVER", "chat")
            await eventually(is_watched)
            await eventually(writes_to_the_replica)  # a lost ending would take the long lease
            done.set()
            errors = [await each.error() for each in busy]
            await writer.send("0")
        assert all(error is None or "lost" in str(error) for error in errors), errors
        await complete(hub, [quiet])
        assert await store.intact_for() <= time.monotonic() - before
        assert replica.command("EXISTS", f"midstream:{{{await round_trip(hub, other)}}}:log")


async def test_the_latest_election_counts_and_one_sentinel_is_enough(tmp_path):
    with (
        RedisServer(tmp_path / "old") as old,
        RedisServer(tmp_path / "new") as new,
        RedisServer(tmp_path / "a", sentinel=watching(old.port)) as behind,
        RedisServer(
            tmp_path / "b", sentinel=watching(new.port, "sentinel config-epoch chat 1")
        ) as ahead,
        RedisServer(tmp_path / "c", sentinel=watching(old.port)) as dead,
    ):
        dead.kill()
        url = url_of(dead, behind, ahead)
        async with Hub(url) as hub:
            await round_trip(hub)
            behind.kill()
            async with Hub(url) as other:
                await round_trip(hub, other)
            ahead.kill()
            await round_trip(hub)
        assert (old.command("DBSIZE"), new.command("DBSIZE") > 0) == (0, True)
        with pytest.raises(StoreUnavailable):
            await Hub(url).status("any")


async def test_tls_and_a_password_for_each_kind_of_server(tmp_path):
    certificate = Certificate(tmp_path, "DNS:localhost")
    data_port, port = free_port(), free_port()
    lines = watching(data_port, "sentinel auth-pass chat data", "requirepass guard")
    with (
        RedisServer(tmp_path, *certificate.options(data_port), "--requirepass", "data") as primary,
        RedisServer(
            tmp_path / "s", *certificate.options(port), "--tls-replication", "yes", sentinel=lines
        ),
    ):
        url = f"rediss+sentinel://:data@localhost:{port}/chat/2?ssl_ca_certs={certificate.path}"
        with pytest.raises(InvalidStore, match="password"):
            await Hub(url).status("any")
        url += "&sentinel_password=guard"
        with pytest.raises(InvalidStore, match="no service"):
            await Hub(url.replace("/chat/", "/other/")).status("any")
        async with Hub(url) as hub, Hub(url) as other:
            await round_trip(hub, other)
        with primary.client(password="data") as client:
            assert list(client.info("keyspace")) == ["db2"]
