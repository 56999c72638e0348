"""What is particular to the PostgreSQL store: its URL, its schema, its locks and its space."""

import asyncio
import gc
import os
import random
import secrets
import socket
import traceback
from contextlib import asynccontextmanager
from urllib.parse import quote

import asyncpg
import pytest

from midstream.errors import InvalidStore, StoreFull, StoreUnavailable
from midstream.stores import store_factory
from midstream.stores.contract import Binding, Creation, Search, State, Write
from midstream.stores.limits import KIB, Limits
from tests.stores.connections import (
    CANCELLED,
    COMPLETED,
    TOKEN,
    Connections,
    appending,
    fill,
    forcing,
    ids_of,
    page_of,
    record_of,
    reserve,
    segment,
    segments_of,
)
from tests.support.postgres import PostgresServer
from tests.support.servers import free_port
from tests.support.waiting import eventually


@pytest.fixture
def url(postgres_server, schema):
    return f"{postgres_server.url}?schema={schema}&application_name={schema}"


@pytest.fixture
async def db(postgres_server, schema):
    """A plain connection that sees the store's tables."""
    connection = await asyncpg.connect(postgres_server.url, server_settings={"search_path": schema})
    yield connection
    await connection.close()


@pytest.fixture
async def user(db, postgres_server, schema):
    """The URL for a new role, which is named like the schema and has no rights."""
    await db.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'se/cr@t'")
    address = f"127.0.0.1:{postgres_server.port}"
    return f"postgres://{schema}:se%2Fcr%40t@{address}/postgres?schema={schema}"


@asynccontextmanager
async def opened(url, **limits):
    async with Connections(url, **limits) as connections:
        yield await connections.open()


async def refusal(url, kind=InvalidStore):
    """All that a log could show of the error that opening raises."""
    with pytest.raises(kind) as caught:
        async with opened(url):
            pass
    return "".join(traceback.format_exception(caught.value))


async def use_every_part(store):
    await fill(store, "s", [segment(0)], COMPLETED)
    assert await segments_of(store, "s") == [segment(0)]
    assert await store.bind([Binding("name", None, "s", 60)]) == await store.bound(["name"])
    await store.put_tallies("me", {"s": "text"})
    assert [tally.text for (tally,) in await store.tallies(["s"])] == ["text"]
    assert await ids_of(store) == ["s"]
    await store.delete("s")
    await store.sweep()
    assert await store.intact_for() > 0


async def somebody_waits(db):
    return await db.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted")


class TestUrls:
    @pytest.mark.parametrize(
        ("rest", "message"),
        [
            ("app:hunter2/x@127.0.0.1/db", "has the form"),
            ("app:12/hunter2@127.0.0.1/db", "has the form"),
            ("app:hunter2?x@127.0.0.1/db", "has the form"),
            ("app:12?hunter2@127.0.0.1/db", "the options"),
            ("app:12#hunter2@127.0.0.1/db", "has the form"),
            ("app:x@hunter2@127.0.0.1/db", "has the form"),
            ("app:hunter2@[::1/db", "has the form"),
            ("app:hunter2\udcff@127.0.0.1/db", "has the form"),
            ("app:hunter2@127.0.0.1/db?shema=a", "the options"),
            ("app:hunter2@127.0.0.1/db?port=1,2", "one for each host"),
            ("app:hunter2@127.0.0.1/db?sslrootcert=system&sslmode=require", "verify-full"),
            ("app:hunter2@127.0.0.1/db?schema=", "1 to 63 bytes"),
            ("app:hunter2@127.0.0.1/db?schema=" + "é" * 32, "1 to 63 bytes"),
            ("app:hunter2@127.0.0.1/db?schema=a%00", "no NUL"),
            ("app:hunter2@127.0.0.1/db?schema=pg_temp", "pg_"),
            ("app:hunter2@127.0.0.1/db?schema=$user", "user"),
        ],
    )
    def test_a_wrong_one_is_refused_without_being_quoted(self, rest, message):
        with pytest.raises(InvalidStore, match=message) as caught:
            store_factory(f"postgresql://{rest}", Limits())
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))

    async def test_no_failure_to_connect_shows_the_password(self, user, postgres_server):
        wrong = user.replace("se%2Fcr%40t", "hunter2")
        elsewhere = wrong.replace(f":{postgres_server.port}/", f":{free_port()}/")
        for shown, expected in [
            (await refusal(wrong), "password authentication failed"),
            (await refusal(wrong + "&sslmode=maybe"), "sslmode"),
            (await refusal(wrong + "&ssl=require&sslrootcert=/absent"), "sslrootcert names no"),
            (await refusal(elsewhere, StoreUnavailable), "PostgreSQL is unavailable"),
            (await refusal(user.replace("/postgres?", "/absent?")), '"absent" does not exist'),
        ]:
            assert expected in shown
            assert "hunter2" not in shown
            assert "se/cr" not in shown

    async def test_a_unix_socket(self, postgres_server, schema):
        place = f"host={postgres_server.directory}&port={postgres_server.port}"
        async with opened(f"postgresql://postgres@/postgres?{place}&schema={schema}") as store:
            await fill(store, "s")

    @pytest.mark.parametrize(
        "form",
        [
            "postgresql+asyncpg://postgres@127.0.0.1:{port}/postgres?ssl=disable",
            "postgres://postgres@127.0.0.1:{port}/postgres?connect_timeout=5&pgbouncer=true",
            "postgresql://postgres@127.0.0.1/postgres?port={port}",
            "postgresql://postgres@:{port}/postgres?host={directory}",
            "postgresql://postgres@{quoted_directory}:{port}/postgres?sslmode=prefer",
            "postgresql://postgres@127.0.0.1:{closed}/postgres?host={directory}&port={port}",
            "postgresql://absent@127.0.0.1:{port}/absent?user=postgres&dbname=postgres",
        ],
    )
    async def test_its_forms_name_the_same_store(self, form, url, postgres_server, schema):
        directory = str(postgres_server.directory)
        other = form.format(
            port=postgres_server.port,
            closed=free_port(),
            directory=directory,
            quoted_directory=quote(directory, safe=""),
        )
        async with opened(url) as store, opened(f"{other}&schema={schema}") as same:
            await fill(store, "s")
            assert await ids_of(same) == ["s"]

    async def test_tls_verifies_the_servers_name(self, monkeypatch):
        with PostgresServer() as server:
            certificate = server.restart_with_tls()
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            for options in f"sslmode=verify-full&sslrootcert={certificate}", "sslrootcert=system":
                url = f"{server.url}?{options}"
                async with opened(url) as store:
                    assert await ids_of(store) == []
                misnamed = url.replace("127.0.0.1", "localhost")
                assert "Hostname mismatch" in await refusal(misnamed, StoreUnavailable)

    async def test_a_host_that_is_silent_is_passed_over(self, url):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            async with opened(url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")) as store:
                await fill(store, "s")
                assert await ids_of(store) == ["s"]

    async def test_a_host_that_is_down_is_passed_over(self, url):
        async with opened(url.replace("@", f"@127.0.0.1:{free_port()},")) as store:
            await fill(store, "s")


class TestSchema:
    @pytest.mark.parametrize("name", ['a"; DROP SCHEMA public; --', "Ü, $$ 'x' %I \\+", "select"])
    async def test_any_name_stays_an_identifier(self, postgres_server, db, name):
        async with opened(f"{postgres_server.url}?schema={quote(name)}") as store:
            await use_every_part(store)
        query = "SELECT count(*) FROM pg_tables WHERE schemaname = $1 AND tablename = 'streams'"
        assert await db.fetchval(query, name) == 1

    async def test_many_may_create_it_at_once(self, url):
        async with Connections(url) as connections:
            stores = await asyncio.gather(*(connections.open() for _ in range(8)))
            await fill(stores[0], "s")
            assert await record_of(stores[-1], "s")

    async def test_a_user_who_may_not_create_schemas_can_fill_an_empty_one(self, user, db, schema):
        assert "permission denied for database" in await refusal(user)
        await db.execute(f"CREATE SCHEMA {schema} AUTHORIZATION {schema}")
        async with opened(user) as store:
            await use_every_part(store)

    async def test_the_documented_rights_are_enough_for_one_that_exists(
        self, url, user, db, schema
    ):
        async with opened(url):
            assert "permission denied for schema" in await refusal(user)
        await db.execute(
            f"GRANT USAGE ON SCHEMA {schema} TO {schema};"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}"
        )
        async with opened(user) as store:
            await use_every_part(store)

    async def test_a_newer_format_is_refused(self, url, db):
        async with opened(url):
            await db.execute("UPDATE midstream SET format = 2")
        assert "has format 2, which is newer" in await refusal(url)

    @pytest.mark.parametrize(
        "table", ["streams (id int)", "midstream (id int)", "midstream (format text)"]
    )
    async def test_another_programs_schema_is_left_alone(self, url, db, schema, table):
        await db.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {table}")
        assert "another program's tables" in await refusal(url)
        assert (
            await db.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = $1", schema) == 1
        )

    async def test_one_that_was_dropped_is_made_again_and_vouches_for_nothing(
        self, url, db, schema
    ):
        async with opened(url) as store:
            uptime = "SELECT date_part('epoch', clock_timestamp() - pg_postmaster_start_time())"
            before = await db.fetchval(uptime)
            assert await store.intact_for() >= before
            await db.execute(f"DROP SCHEMA {schema} CASCADE")
            await fill(store, "s")
            assert await store.intact_for() <= await db.fetchval(uptime) - before


class TestValues:
    async def test_text_may_be_longer_than_an_index_entry(self, url):
        long = random.Random(0).randbytes(8 * KIB).hex() + "\0\ud800"
        async with opened(url) as store:
            for stream_id in (long + "a", long + "b"):
                record = await store.create(Creation(stream_id, TOKEN, long, long))
                assert (record.meta, record.topic) == (long, long)
            assert await ids_of(store, topic=long, id_prefix=long + "a") == [long + "a"]

    async def test_an_error_shows_no_payload(self, url, db):
        secret = segment(0, size=40)
        async with opened(url) as store:
            await fill(store, "s")
            await db.execute("ALTER TABLE segments ADD CHECK (seq < 0)")
            with pytest.raises(StoreUnavailable, match="check constraint") as caught:
                await store.write([appending("s", secret)])
        assert secret.data.hex()[:16] not in str(caught.value)
        assert caught.value.__context__ is None


class TestLocks:
    async def test_a_write_that_waited_for_a_lock_is_judged_by_the_time_after(self, url, db):
        async with opened(url, lease=1) as store:
            await store.write([Write("absent", TOKEN, 0)])  # so that the next one is quick
            await asyncio.gather(fill(store, "a"), fill(store, "b"))
            async with db.transaction():
                await db.execute("SELECT FROM streams WHERE id = 'b' FOR UPDATE")
                writing = asyncio.create_task(store.write([appending(s, segment(0)) for s in "ab"]))
                await db.execute("SELECT pg_sleep(max(deadline) - clock()) FROM streams")
            refused = await writing
            assert [refused[stream_id].lapsed for stream_id in "ab"] == [True, True]

    async def test_a_lock_that_is_held_fails_writes_but_not_reads(self, url, db):
        async with opened(url) as store:
            await fill(store, "s", [segment(0)])
            async with db.transaction():
                await db.execute("SELECT FROM streams FOR UPDATE")
                writing = asyncio.create_task(store.write([appending("s", segment(1))]))
                await eventually(lambda: somebody_waits(db))
                assert await segments_of(store, "s") == [segment(0)]
                with pytest.raises(StoreUnavailable):
                    await writing
            assert await store.write([appending("s", segment(1))]) == {}

    @pytest.mark.parametrize("isolation", ["read committed", "serializable"])
    async def test_batches_in_any_order_neither_deadlock_nor_conflict(
        self, user, db, schema, isolation
    ):
        await db.execute(
            f"CREATE SCHEMA {schema} AUTHORIZATION {schema};"
            f"ALTER ROLE {schema} SET default_transaction_isolation = '{isolation}'"
        )
        ids = [f"s{number}" for number in range(40)]

        async def work(store, rng):
            for _ in range(10):
                order = rng.sample(ids, len(ids))
                await asyncio.gather(
                    *(store.create(Creation(stream_id, TOKEN)) for stream_id in order),
                    store.bind([Binding(name, None, "value", 60) for name in order]),
                )
                assert await store.write([Write(stream_id, TOKEN, 0) for stream_id in order]) == {}

        async with Connections(user) as connections:
            stores = [await connections.open() for _ in range(3)]
            await asyncio.gather(*(work(s, random.Random(n)) for n, s in enumerate(stores)))


class TestConnections:
    async def test_there_are_at_most_four(self, url, db, schema):
        backends = "SELECT pid FROM pg_stat_activity WHERE application_name = $1"
        async with opened(url) as store:
            await use_every_part(store)
            before = set(await db.fetch(backends, schema))
            calls = [asyncio.create_task(fill(store, f"s{n}", [segment(0)])) for n in range(50)]
            calls += [asyncio.create_task(page_of(store, "s0")) for _ in range(50)]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            for call in calls[::2]:
                call.cancel()
            await asyncio.wait(calls)
            assert set(await db.fetch(backends, schema)) == before
            assert len(before) == 4

    def test_no_descriptor_outlives_its_event_loop(self, url):
        async def use():
            async with opened(url) as store:
                await fill(store, secrets.token_hex(4), [segment(0)])
                unfinished = asyncio.create_task(page_of(store, "s"))  # still connecting
                await asyncio.sleep(0)
            await asyncio.gather(unfinished, return_exceptions=True)

        gc.collect()
        gc.disable()
        try:
            before = set(os.listdir("/dev/fd"))
            for _ in range(3):
                asyncio.run(use())
            assert set(os.listdir("/dev/fd")) <= before
        finally:
            gc.enable()


class TestSpace:
    async def test_appends_update_a_stream_within_its_page(self, url, db):
        ids = [f"s{number}" for number in range(100)]
        async with opened(url) as store:
            await asyncio.gather(*(fill(store, stream_id) for stream_id in ids))
            for seq in range(60):
                assert await store.write([appending(s, segment(seq)) for s in ids]) == {}
        hot = (
            "SELECT n_tup_hot_upd + 1 FROM pg_stat_user_tables "
            "WHERE relid = 'streams'::regclass AND n_tup_upd = 6000"
        )
        assert await eventually(lambda: db.fetchval(hot)) > 5000

    async def test_a_full_disk_is_a_full_store(self, url, db):
        async with opened(url) as store:
            await db.execute(
                "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql"
                " AS 'BEGIN RAISE disk_full; END';"
                "CREATE TRIGGER fail BEFORE INSERT ON streams EXECUTE FUNCTION fail()"
            )
            with pytest.raises(StoreFull, match="disk is full"):
                await fill(store, "s")

    async def test_expiry_leaves_no_row_and_no_counted_byte(self, url, db):
        tables = "streams", "segments", "garbage", "keys", "tallies"
        left = " + ".join(f"(SELECT count(*) FROM {table})" for table in tables)
        async with opened(url, retention=0.2, max_stream_bytes=50) as store:
            await fill(store, "trimmed", [segment(seq) for seq in range(5)])
            await fill(store, "deleted", [segment(0)])
            await reserve(store, "never taken", wait=0.1)
            await store.put_tallies("me", {"never taken": "text"})
            await store.bind([Binding("expires", None, "a", 0.1), Binding("freed", None, "a", 60)])
            await store.bind([Binding("freed", "a", None)])
            await store.write([Write("trimmed", TOKEN, 5, None, COMPLETED, meta="longer")])
            await store.delete("deleted")

            async def is_empty():
                await store.sweep()
                return await db.fetchval(f"SELECT {left}") == 0

            await eventually(is_empty)
            assert await db.fetchval("SELECT used()") == 0

    async def test_the_files_stop_growing(self, url, db):
        """Over several generations of streams, with a vacuum where autovacuum would come."""
        sizes = []
        async with opened(url, retention=0.001) as store:
            for generation in range(6):
                ids = [f"{generation}-{number}" for number in range(50)]
                await asyncio.gather(*(fill(store, stream_id) for stream_id in ids))
                for seq in range(10):
                    await store.write([appending(s, segment(seq, size=KIB)) for s in ids])
                await store.write([forcing(stream_id, CANCELLED) for stream_id in ids])
                sizes.append(await db.fetchval("SELECT pg_total_relation_size('segments')"))
                await store.sweep()
                await db.execute("VACUUM (TRUNCATE false) segments")
        assert sizes[-1] < 3.5 * sizes[0]

    async def test_keys_count_towards_the_limit(self, url):
        async with opened(url, max_store_bytes=10 * KIB) as store:
            with pytest.raises(StoreFull, match="max_store_bytes"):
                await store.bind([Binding(f"k{number}", None, "a", 60) for number in range(100)])
            assert await store.bind([Binding("k0", "a", "b", 60)]) == ["b"]


@pytest.mark.parametrize(
    "search",
    [
        Search(10),
        Search(10, before=(500.0, "a")),
        Search(10, state=State.FAILED),
        Search(10, topic="7"),
        Search(10, id_prefix="abc"),
    ],
)
async def test_a_search_reads_few_of_many_streams(many_streams, search):
    before = search.before or (None, None)
    arguments = [search.limit, before[0], before[1] and before[1].encode(), search.state]
    arguments += [search.topic and search.topic.encode(), search.id_prefix.encode()]
    db = await asyncpg.connect(many_streams)
    async with db.transaction():
        assert await db.fetch("SELECT * FROM many.find_streams($1, $2, $3, $4, $5, $6)", *arguments)
        read = await db.fetchval(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
            "WHERE relid = 'many.streams'::regclass"
        )
    await db.close()
    assert 0 < read < 100


@pytest.fixture(scope="module")
def many_streams(postgres_server):
    async def create():
        async with opened(f"{postgres_server.url}?schema=many"):
            pass

    asyncio.run(create())
    postgres_server.sql(
        "INSERT INTO many.streams (id, token, topic, meta, state, created_at, deadline, retention,"
        " sweep_at) SELECT md5(n::text)::bytea, 't', (n % 2000)::text::bytea, '',"
        " CASE WHEN n < 5 THEN 'failed' ELSE 'running' END, n, 1e10, 1, 1e10"
        " FROM generate_series(1, 10000) n; ANALYZE many.streams"
    )
    return postgres_server.url
