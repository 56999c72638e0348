"""The SQLite store's file: its name, its mode, its format, and files that are not its own."""

import asyncio
import random
import shutil
import sqlite3
import stat
from contextlib import closing, suppress

import pytest

from midstream.errors import InvalidStore, StoreUnavailable, StreamFailed, UnknownStream
from midstream.hub import Hub
from midstream.sse import Event
from midstream.stores.sqlite import _file

# What the first release wrote. Every later one must open it: never edit this.
FORMAT_1 = """
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA application_id = 1835623539;
PRAGMA user_version = 1;
CREATE TABLE streams (
    key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, token TEXT NOT NULL,
    created_at INTEGER NOT NULL, lease_until INTEGER NOT NULL, expires_at INTEGER NOT NULL,
    first INTEGER NOT NULL DEFAULT 0, next INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL DEFAULT 0, ended_at INTEGER, ending TEXT, meta TEXT NOT NULL
);
CREATE INDEX ended_streams ON streams (expires_at) WHERE ended_at IS NOT NULL;
CREATE INDEX running_streams ON streams (key) WHERE ended_at IS NULL;
CREATE TABLE journal (
    number INTEGER PRIMARY KEY AUTOINCREMENT, size INTEGER NOT NULL, batch BLOB NOT NULL
);
CREATE TABLE packs (
    stream INTEGER NOT NULL, next INTEGER NOT NULL, size INTEGER NOT NULL, segments BLOB NOT NULL
);
CREATE INDEX packs_by_stream ON packs (stream, next);
CREATE TABLE notes (
    stream INTEGER NOT NULL, author TEXT NOT NULL, at INTEGER NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (stream, author)
) WITHOUT ROWID;
CREATE TABLE garbage (stream INTEGER PRIMARY KEY);
CREATE TABLE changes (
    number INTEGER PRIMARY KEY, author INTEGER NOT NULL, at INTEGER NOT NULL,
    written TEXT NOT NULL, stopped TEXT NOT NULL
);

INSERT INTO streams VALUES
    (1, 'a', 't1', 1700000000000000, 1700000011000000, 9000000000000000, 0, 3, 59,
        1700000001500000, '["completed","",""]', ''),
    (2, 'b', 't2', 1700000002000000, 1700000012000000, 9000000000000000, 1, 2, 34,
        1700000003000000, '["cancelled","stream_cancelled","It was cancelled."]', ''),
    (3, 'dead', 't3', 1700000004000000, 1700000014000000, 9000000000000000, 0, 0, 0,
        NULL, NULL, ''),
    (4, 'expired', 't4', 1700000005000000, 1700000015000000, 1700003605000000, 0, 0, 0,
        1700000005000000, '["completed","",""]', '');
-- "id: a:0\\ndata: x\\n\\nid: a:1\\ndata: y\\n\\n"; then "id: b:0\\ndata: p\\n\\n", "id: b:1\\ndata: q\\n\\n"
INSERT INTO packs VALUES
    (1, 2, 34, X'9184A373657100A3656E6402A464617461C42269643A20613A300A646174613A20780A0A69643A20613A310A646174613A20790A0AA26174CB41D954FC40000000'),
    (2, 2, 34, X'9284A373657100A3656E6401A464617461C41169643A20623A300A646174613A20700A0AA26174CB41D954FC4000000084A373657101A3656E6402A464617461C41169643A20623A310A646174613A20710A0AA26174CB41D954FC40000000'),
    (5, 1, 0, X'90');
-- "id: a:2\\nevent: e\\ndata: \\n\\n"
INSERT INTO journal VALUES
    (7, 1049, X'91920184A373657102A3656E6403A464617461C41969643A20613A320A6576656E743A20650A646174613A200A0AA26174CB41D954FC40000000');
INSERT INTO notes VALUES (1, 'r', 1700000001000000, '{"resumes":[{"at":1700000001.0,"after":1}]}');
INSERT INTO garbage VALUES (5);
UPDATE sqlite_sequence SET seq = 5 WHERE name = 'streams';
INSERT INTO changes VALUES (9, 1, 1700000005000000, '["expired"]', '[]');
"""  # noqa: E501


def hub_at(path, **limits):
    return Hub(f"sqlite:///{path}", **limits)


def execute(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def contents(directory):
    """Each file's bytes, except for SQLite's shared memory, which holds no data."""
    files = [file for file in directory.iterdir() if not file.name.endswith("-shm")]
    return {file.name: file.read_bytes() for file in files}


async def write(hub, stream_id, payloads):
    async with hub.writer(stream_id) as writer:
        for payload in payloads:
            await writer.send(payload)


async def read(hub, stream_id, after=None):
    return [event.data async for event in hub.events(stream_id, after)]


async def make_store(path):
    async with hub_at(path) as hub:
        await write(hub, "s", ["secret " * 100] * 2000)


async def assert_refused(path, reason):
    before = contents(path.parent)
    with pytest.raises(InvalidStore, match=reason) as caught:
        async with hub_at(path):
            pass
    assert str(path) in str(caught.value)
    assert contents(path.parent) == before


async def test_format_1_opens_whole(path):
    execute(path, FORMAT_1)
    for _ in range(2):  # as it was found, and after this release has written to it
        async with hub_at(path) as hub:
            assert [event async for event in hub.events("a")] == [
                Event("x", None, "a:0"),
                Event("y", None, "a:1"),
                Event("", "e", "a:2"),
            ]
            status = await hub.status("a")
            assert (status.created_at, status.ended_at) == (1700000000, 1700000001.5)
            assert [resume.after for resume in status.resumes] == [1]

            status = await hub.status("b")
            assert (status.state, status.first, status.events) == ("cancelled", 1, 2)
            events = hub.events("b", after=0)
            assert await anext(events) == Event("q", None, "b:1")
            with pytest.raises(StreamFailed, match="It was cancelled"):
                await anext(events)

            with pytest.raises(StreamFailed, match="stopped responding"):
                await read(hub, "dead")
            with pytest.raises(UnknownStream):
                await hub.status("expired")

            await write(hub, "new", ["z" * 1000] * 2000)
            assert len(await read(hub, "new")) == 2000
            await hub.delete("new")


async def test_a_new_file_has_the_tables_of_an_upgraded_one(path, tmp_path):
    def layout(file):
        with closing(sqlite3.connect(file)) as db:
            pragmas = "application_id", "user_version", "auto_vacuum", "journal_mode"
            columns = """
                SELECT m.name, c.* FROM sqlite_master AS m LEFT JOIN pragma_table_info(m.name) AS c
                WHERE tbl_name != 'notes' ORDER BY 1, 2
            """
            queries = [columns, *(f"PRAGMA {pragma}" for pragma in pragmas)]
            return [db.execute(query).fetchall() for query in queries]

    execute(tmp_path / "first.db", FORMAT_1)
    async with hub_at(path), hub_at(tmp_path / "first.db"):
        pass
    assert layout(path) == layout(tmp_path / "first.db")


@pytest.mark.parametrize("found", ["nothing", "an empty file", "an empty database"])
async def test_a_new_stores_files_are_private(path, found):
    if found != "nothing":
        path.touch(0o644)
    if found == "an empty database":
        execute(path, "PRAGMA journal_mode = WAL")
    async with hub_at(path) as hub:
        await write(hub, "s", ["x"])
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["streams.db", "streams.db-wal", "streams.db-shm"], 0o600)
    assert [file.name for file in path.parent.iterdir()] == ["streams.db"]
    with closing(sqlite3.connect(path)) as db:
        assert _file.scalar(db, "PRAGMA auto_vacuum") == 2


async def test_a_process_checks_every_page_of_a_file_only_once(path, monkeypatch):
    await make_store(path)
    statements = []
    connect = sqlite3.connect

    def connect_and_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_and_trace)
    for number in range(3):
        async with hub_at(path) as hub:
            await write(hub, f"s{number}", ["x"])
    assert statements.count("PRAGMA quick_check(1)") == 1


@pytest.mark.parametrize("name", ["plain.db", "a b#é%20.db", "file:x.db", "sub/../up.db"])
async def test_a_relative_path_is_taken_as_it_is_when_the_hub_is_made(tmp_path, monkeypatch, name):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    hub = Hub(f"sqlite:///{name}")
    monkeypatch.chdir("sub")
    async with hub:
        await write(hub, "s", ["x"])
    async with hub_at(tmp_path / name) as hub:
        assert await read(hub, "s") == ["x"]
    assert (tmp_path / name).is_file()


async def test_a_link_names_the_same_store(path, tmp_path):
    (tmp_path / "link.db").symlink_to(path)
    async with hub_at(tmp_path / "link.db") as linked, hub_at(path) as direct:
        await write(linked, "s", ["x"])
        assert await read(direct, "s") == ["x"]


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite:///",
        "sqlite://streams.db",
        "sqlite://host/streams.db",
        "sqlite:///:memory:",
        "sqlite:///streams.db?mode=ro",
        "sqlite:///a\0b",
    ],
)
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(InvalidStore, match="SQLite store"):
        Hub(url)


@pytest.mark.parametrize(("name", "reason"), [("no/s.db", "does not exist"), (".", "not a file")])
async def test_a_path_that_cannot_be_a_store_is_refused(tmp_path, name, reason):
    with pytest.raises(InvalidStore, match=reason):
        await hub_at(tmp_path / name).status("s")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("data", [b"\n", b"short", b"a,b\n1,2\n" * 5000, bytes(8192)], ids=len)
async def test_a_file_that_is_no_database_is_refused(path, data):
    path.write_bytes(data)
    await assert_refused(path, "not a SQLite database")


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
@pytest.mark.parametrize(
    "script", ["CREATE TABLE streams (x)", "PRAGMA application_id = 7", "PRAGMA user_version = 1"]
)
async def test_another_programs_database_is_refused(path, journal_mode, script):
    execute(path, f"PRAGMA journal_mode = {journal_mode}; {script}")
    path.chmod(0o644)
    await assert_refused(path, "another program's")
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
async def test_the_journal_of_a_program_that_crashed_is_not_touched(tmp_path, journal_mode):
    (tmp_path / "live").mkdir()
    with closing(sqlite3.connect(tmp_path / "live/their.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE t (x)")
        db.executescript("PRAGMA cache_size = 1; BEGIN; INSERT INTO t VALUES (zeroblob(500000))")
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    assert len(contents(tmp_path / "crashed")) == 2
    await assert_refused(tmp_path / "crashed/their.db", "another program's")


async def test_a_newer_format_is_refused(path):
    await make_store(path)
    execute(path, "PRAGMA user_version = 3")
    await assert_refused(path, "format 3.*newer.*upgrade")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2000],
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + b"\xff" * 3996 + data[4096:],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
        lambda data: data[:409600] + bytes(40960) + data[450560:],
        lambda data: data.replace(b"CREATE TABLE packs", b"CREATE \xffABLE packs"),
    ],
    ids=["head only", "cut in half", "first page", "a table", "some events", "schema text"],
)
async def test_a_corrupt_store_is_refused(path, damage):
    await make_store(path)
    path.write_bytes(damage(path.read_bytes()))
    await assert_refused(path, "corrupt")


async def test_a_store_that_lacks_a_table_is_refused(path):
    await make_store(path)
    execute(path, "DROP TABLE tallies")
    await assert_refused(path, "corrupt")


async def test_damage_that_is_met_later_is_an_error_without_the_data(path):
    await make_store(path)
    execute(path, "UPDATE packs SET segments = CAST('secret' AS BLOB)")
    async with hub_at(path, lease=0.1) as hub:
        with pytest.raises(StoreUnavailable, match=r"is corrupt$"):
            await read(hub, "s")


async def test_damage_to_the_first_page_gives_no_other_error(path):
    execute(path, FORMAT_1)
    whole = path.read_bytes()
    rng = random.Random(0)
    for number in range(60):
        damaged = bytearray(whole)
        damaged[rng.choice([rng.randrange(130), rng.randrange(2600, 4096)])] = rng.randrange(256)
        copy = path.with_name(f"{number}.db")
        copy.write_bytes(damaged)
        with suppress(InvalidStore, StoreUnavailable):
            async with asyncio.timeout(30), hub_at(copy, lease=0.1) as hub:
                assert await read(hub, "a") == ["x", "y", ""]
