"""The Redis store's URLs, rights and connections."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from urllib.parse import quote

import hiredis
import pytest

from midstream import InvalidStore, StoreUnavailable, UnknownStream
from midstream.hub import Hub
from midstream.stores.contract import Binding, Creation, State
from midstream.stores.limits import MIB
from tests.stores.connections import COMPLETED, TOKEN, Connections, appending, fill, ids_of, segment
from tests.stores.redis_streams import Reading, complete, count_to, count_until, go_on, round_trip
from tests.support.redis import Certificate, RedisServer
from tests.support.servers import free_port
from tests.support.waiting import eventually


def report(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "rest",
    [
        ":hunter2/x@127.0.0.1",
        "me:hunter2#x@127.0.0.1",
        "me:12/hunter2@127.0.0.1",
        "me:12?hunter2@127.0.0.1",
        ":hunter2@127.0.0.1:99999",
        ":hunter2@127.0.0.1/first",
        ":hunter2@127.0.0.1?db=first",
        ":hunter2@127.0.0.1?prefx=a",
        ":hunter2@127.0.0.1?ssl_ca_certs=ca.pem",
        ":hunter2@[::1",
        ":hunter2@127.0.0.1,127.0.0.1",
        ":hunter2@127.0.0.1?sentinel_password=hunter2",
        "redis+sentinel://:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1,/service",
        "redis+sentinel://:hunter2@127.0.0.1/service/first",
        "redis+sentinel://me:12/hunter2@127.0.0.1/service",
        "unix://:hunter2@",
        "unix://:hunter2@relative.sock",
        "redis+unix://:hunter2@/tmp/none.sock?ssl_ca_certs=ca.pem",
    ],
)
def test_a_wrong_url_is_refused_without_quoting_it(rest):
    with pytest.raises(InvalidStore, match="URL") as caught:
        Hub(rest if "://" in rest else f"redis://{rest}")
    assert "hunter2" not in report(caught.value)


async def test_the_url_carries_a_password_and_a_database(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "hunter/2") as server:
        async with Hub(f"REDIS://:hunter%2F2@127.0.0.1:{server.port}/3") as hub:
            await round_trip(hub)
        with server.client(password="hunter/2") as client:
            assert list(client.info("keyspace")) == ["db3"]
        for credentials in "", ":hunter3@", "nobody:hunter%2F2@":
            with pytest.raises(InvalidStore, match="password") as caught:
                await Hub(f"redis://{credentials}127.0.0.1:{server.port}").status("any")
            assert "hunter" not in report(caught.value)


async def test_a_server_that_quotes_a_refused_password_is_not_repeated(tmp_path):
    with RedisServer(tmp_path, "--rename-command", "AUTH", "") as server:
        url = f"redis://:hunter2@127.0.0.1:{server.port}"
        with pytest.raises(StoreUnavailable, match="unknown command") as caught:
            await Hub(url).status("any")
        assert "hunter2" not in report(caught.value)


def documented_user():
    """The manual's command that makes a user with the least rights."""
    manual = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    (line,) = re.findall(r"^ACL SETUSER app .*", manual, re.MULTILINE)
    return line.split()


async def test_the_documented_permissions_suffice(server):
    server.command(*documented_user())
    url = f"redis://app:secret@127.0.0.1:{server.port}/1?client_name=chat"
    async with Hub(url, lease=60) as hub, Hub(url, lease=60) as other:
        reading = Reading(other, await hub.start(count_until(asyncio.Event())))
        await go_on([reading])
        assert b" name=chat " in server.command("CLIENT", "LIST")
        assert [status.readers for status in await other.streams()] == [1]
        await other.delete(reading.stream_id)
        assert isinstance(await reading.error(), UnknownStream)
    async with Connections(url, max_store_bytes=50_000) as connections:
        store = await connections.open()
        await fill(store, "large", [segment(0, size=60_000)], COMPLETED, topic="t")
        assert await store.bind([Binding("name", None, "s", 60)]) == ["s"]
        await store.sweep()
        assert await store.bound(["name"]) == ["s"]
        assert await ids_of(store, topic="t", id_prefix="l") == []
        assert await store.intact_for() > 0
    assert server.command("ACL", "LOG") == []


async def test_readers_without_channels_lag_but_miss_nothing(server, caplog):
    server.command("ACL", "SETUSER", "default", "resetchannels")
    done = asyncio.Event()
    async with Hub(server.url) as hub, Hub(server.url, lease=0.4) as other:
        reading = Reading(other, await hub.start(count_until(done)))
        await reading.reaches(20)
        done.set()
        await complete(hub, [reading])
    assert "refused to subscribe" in caplog.text


@pytest.mark.parametrize("scheme", ["unix", "redis+unix"])
async def test_a_unix_socket(scheme):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths may be too long for one
        path = f"{folder}/a@b c.sock"
        with RedisServer(folder, "--unixsocket", path, "--requirepass", "secret") as server:
            url = f"{scheme}://:secret@{quote(path)}?db=2&prefix=p"
            async with Hub(url) as hub, Hub(url) as other:
                await round_trip(hub, other)
            with server.client(password="secret", db=2) as client:
                assert client.keys("p:*:log")
        with pytest.raises(StoreUnavailable, match="sock"):
            await Hub(url).status("any")


async def test_tls_verifies_the_server(tmp_path):
    certificate, port = Certificate(tmp_path, "IP:127.0.0.1"), free_port()
    with RedisServer(tmp_path, *certificate.options(port)):
        url = f"rediss://127.0.0.1:{port}"
        trusting = f"{url}?ssl_ca_certs={certificate.path}"
        async with Hub(trusting) as hub, Hub(trusting) as other:
            await round_trip(hub, other)
        for wrong in url, trusting.replace("127.0.0.1", "localhost"):
            with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
                await Hub(wrong).status("any")


@pytest.mark.parametrize("name", ["DNS:localhost", "IP:127.0.0.1", "DNS:other.test"])
async def test_a_node_announced_by_address_proves_that_or_the_name_in_the_url(tmp_path, name):
    entry, node = Certificate(tmp_path / "a", "DNS:localhost"), Certificate(tmp_path / "b", name)
    trusted, ports = tmp_path / "trusted.pem", (free_port(), free_port())
    trusted.write_text(entry.path.read_text() + node.path.read_text())
    buses = free_port(), free_port()

    def member(certificate, index):
        options = ["--cluster-enabled", "yes", "--cluster-port", buses[index]]
        options += ["--tls-cluster", "yes", "--tls-ca-cert-file", trusted]
        options += ["--cluster-announce-ip", "127.0.0.1"]
        return RedisServer(certificate.path.parent, *certificate.options(ports[index]), *options)

    with member(entry, 0) as first, member(node, 1) as second:
        second.command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        second.command("CLUSTER", "MEET", "127.0.0.1", ports[0], buses[0])
        await eventually(lambda: first.command("CLUSTER", "SLOTS"))
        url = f"rediss+cluster://localhost:{ports[0]}?ssl_ca_certs={trusted}"
        if name == "DNS:other.test":
            with pytest.raises(StoreUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
                await Hub(url).status("any")
        else:
            await eventually(lambda: b"state:ok" in second.command("CLUSTER", "INFO"))
            async with Hub(url) as hub:
                await round_trip(hub)


async def test_hundreds_of_streams_and_readers_share_three_connections(server):
    def connections_made():
        with server.client() as client:
            return client.info("stats")["total_connections_received"]

    before, done = connections_made(), asyncio.Event()
    async with Hub(server.url, lease=60) as hub, Hub(server.url, lease=60) as other:
        ids = await asyncio.gather(*(hub.start(count_until(done)) for _ in range(300)))
        readings = [Reading(each, stream_id) for stream_id in ids for each in (hub, other)]
        await go_on(readings)
        assert len(await asyncio.gather(*map(other.status, ids * 2))) == 600
        done.set()
        await complete(hub, readings)
        assert connections_made() - before == 2 * 3 + 1
        await eventually(lambda: len(server.command("PUBSUB", "CHANNELS")) == 1)
    await eventually(lambda: len(server.command("CLIENT", "LIST").splitlines()) == 1)


async def test_a_cancelled_caller_leaves_no_reply_for_the_next(server):
    async with Hub(server.url) as hub:
        ids = [await hub.start(count_to(count)) for count in range(20)]
        for turns in range(12):
            calls = [asyncio.create_task(hub.status(stream_id)) for stream_id in ids]
            for _ in range(turns):
                await asyncio.sleep(0)
            for call in calls[::2]:
                call.cancel()
            statuses = await asyncio.gather(*calls[1::2])
            assert [status.events for status in statuses] == list(range(1, 20, 2))


async def test_no_command_has_more_than_3999_arguments(server, monkeypatch):
    lengths = []

    def pack(command):
        lengths.append(len(command))
        return hiredis.pack_command(command)

    for module in "_link", "_subscriber":
        monkeypatch.setattr(f"midstream.stores.redis.{module}.pack", pack)
    ids = [f"s{number}" for number in range(4100)]
    async with Connections(server.url) as connections:
        store = await connections.open()
        await asyncio.gather(*(store.create(Creation(each, TOKEN)) for each in ids))
        assert await store.write([appending(each, segment(0), COMPLETED) for each in ids]) == {}
        assert await store.bind([Binding(each, None, each, 60) for each in ids]) == ids
        assert all(await store.read([(each, 0) for each in ids], 100))
        assert len(await ids_of(store, 5000, state=State.COMPLETED)) == len(ids)
        for each in ids:
            store.watch(each)
        hints = connections.hints[store]
        await eventually(lambda: len(hints) == len(ids))
        server.command("CLIENT", "KILL", "TYPE", "pubsub")
        await eventually(lambda: hints[len(ids) :] and set(hints[len(ids) :]) == set(ids))
    assert 1000 < max(lengths) <= 3999


async def test_a_frozen_server_keeps_no_socket_open(server):
    before = set(os.listdir("/dev/fd"))
    connections = Connections(server.url)
    store = await connections.open()
    await fill(store, "s")
    with server.paused():
        writing = asyncio.create_task(store.write([appending("s", segment(0, size=30 * MIB))]))
        await connections.aclose()
        with pytest.raises(StoreUnavailable):
            await writing
        await eventually(lambda: set(os.listdir("/dev/fd")) <= before)


ABANDONED_LOOPS = """
import gc, os, sys
from {module} import new_event_loop
from midstream.stores import store_factory
from midstream.stores.contract import Creation
from midstream.stores.limits import Limits

async def use():
    stores.append(store := store_factory(sys.argv[1], Limits())())
    await store.open(lambda stream_id: None)
    await store.create(Creation("s", "writer"))

gc.disable()
stores = []
for _ in range(4):
    loop = new_event_loop()
    loop.run_until_complete(use())
    loop.close()
    print(len(os.listdir("/dev/fd")), flush=True)
"""


@pytest.mark.parametrize("module", ["asyncio", "uvloop"])
def test_a_loop_that_is_closed_with_its_tasks_takes_its_sockets_along(server, module):
    command = [sys.executable, "-c", ABANDONED_LOOPS.format(module=module), server.url]
    counts = subprocess.run(command, check=True, capture_output=True).stdout.split()
    assert counts == [counts[0]] * 4
