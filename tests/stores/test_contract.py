"""What the hub relies on, for every store."""

import asyncio
import random
import time
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from midstream.hub._endings import CANCELLED, COMPLETED, SOURCE_FAILED, WRITER_LOST
from midstream.stores.contract import Ending, Record, Segment, State, Write
from midstream.stores.limits import KIB, MIB
from tests.stores.connections import (
    TOKEN,
    Connections,
    appending,
    fill,
    forcing,
    page_of,
    record_of,
    segment,
    segments_of,
)
from tests.support.waiting import eventually

ODD_TEXT = "é海😀 \"'\\ \t\x01\u2028 %s ?1 {a} [1,2] null"


@pytest.fixture
async def connect():
    """Opens a connection to the store at a URL, with other limits than the usual ones."""
    async with AsyncExitStack() as stack:

        async def connect(url, **limits):
            return await (await stack.enter_async_context(Connections(url, **limits))).open()

        yield connect


@pytest.fixture
async def connections(store_url):
    async with Connections(store_url) as connections:
        yield connections


@pytest.fixture
async def store(connections):
    return await connections.open()


async def is_absent(store, stream_id):
    return await page_of(store, stream_id) is None


async def has_lapsed(store, stream_id):
    return (await record_of(store, stream_id)).lapsed


class TestCreating:
    async def test_a_new_stream_is_empty_and_running(self, store):
        record = await store.create("s", TOKEN, "meta", False)
        assert record == Record(TOKEN, "meta", record.created_at, 0, 0)
        assert record.created_at == pytest.approx(time.time(), abs=30)
        assert await record_of(store, "s") == record
        assert await segments_of(store, "s") == []

    @pytest.mark.parametrize(
        ("ending", "reopen"), [(None, False), (None, True), (COMPLETED, False)]
    )
    async def test_an_existing_stream_is_left_alone(self, store, ending, reopen):
        await fill(store, "s", [segment(0)], ending)
        before = await page_of(store, "s")
        assert await store.create("s", "other", "other", reopen) == before.record
        assert await page_of(store, "s") == before

    async def test_reopening_keeps_the_log_and_changes_the_writer(self, store):
        await fill(store, "s", [segment(0, 3)], SOURCE_FAILED)
        ended = await record_of(store, "s")
        reopened = await store.create("s", "other", "other", True)
        assert reopened == replace(ended, token="other", ending=None, ended_at=None)
        assert await store.write([appending("s", segment(3))]) == {"s": reopened}
        assert await store.write([appending("s", segment(3), token="other")]) == {}
        assert await segments_of(store, "s") == [segment(0, 3), segment(3)]

    async def test_of_many_creators_one_wins(self, connections):
        stores = [await connections.open() for _ in range(3)]
        calls = [stores[n % 3].create("s", f"token{n}", "", False) for n in range(30)]
        assert len(set(await asyncio.gather(*calls))) == 1

    async def test_text_is_kept_as_it_is(self, store):
        ids = [ODD_TEXT, "a", "A", "a ", "a:1", "{a}", "}", "1", "1.0", "01", "null", "x" * 512]
        ending = Ending(State.FAILED, ODD_TEXT, ODD_TEXT + "\n")
        for number, stream_id in enumerate(ids):
            await store.create(stream_id, "007", f"{ODD_TEXT}\n\0{number}", False)
        writes = [appending(id_, segment(0, n + 1), ending, "007") for n, id_ in enumerate(ids)]
        assert await store.write(writes) == {}
        await store.put_tallies(ODD_TEXT, {stream_id: stream_id for stream_id in ids})
        for number, stream_id in enumerate(ids):
            record = await record_of(store, stream_id)
            assert (record.token, record.meta) == ("007", f"{ODD_TEXT}\n\0{number}")
            assert (record.next, record.ending) == (number + 1, ending)
        assert [note.text for (note,) in await store.tallies(ids)] == ids
        assert sorted(await store.newest(100)) == sorted(ids)

    async def test_the_newest_streams_are_listed_first(self, store):
        assert await store.newest(5) == []
        for stream_id in "cadb":
            await fill(store, stream_id)
            await asyncio.sleep(0.002)  # a store's clock may count milliseconds
        await store.delete("d")
        assert await store.newest(5) == ["b", "a", "c"]
        assert await store.newest(2) == ["b", "a"]


class TestWriting:
    @pytest.mark.parametrize(
        "data", [bytes(range(256)), b"x", random.Random(0).randbytes(3 * MIB)], ids=len
    )
    async def test_bytes_are_kept_as_they_are(self, store, data):
        segments = [Segment(seq, seq + 1, data, 1.25) for seq in range(2)]
        await fill(store, "s", segments)
        assert await segments_of(store, "s") == segments

    @pytest.mark.parametrize(
        "write",
        [
            appending("s", segment(0, 2)),
            appending("s", segment(1)),
            appending("s", segment(3)),
            appending("s", segment(2), token="other"),
            Write("s", TOKEN, 1),
            Write("s", TOKEN, 3, None, COMPLETED),
            forcing("s", CANCELLED, token="other"),
        ],
        ids=["repeat", "overlap", "gap", "token", "renewal", "ending", "forced"],
    )
    async def test_a_write_that_does_not_fit_changes_nothing(self, store, write):
        await fill(store, "s", [segment(0, 2)])
        before = await page_of(store, "s")
        assert await store.write([write]) == {"s": before.record}
        assert await page_of(store, "s") == before

    async def test_a_refusal_does_not_affect_the_rest_of_a_batch(self, store):
        for stream_id in "abc":
            await fill(store, stream_id)
        writes = [appending(id_, segment(int(id_ == "b"))) for id_ in ("a", "absent", "b", "c")]
        assert await store.write(writes) == {"absent": None, "b": await record_of(store, "b")}
        assert [await segments_of(store, id_) for id_ in "abc"] == [[segment(0)], [], [segment(0)]]
        assert await is_absent(store, "absent")

    async def test_a_last_segment_and_the_ending_are_one_write(self, store):
        await fill(store, "s")
        assert await store.write([appending("s", segment(0, 4), SOURCE_FAILED)]) == {}
        record = await record_of(store, "s")
        assert (record.next, record.ending, record.lapsed) == (4, SOURCE_FAILED, False)
        assert record.created_at <= record.ended_at < record.created_at + 30

    async def test_the_first_ending_wins(self, store):
        await fill(store, "s", [segment(0)], COMPLETED)
        ended = await record_of(store, "s")
        for write in (appending("s", segment(1)), Write("s", TOKEN, 1), forcing("s", CANCELLED, 5)):
            assert await store.write([write]) == {"s": ended}
        assert await record_of(store, "s") == ended

    @pytest.mark.parametrize(("seq", "expected"), [(0, 3), (3, 3), (7, 7)])
    async def test_a_forced_ending_never_lowers_next(self, store, seq, expected):
        await fill(store, "s", [segment(0, 3)])
        assert await store.write([forcing("s", CANCELLED, seq)]) == {}
        page = await page_of(store, "s")
        assert (page.record.next, page.record.ending) == (expected, CANCELLED)
        assert list(page.segments) == [segment(0, 3)]
        assert await segments_of(store, "s", 3) == []

    async def test_of_racing_appends_one_applies(self, connections):
        stores = [await connections.open() for _ in range(3)]
        await fill(stores[0], "s")
        rivals = [segment(0, count) for count in range(1, 13)]
        calls = [stores[n % 3].write([appending("s", rival)]) for n, rival in enumerate(rivals)]
        refusals = await asyncio.gather(*calls)
        winners = [rival for rival, refused in zip(rivals, refusals, strict=True) if not refused]
        assert len(winners) == 1
        assert await segments_of(stores[1], "s") == winners

    async def test_a_batch_may_be_wide(self, store):
        ids = [f"s{number}" for number in range(1000)]
        await asyncio.gather(*(fill(store, stream_id) for stream_id in ids))
        segments = [segment(0, number + 1) for number in range(1000)]
        assert await store.write(list(map(appending, ids, segments))) == {}
        pages = await store.read([(stream_id, 0) for stream_id in ids], KIB)
        assert [only for page in pages for only in page.segments] == segments

    async def test_a_cancelled_call_does_not_disturb_the_next(self, store):
        await fill(store, "s", [segment(0)])
        for turns in range(6):
            calls = [store.write([Write("s", TOKEN, 9)]), store.read([("absent", 0)], KIB)]
            tasks = [asyncio.create_task(call) for call in calls]
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert await store.write([Write("s", TOKEN, 1)]) == {}
            assert await segments_of(store, "s") == [segment(0)]


class TestReading:
    @pytest.mark.parametrize(
        ("seq", "max_bytes", "expected"),
        [
            (0, 1000, [0, 3, 6]),
            (2, 1000, [0, 3, 6]),
            (3, 1000, [3, 6]),
            (8, 1000, [6]),
            (9, 1000, []),
            (2**40, 1000, []),
            (0, 0, []),
            (0, 1, [0]),
            (0, 20, [0]),
            (0, 21, [0, 3]),
        ],
    )
    async def test_a_page_has_the_segments_asked_for(self, store, seq, max_bytes, expected):
        await fill(store, "s", [segment(start, 3) for start in (0, 3, 6)])
        assert await segments_of(store, "s", seq, max_bytes) == [segment(n, 3) for n in expected]

    async def test_each_request_gets_its_own_page_and_bytes(self, store):
        await fill(store, "s", [segment(0), segment(1), segment(2)])
        first, absent, second = await store.read([("s", 2), ("absent", 0), ("s", 0)], 40)
        assert absent is None
        assert [*first.segments, *second.segments] == [segment(2), segment(0), segment(1)]

    async def test_nothing_may_be_asked_for(self, store):
        assert await store.read([], KIB) == []
        assert await store.tallies([]) == []

    @pytest.mark.parametrize("max_stream_bytes", [100 * KIB, 1500 * KIB, 256 * MIB])
    async def test_long_interleaved_logs_match_a_model(self, store_url, max_stream_bytes):
        rng = random.Random(max_stream_bytes)
        async with Connections(store_url, max_stream_bytes=max_stream_bytes) as connections:
            writer, reader = await connections.open(), await connections.open()
            logs = {stream_id: [] for stream_id in "abc"}
            for stream_id in logs:
                await fill(writer, stream_id)
            for _ in range(200):
                writes = []
                for stream_id in rng.sample("abc", rng.randint(1, 3)):
                    log = logs[stream_id]
                    size = rng.choice([20, 20, 300, 5 * KIB, 70 * KIB, 120 * KIB])
                    log.append(segment(log[-1].end if log else 0, rng.randint(1, 4), size))
                    writes.append(appending(stream_id, log[-1]))
                    while len(log) > 1 and sum(len(kept.data) for kept in log) > max_stream_bytes:
                        del log[0]
                assert await writer.write(writes) == {}

                stream_id = writes[0].stream_id
                log = logs[stream_id]
                seq, room = rng.randint(0, log[-1].end), rng.choice([1, 64 * KIB, MIB])
                page = await page_of(rng.choice([writer, reader]), stream_id, seq, room)
                expected = []
                for kept in log:
                    if kept.end > seq and room > 0:
                        expected.append(kept)
                        room -= len(kept.data)
                assert (page.record.first, page.record.next) == (log[0].seq, log[-1].end)
                assert list(page.segments) == expected

    async def test_a_page_is_of_one_instant(self, connections):
        writer, reader = await connections.open(), await connections.open()
        segments = [segment(seq, size=20 * KIB) for seq in range(120)]
        writing = asyncio.create_task(fill(writer, "s", segments))
        while not writing.done():
            if page := await page_of(reader, "s"):
                assert list(page.segments) == segments[: page.record.next]
            await asyncio.sleep(0)
        await writing


class TestRemoving:
    async def test_a_deleted_stream_leaves_nothing_to_its_successor(self, store):
        await fill(store, "s", [segment(0, 2), segment(2)])
        await fill(store, "other", [segment(0)])
        await store.put_tallies("me", {"s": "text"})
        assert await segments_of(store, "s")
        for _ in range(2):
            await store.delete("s")
        assert await is_absent(store, "s")
        assert await store.write([appending("s", segment(3))]) == {"s": None}
        await fill(store, "s", [segment(0, 5)])
        await store.sweep()
        assert await segments_of(store, "s") == [segment(0, 5)]
        assert await store.tallies(["s"]) == [[]]
        assert await segments_of(store, "other") == [segment(0)]

    async def test_an_ended_stream_expires_and_frees_its_id(self, connect, store_url):
        store = await connect(store_url, retention=0.3)
        await fill(store, "running", [segment(0)])
        await fill(store, "s", [segment(0, 2)])
        await store.put_tallies("me", {"s": "text"})
        before_the_end = time.monotonic()
        await store.write([forcing("s", CANCELLED)])
        await eventually(lambda: is_absent(store, "s"))
        assert time.monotonic() - before_the_end >= 0.29
        assert await store.newest(5) == ["running"]
        assert await store.tallies(["s"]) == [[]]
        record = await store.create("s", "other", "", True)
        assert record == Record("other", "", record.created_at, 0, 0)
        await store.sweep()
        assert await segments_of(store, "s") == []
        assert await segments_of(store, "running") == [segment(0)]

    async def test_a_reopened_stream_does_not_expire(self, connect, store_url):
        store = await connect(store_url, retention=1)
        await fill(store, "s", [segment(0)], COMPLETED)
        await store.create("s", "other", "", True)
        await fill(store, "clock", ending=COMPLETED)
        await eventually(lambda: is_absent(store, "clock"))
        await store.sweep()
        assert await segments_of(store, "s") == [segment(0)]

    async def test_trimming_keeps_the_newest_segment(self, connect, store_url):
        store = await connect(store_url, max_stream_bytes=60)
        await fill(store, "s", [segment(seq) for seq in range(3)])
        assert (await record_of(store, "s")).first == 0
        await store.write([appending("s", segment(3))])
        assert await segments_of(store, "s") == [segment(1), segment(2), segment(3)]
        await store.write([appending("s", segment(4, 2, size=500))])
        assert await segments_of(store, "s") == [segment(4, 2, size=500)]
        assert (await record_of(store, "s")).first == 4


class TestLeases:
    """The memory store needs none: its writers live as long as their event loop."""

    async def test_a_lapsed_stream_takes_only_a_forced_ending(self, connect, shared_store_url):
        store = await connect(shared_store_url, lease=0.1)
        await fill(store, "s")
        await eventually(lambda: has_lapsed(store, "s"))
        lapsed = await record_of(store, "s")
        for write in (
            appending("s", segment(0)),
            Write("s", TOKEN, 0),
            Write("s", TOKEN, 0, None, COMPLETED),
        ):
            assert await store.write([write]) == {"s": lapsed}
        assert await store.create("s", "other", "", True) == lapsed
        assert await store.write([forcing("s", WRITER_LOST)]) == {}
        record = await record_of(store, "s")
        assert (record.ending, record.lapsed, record.next) == (WRITER_LOST, False, 0)

    async def test_every_write_renews_the_lease(self, connect, shared_store_url):
        store = await connect(shared_store_url, lease=1.5)
        for stream_id in ("appended", "renewed", "left"):
            await fill(store, stream_id)
        seq = 0
        while not await has_lapsed(store, "left"):
            await asyncio.sleep(0.02)
            writes = [appending("appended", segment(seq)), Write("renewed", TOKEN, 0)]
            assert await store.write(writes) == {}
            seq += 1

    async def test_a_lapsed_stream_expires(self, connect, shared_store_url):
        store = await connect(shared_store_url, lease=0.2, retention=0.2)
        before = time.monotonic()
        await fill(store, "s")
        await eventually(lambda: is_absent(store, "s"))
        assert time.monotonic() - before >= 0.39

    async def test_a_stream_has_its_writers_limits(self, connect, shared_store_url):
        patient = await connect(shared_store_url)
        hasty = await connect(shared_store_url, lease=0.05, retention=0.05)
        await fill(patient, "running")
        await fill(patient, "ended", [segment(0)], COMPLETED)
        await fill(hasty, "clock")
        await eventually(lambda: is_absent(hasty, "clock"))
        await hasty.sweep()
        assert not await has_lapsed(hasty, "running")
        assert await segments_of(hasty, "ended") == [segment(0)]


class TestNotes:
    async def test_each_author_has_one_note_on_a_stream(self, connections):
        one, two = await connections.open(), await connections.open()
        await fill(one, "s")
        await fill(one, "ended", ending=COMPLETED)
        await one.put_tallies("one", {"s": "old", "ended": '{"a": 1}', "absent": "lost"})
        await two.put_notes("two", {"s": "second"})
        await one.put_tallies("one", {"s": "first"})
        assert await is_absent(one, "absent")
        await fill(one, "absent")
        notes = await two.notes(["s", "absent", "ended", "never"])
        texts = [sorted(note.text for note in found) for found in notes]
        assert texts == [["first", "second"], [], ['{"a": 1}'], []]

    async def test_a_note_ages_until_it_is_replaced(self, store):
        await fill(store, "s")
        await store.put_tallies("me", {"s": "text"})
        await asyncio.sleep(0.1)
        [[old]] = await store.tallies(["s"])
        before = time.monotonic()
        await store.put_tallies("me", {"s": "text"})
        [[new]] = await store.tallies(["s"])
        assert 0.09 <= old.age < 30
        assert 0 <= new.age <= time.monotonic() - before + 0.01


class TestHints:
    @pytest.fixture
    async def hinted(self, connections, store):
        """Another connection, which watches "watched", and a way to await its hint of a change."""
        await fill(store, "watched")
        await fill(store, "unwatched")
        other = await connections.open()
        hints = connections.hints[other]
        other.watch("watched")
        await eventually(lambda: "watched" in hints)

        async def hinted(stream_id, change):
            hints.clear()
            await change
            await eventually(lambda: stream_id in hints)

        return hinted

    async def test_writes_to_a_watched_stream_are_reported(self, store, hinted):
        for seq in range(3):
            await hinted("watched", store.write([appending("watched", segment(seq))]))
        await hinted("watched", store.write([Write("watched", TOKEN, 3, None, COMPLETED)]))

    @pytest.mark.parametrize("stream_id", ["watched", "unwatched"])
    async def test_forced_endings_and_deletions_are_reported(self, store, hinted, stream_id):
        await hinted(stream_id, store.write([forcing(stream_id, CANCELLED)]))
        await hinted(stream_id, store.delete(stream_id))

    async def test_a_watch_can_be_taken_up_again(self, connections, store):
        await fill(store, "s")
        other = await connections.open()
        hints = connections.hints[other]
        for seq in range(3):
            other.watch("s")
            await eventually(lambda: "s" in hints)
            hints.clear()
            await store.write([appending("s", segment(seq))])
            await eventually(lambda: "s" in hints)
            other.unwatch("s")
            hints.clear()


def test_a_last_write_works_after_every_task_was_cancelled(shared_store_url):
    async def work(ready):
        async with Connections(shared_store_url) as connections:
            store = await connections.open()
            await fill(store, "s")
            try:
                ready.set()
                await asyncio.Event().wait()
            finally:
                await store.write([appending("s", segment(0), SOURCE_FAILED)])

    async def leave_it_running():
        ready = asyncio.Event()
        task = asyncio.create_task(work(ready))
        await ready.wait()
        return task

    async def look():
        async with Connections(shared_store_url) as connections:
            return await record_of(await connections.open(), "s")

    asyncio.run(leave_it_running())
    record = asyncio.run(look())
    assert (record.next, record.ending) == (1, SOURCE_FAILED)
