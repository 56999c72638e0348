"""The PostgreSQL store while its server goes away and comes back, and behind PgBouncer."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest

from midstream.errors import StoreUnavailable
from midstream.hub import Hub
from midstream.stores.contract import Binding, Creation, Write
from midstream.stores.postgres import _hints, _line
from tests.stores.connections import (
    CANCELLED,
    TOKEN,
    Connections,
    appending,
    fill,
    forcing,
    page_of,
    reserve,
    segment,
    segments_of,
)
from tests.support.postgres import PostgresServer, pgbouncer
from tests.support.waiting import eventually

UPTIME = "SELECT date_part('epoch', clock_timestamp() - pg_postmaster_start_time())"


@pytest.fixture(scope="module")
def server():
    """A server that these tests may break, as long as they bring it back."""
    with PostgresServer() as running:
        yield running


@pytest.fixture
def url(server, schema):
    return f"{server.url}?schema={schema}&application_name={schema}"


@pytest.fixture
def pooled(server, schema):
    with pgbouncer(server, pool_size=2) as url:
        yield f"{url}?schema={schema}"


async def once_back(call):
    """The result of `call()`, when it no longer raises."""

    async def attempt():
        with suppress(StoreUnavailable):
            return [await call()]

    return (await eventually(attempt))[0]


async def watching(connections, stream_id):
    """The hints of a new connection whose watch is in force."""
    store = await connections.open()
    hints = connections.hints[store]
    store.watch(stream_id)
    await eventually(lambda: stream_id in hints)
    hints.clear()
    return hints


async def assert_hinted(hints, stream_id, change):
    hints.clear()
    await change
    await eventually(lambda: stream_id in hints)


def crash_and_start(server):
    server.crash()
    server.start()


class TestOutages:
    @pytest.mark.parametrize(
        ("fault", "route"),
        [
            (PostgresServer.restart, "url"),
            (crash_and_start, "url"),
            (PostgresServer.kill_connections, "url"),
            (PostgresServer.kill_connections, "pooled"),
        ],
    )
    async def test_a_stream_goes_on_whole_in_another_hub(self, server, fault, route, request):
        url = request.getfixturevalue(route)
        sent, seen = [], []
        enough = asyncio.Event()

        async def source():
            while not enough.is_set():
                sent.append(str(len(sent)))
                yield sent[-1]
                await asyncio.sleep(0.005)

        async def read():
            async for event in reader.events(stream_id):
                seen.append(event.data)

        async with Hub(url, lease=60) as writer, Hub(url, lease=60) as reader:
            stream_id = await writer.start(source())
            reading = asyncio.create_task(read())
            await eventually(lambda: len(seen) > 5)
            await asyncio.to_thread(fault, server)
            goal = len(sent) + 5
            await eventually(lambda: len(seen) > goal or reading.done())
            enough.set()
            await reading
        assert seen == sent

    async def test_a_server_that_is_down_is_unavailable_until_it_is_back(self, server, url):
        async with Connections(url) as connections:
            store = await connections.open()
            await fill(store, "s", [segment(0)])
            hints = await watching(connections, "s")
            server.stop()
            try:
                for call in (page_of(store, "s"), fill(store, "t"), connections.open()):
                    with pytest.raises(StoreUnavailable):
                        await call
            finally:
                server.start()
            await eventually(lambda: "s" in hints)  # it may have missed something
            await assert_hinted(hints, "s", store.write([appending("s", segment(1))]))
            assert await segments_of(store, "s") == [segment(0), segment(1)]

    async def test_a_silent_server_fails_all_calls_after_one_wait(self, server, url, monkeypatch):
        async with Connections(url) as connections:
            store, closing = await connections.open(), await connections.open()
            await fill(store, "s", [segment(0)])
            with server.paused(), monkeypatch.context() as patch:
                patch.setattr(_line, "PATIENCE", 0.5)
                calls = [page_of(store, "s") for _ in range(500)]
                calls += [store.create(Creation(f"s{n}", TOKEN)) for n in range(500)]
                calls += [store.write([Write("s", TOKEN, 1)]), connections.open()]
                async with asyncio.timeout(30):  # far less than a wait for each
                    errors = await asyncio.gather(*calls, return_exceptions=True)
                    await closing.close()
            assert {str(error) for error in errors} == {"PostgreSQL did not answer within 0.5 s"}
            assert await segments_of(store, "s") == [segment(0)]

    async def test_a_large_page_is_given_time_to_arrive(self, server, url, monkeypatch):
        large = segment(0, size=4_000_000)

        async def slowly(reader, writer):
            with suppress(OSError, asyncio.CancelledError):
                while data := await reader.read(65536):
                    writer.write(data)
                    await asyncio.sleep(len(data) / 4e6)
            writer.close()

        async def serve(from_client, to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
            await asyncio.gather(slowly(from_client, to_server), slowly(from_server, to_client))

        async with Connections(url) as direct:
            await fill(await direct.open(), "s", [large])
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
            port = proxy.sockets[0].getsockname()[1]
            async with Connections(url.replace(f":{server.port}/", f":{port}/")) as connections:
                store = await connections.open()
                await page_of(store, "absent")
                monkeypatch.setattr(_line, "PATIENCE", 0.9)  # less than the second that it takes
                monkeypatch.setattr(_line, "_SLOWEST_TRANSFER", 100_000)
                assert await segments_of(store, "s") == [large]


class TestVouching:
    async def test_a_new_connection_vouches_for_the_time_before_it(self, url):
        async with Connections(url) as connections:
            before = await (await connections.open()).intact_for()
        async with Connections(url) as connections:
            assert await (await connections.open()).intact_for() > before > 0

    async def test_not_for_the_time_before_a_backend_crashed(self, server, url, schema):
        """The server then recovers as after any crash, but keeps its time of start."""
        async with Connections(url) as connections:
            store = await connections.open()
            before = await store.intact_for()
            backend = f"SELECT min(pid) FROM pg_stat_activity WHERE application_name = '{schema}'"
            os.kill(int(server.sql(backend)), signal.SIGKILL)
            await eventually(lambda: "reinitializing" in server.log)
            after = await once_back(store.intact_for)
            assert after <= float(server.sql(UPTIME)) - before

    async def test_not_for_the_time_before_a_failover(self):
        with PostgresServer() as primary:
            async with Connections(primary.url) as connections:
                await (await connections.open()).bind([Binding("name", None, "a", 600)])
            with PostgresServer(standby_of=primary) as standby:
                both = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
                async with Connections(both) as connections:
                    store = await connections.open()
                    assert await store.intact_for() > 0
                    primary.crash()
                    with pytest.raises(StoreUnavailable):  # a standby is not read from
                        await store.bound(["name"])
                    standby.promote()
                    assert await once_back(lambda: store.bound(["name"])) == ["a"]
                    assert await store.intact_for() == 0


class TestHints:
    @pytest.fixture(autouse=True)
    def _no_fallback(self, monkeypatch):
        """A connection that relies on notifications would wait for good without them."""
        monkeypatch.setattr(_hints, "_NOTIFIED", 600)

    async def test_notifications_alone_bring_them(self, url):
        async with Connections(url) as connections:
            store = await connections.open()
            await reserve(store, "s")
            hints = await watching(connections, "s")
            await assert_hinted(hints, "s", store.create(Creation("s", TOKEN)))
            await assert_hinted(hints, "s", store.write([appending("s", segment(0))]))
            await assert_hinted(hints, "other", store.delete("other"))

    async def test_a_connection_that_misses_notifications_begins_to_poll(
        self, server, url, schema, monkeypatch
    ):
        async with Connections(url) as connections:
            store = await connections.open()
            server.sql(
                f"CREATE OR REPLACE FUNCTION {schema}.notify"
                "(channel text, payload text) RETURNS void LANGUAGE sql AS ''"
            )
            await fill(store, "s")
            with monkeypatch.context() as patch:
                patch.setattr(_hints, "_NOTIFIED", 0.1)
                hints = await watching(connections, "s")
                await assert_hinted(hints, "s", store.write([appending("s", segment(0))]))
            for seq in (1, 2):
                await assert_hinted(hints, "s", store.write([appending("s", segment(seq))]))

    async def test_behind_pgbouncer_they_come_without_listening(self, pooled):
        async with Connections(pooled) as connections:
            store = await connections.open()
            await fill(store, "s")
            await fill(store, "unwatched")
            hints = await watching(connections, "s")
            for seq in range(5):
                await assert_hinted(hints, "s", store.write([appending("s", segment(seq))]))
            ending = store.write([forcing("unwatched", CANCELLED)])
            await assert_hinted(hints, "unwatched", ending)


async def test_behind_pgbouncer_hubs_share_streams_and_leave_no_session_state(server, pooled):
    async def source():
        for number in range(50):
            yield str(number)
            await asyncio.sleep(0.002)

    async def relay(writer, reader):
        stream_id = await writer.start(source())
        return [event.data async for event in reader.events(stream_id)]

    async with Hub(pooled) as one, Hub(pooled) as two, Hub(pooled) as three:
        pairs = [(one, two), (two, three), (three, one)] * 5
        answers = await asyncio.gather(*(relay(*pair) for pair in pairs))
    assert answers == [list(map(str, range(50)))] * 15
    left = (
        "SELECT (SELECT count(*) FROM pg_listening_channels())"
        " + (SELECT count(*) FROM pg_prepared_statements)"
        " + (SELECT count(*) FROM pg_settings WHERE setting <> reset_val"
        "    AND source = 'session' AND name <> 'application_name')"
    )
    assert [server.sql(left, through=pooled.partition("?")[0]) for _ in range(2)] == ["0", "0"]
