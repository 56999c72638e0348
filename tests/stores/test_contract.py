"""What the hub relies on, for every store."""

import asyncio
import itertools
import random
import time
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from midstream.errors import StoreFull
from midstream.stores.contract import (
    NO_WRITER,
    Binding,
    Creation,
    Ending,
    Record,
    Search,
    Segment,
    State,
    Write,
)
from midstream.stores.limits import KIB, MIB
from tests.hub.support import LEASE
from tests.stores.connections import (
    CANCELLED,
    COMPLETED,
    FAILED,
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
        record = await store.create(Creation("s", TOKEN, "meta", "topic"))
        assert record == Record(TOKEN, "meta", record.created_at, 0, 0, topic="topic")
        assert record.created_at == pytest.approx(time.time(), abs=30)
        assert await record_of(store, "s") == record
        assert await segments_of(store, "s") == []

    @pytest.mark.parametrize("ending", [None, COMPLETED])
    @pytest.mark.parametrize("token", [TOKEN, "other", NO_WRITER])
    async def test_an_existing_stream_is_left_alone(self, store, ending, token):
        await fill(store, "s", [segment(0)], ending)
        before = await page_of(store, "s")
        assert await store.create(Creation("s", token, "other", "other", 60)) == before.record
        assert await page_of(store, "s") == before

    async def test_of_many_creators_one_wins(self, connections):
        stores = [await connections.open() for _ in range(3)]
        calls = [stores[n % 3].create(Creation("s", f"token{n}")) for n in range(30)]
        assert len(set(await asyncio.gather(*calls))) == 1

    async def test_each_stream_of_one_id_has_a_time_of_its_own(self, connections):
        stores = [await connections.open() for _ in range(2)]
        times = set()
        for store in stores * 15:
            times.add((await store.create(Creation("s", TOKEN))).created_at)
            await store.delete("s")
        assert len(times) == 30

    async def test_text_is_kept_as_it_is(self, store):
        ids = [ODD_TEXT, "a", "A", "a ", "a:1", "{a}", "}", "1", "1.0", "01", "null", "x" * 512]
        ending = Ending(State.FAILED, ODD_TEXT, ODD_TEXT + "\n", ODD_TEXT + "\n\0")
        for number, stream_id in enumerate(ids):
            await store.create(Creation(stream_id, "007", f"{ODD_TEXT}\n\0{number}", stream_id))
        writes = [appending(id_, segment(0, n + 1), ending, "007") for n, id_ in enumerate(ids)]
        assert await store.write(writes) == {}
        await store.put_tallies(ODD_TEXT, {stream_id: stream_id for stream_id in ids})
        for number, stream_id in enumerate(ids):
            record = await record_of(store, stream_id)
            assert (record.token, record.meta) == ("007", f"{ODD_TEXT}\n\0{number}")
            assert (record.next, record.ending, record.topic) == (number + 1, ending, stream_id)
            assert await ids_of(store, topic=stream_id) == [stream_id]
        assert [tally.text for (tally,) in await store.tallies(ids)] == ids
        assert sorted(await ids_of(store)) == sorted(ids)


class TestReserving:
    async def test_a_reserved_stream_waits_for_a_writer(self, store):
        record = await reserve(store, "s", meta="meta", topic="topic")
        assert record == Record(NO_WRITER, "meta", record.created_at, 0, 0, topic="topic")
        assert await reserve(store, "s", meta="other") == record
        assert await store.write([appending("s", segment(0))]) == {"s": record}

    async def test_taking_changes_only_the_token(self, connections, store):
        reserved = await reserve(store, "s", meta="meta", topic="topic")
        await store.put_tallies("me", {"s": "text"})
        other = await connections.open()
        for _ in range(2):  # as when the first answer was lost
            taken = await other.create(Creation("s", TOKEN, "other", "other"))
            assert taken == replace(reserved, token=TOKEN) == await record_of(store, "s")
        assert await store.write([forcing("s", FAILED, token=NO_WRITER)]) == {"s": taken}
        assert await other.write([appending("s", segment(0))]) == {}
        assert [tally.text for [tally] in await store.tallies(["s"])] == ["text"]

    async def test_of_many_takers_one_wins(self, connections):
        stores = [await connections.open() for _ in range(3)]
        await reserve(stores[0], "s")
        calls = [stores[n % 3].create(Creation("s", f"token{n}")) for n in range(30)]
        [record] = set(await asyncio.gather(*calls))
        assert record.state is State.RUNNING

    async def test_an_ended_reservation_cannot_be_taken(self, store):
        await reserve(store, "s")
        assert await store.write([forcing("s", CANCELLED, token=NO_WRITER)]) == {}
        record = await store.create(Creation("s", TOKEN))
        assert (record.token, record.ending) == (NO_WRITER, CANCELLED)

    async def test_a_lapsed_reservation_takes_only_a_forced_ending(self, store):
        await reserve(store, "s", wait=0.05)
        await eventually(lambda: has_lapsed(store, "s"))
        record = await store.create(Creation("s", TOKEN))
        assert (record.state, record.lapsed) == (State.QUEUED, True)
        assert await ids_of(store, state=State.QUEUED) == ["s"]
        assert await store.write([forcing("s", FAILED, token=NO_WRITER)]) == {}
        assert (await record_of(store, "s")).ending == FAILED

    async def test_a_reservation_lasts_for_its_wait_and_not_for_a_lease(self, connect, store_url):
        store = await connect(store_url, lease=0.05, retention=0.1)
        await reserve(store, "patient")
        before = time.monotonic()
        await reserve(store, "hasty", wait=0.2)
        await eventually(lambda: is_absent(store, "hasty"))
        assert time.monotonic() - before >= 0.29
        await store.sweep()
        assert not await has_lapsed(store, "patient")

    async def test_a_taken_stream_outlives_its_reservation(self, connect, store_url):
        store = await connect(store_url, retention=0.05)
        for stream_id in ("taken", "clock"):
            await reserve(store, stream_id, wait=1)
        await store.create(Creation("taken", TOKEN))
        await eventually(lambda: is_absent(store, "clock"))
        await store.sweep()
        assert await store.write([appending("taken", segment(0))]) == {}
        assert await ids_of(store, state=State.RUNNING) == ["taken"]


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
            Write("s", TOKEN, 1, meta="refused"),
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
        assert await store.write([appending("s", segment(0, 4), FAILED)]) == {}
        record = await record_of(store, "s")
        assert (record.next, record.ending, record.lapsed) == (4, FAILED, False)
        assert record.created_at <= record.ended_at < record.created_at + 30

    @pytest.mark.parametrize(
        "ending",
        [
            Ending(State.COMPLETED, cause="cause"),
            Ending(State.CANCELLED, "type", "message", logged=True),
            Ending(State.FAILED, lapsed=True),
            Ending(State.FAILED, "type", "message", "cause", logged=True, lapsed=True),
        ],
    )
    async def test_every_field_of_an_ending_is_kept(self, store, ending):
        await fill(store, "s", ending=ending)
        record = await record_of(store, "s")
        assert (record.ending, record.lapsed) == (ending, False)

    async def test_a_write_with_meta_replaces_it(self, store):
        await store.create(Creation("s", TOKEN, "first"))
        odd = f"{ODD_TEXT}\n\0."
        for write, expected in [
            (Write("s", TOKEN, 0, segment(0)), "first"),
            (Write("s", TOKEN, 1, meta=odd), odd),
            (Write("s", TOKEN, 1, segment(1), meta=""), ""),
            (Write("s", TOKEN, 0, None, FAILED, forced=True, meta="last"), "last"),
        ]:
            assert await store.write([write]) == {}
            assert (await record_of(store, "s")).meta == expected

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
        assert await store.bound([]) == []
        assert await store.bind([]) == []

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
        assert await ids_of(store, 1, state=State.RUNNING) == ["running"]
        assert await store.tallies(["s"]) == [[]]
        record = await store.create(Creation("s", "other"))
        assert record == Record("other", "", record.created_at, 0, 0)
        await store.sweep()
        assert await segments_of(store, "s") == []
        assert await segments_of(store, "running") == [segment(0)]

    async def test_trimming_keeps_the_newest_segment(self, connect, store_url):
        store = await connect(store_url, max_stream_bytes=60)
        await fill(store, "s", [segment(seq) for seq in range(3)])
        assert (await record_of(store, "s")).first == 0
        await store.write([appending("s", segment(3))])
        assert await segments_of(store, "s") == [segment(1), segment(2), segment(3)]
        await store.write([appending("s", segment(4, 2, size=500))])
        assert await segments_of(store, "s") == [segment(4, 2, size=500)]
        assert (await record_of(store, "s")).first == 4


class TestFinding:
    """A store may also list streams that have gone or changed, so the tests check the records."""

    @pytest.fixture
    async def entries(self, store):
        """Forty-five streams, three of each state in each topic, in the order of a listing."""
        kinds = itertools.product(range(3), State, ["", "chat", "chat:1"])

        async def add(number, state, topic):
            stream_id = f"{'abc'[number]}-{topic}-{state}"
            if state is State.QUEUED:
                await reserve(store, stream_id, topic=topic)
            else:
                ending = None if state is State.RUNNING else Ending(state)
                await fill(store, stream_id, ending=ending, topic=topic)
            return stream_id, await record_of(store, stream_id)

        added = await asyncio.gather(*itertools.starmap(add, kinds))
        return sorted(added, key=lambda entry: (entry[1].created_at, entry[0]), reverse=True)

    async def test_the_newest_streams_are_listed_first(self, store):
        assert await ids_of(store) == []
        for stream_id in "cadb":
            await fill(store, stream_id)
            await asyncio.sleep(0.002)  # a store's clock may count milliseconds
        assert await ids_of(store) == ["b", "d", "a", "c"]
        assert await ids_of(store, 2) == ["b", "d"]

    async def test_pages_list_each_match_once_and_in_order(self, store, entries):
        records = dict(entries)
        for state, topic, prefix in itertools.product(
            [None, *State], [None, "", "chat", "absent"], ["", "b", "b-chat:"]
        ):
            expected = [
                (record.created_at, stream_id)
                for stream_id, record in entries
                if state in (None, record.state)
                and topic in (None, record.topic)
                and stream_id.startswith(prefix)
            ]
            search = Search(4, None, state, topic, prefix)
            listed = page = await store.find(search)
            while len(page) == 4:
                page = await store.find(replace(search, before=page[-1]))
                listed = listed + page
            assert len(page) < 4
            assert [at for at in listed if state in (None, records[at[1]].state)] == expected

    async def test_a_listing_goes_on_after_a_stream_that_has_gone(self, store, entries):
        first = await store.find(Search(5))
        await store.delete(first[-1][1])
        assert await ids_of(store, 3, before=first[-1]) == [id_ for id_, _ in entries[5:8]]

    async def test_a_listing_may_begin_at_any_time(self, store, entries):
        assert await ids_of(store, 3, before=(float("inf"), "")) == await ids_of(store, 3)
        assert await ids_of(store, 3, before=(-1e300, "")) == []

    async def test_a_stream_is_found_in_each_state_that_it_takes(self, store):
        await reserve(store, "s", topic="t")
        assert await ids_of(store, state=State.QUEUED, topic="t") == ["s"]
        await store.create(Creation("s", TOKEN))
        assert await ids_of(store, state=State.RUNNING, topic="t") == ["s"]
        await store.write([forcing("s", CANCELLED)])
        assert await ids_of(store, state=State.CANCELLED, topic="t") == ["s"]

    async def test_a_prefix_is_plain_text(self, store):
        ids = ["a%b", "a_b", "a*b", "a?b", "a[b]", "a\\b", "a.b", "aab", "Aab", "aé", "a😀", "b"]
        for stream_id in ids:
            await fill(store, stream_id)
        for prefix in {stream_id[:length] for stream_id in ids for length in (1, 2, 9)}:
            expected = [stream_id for stream_id in ids if stream_id.startswith(prefix)]
            assert sorted(await ids_of(store, id_prefix=prefix)) == sorted(expected)


class TestKeys:
    @pytest.mark.parametrize(
        ("before", "expected", "value", "after"),
        [
            (None, None, "a", "a"),
            (None, "a", "b", None),
            (None, "a", None, None),
            (None, "", "b", None),
            ("a", None, "b", "a"),
            ("a", None, "a", "a"),
            ("a", "a", "b", "b"),
            ("a", "b", "c", "a"),
            ("a", "a", None, None),
            ("a", "b", None, "a"),
            ("a", None, None, "a"),
            ("", None, "b", ""),
            (ODD_TEXT, ODD_TEXT, "", ""),
        ],
    )
    async def test_a_name_is_bound_if_it_is_as_expected(
        self, store, before, expected, value, after
    ):
        assert await store.bind([Binding("name", None, before, 60)]) == [before]
        assert await store.bind([Binding("name", expected, value, 60)]) == [after]
        assert await store.bound(["name", "Name", "name"]) == [after, None, after]

    async def test_each_binding_of_a_call_stands_alone(self, store):
        names = ["k" * 100, "a:b c", "'\"\\%", *map(str, range(200))]
        await store.bind([Binding("a:b c", None, "old", 60)])
        expected = ["old" if name == "a:b c" else name for name in names]
        assert await store.bind([Binding(name, None, name, 60) for name in names]) == expected
        assert await store.bound(names) == expected

    @pytest.mark.parametrize("before", [None, "old"])
    async def test_of_racing_bindings_one_wins(self, connections, before):
        stores = [await connections.open() for _ in range(3)]
        names = ["one", "two"]
        await stores[0].bind([Binding(name, None, before, 60) for name in names])
        calls = [
            stores[n % 3].bind([Binding(name, before, f"s{n}", 60) for name in order])
            for n, order in enumerate([names, names[::-1]] * 15)
        ]
        results = await asyncio.gather(*calls)
        winners = await stores[1].bound(names)
        assert before not in winners
        assert results == [winners, winners[::-1]] * 15

    async def test_a_key_expires_unless_it_is_renewed(self, store):
        before = time.monotonic()
        await store.bind([Binding(name, None, "a", 0.5) for name in ("renewed", "left")])
        await store.bind([Binding("renewed", None, "a", 60), Binding("left", None, "b", 60)])

        async def has_expired():
            return await store.bound(["left"]) != ["a"]

        await eventually(has_expired)
        assert time.monotonic() - before >= 0.49
        assert await store.bind([Binding("left", "a", "c", 60)]) != ["c"]
        await store.sweep()
        assert await store.bound(["renewed"]) == ["a"]

    async def test_an_expired_name_can_be_bound_again(self, store):
        await store.bind([Binding("name", None, "a", 0.01)])

        async def is_rebound():
            return await store.bind([Binding("name", None, "b", 60)]) == ["b"]

        await eventually(is_rebound)
        await store.sweep()
        assert await store.bound(["name"]) == ["b"]

    async def test_keys_and_streams_are_apart(self, store):
        await fill(store, "s")
        await store.bind([Binding("s", None, "s", 60)])
        assert await ids_of(store) == ["s"]
        await store.delete("s")
        await store.sweep()
        assert await store.bound(["s"]) == ["s"]

    async def test_a_new_store_does_not_vouch_for_the_distant_past(self, store):
        assert 0 <= await store.intact_for() < 3600

    async def test_a_shared_store_vouches_for_longer_as_it_runs(self, connect, shared_store_url):
        store = await connect(shared_store_url)
        await store.bind([Binding("name", None, "a", 60)])

        async def has_been_intact():
            await store.sweep()
            return await store.intact_for() >= 0.1

        await eventually(has_been_intact)


class TestSize:
    """A store counts its size in its own way, and may learn it only when it sweeps."""

    LIMIT = 4 * MIB
    DATA = random.Random(0).randbytes(128 * KIB)

    @pytest.fixture
    async def store(self, connect, store_url):
        return await connect(store_url, max_store_bytes=self.LIMIT, max_memory_bytes=self.LIMIT)

    async def grow(self, store, stream_id, count):
        await fill(store, stream_id)
        for seq in range(count):
            assert (
                await store.write([appending(stream_id, Segment(seq, seq + 1, self.DATA, 1))]) == {}
            )
            await store.sweep()

    async def kept_bytes(self, store, stream_ids):
        pages = await store.read([(stream_id, 0) for stream_id in stream_ids], 64 * MIB)
        return sum(len(kept.data) for page in pages if page for kept in page.segments)

    async def test_the_streams_that_ended_first_make_room(self, store):
        await store.bind([Binding("name", None, "s0", 60)])
        await reserve(store, "queued")
        await self.grow(store, "running", 2)
        await self.grow(store, "ended last", 2)
        ids = [f"s{number}" for number in range(30)]
        for stream_id in ids:
            await self.grow(store, stream_id, 2)
            await store.write([forcing(stream_id, COMPLETED)])
            if stream_id == "s27":
                await store.write([forcing("ended last", COMPLETED)])
        kept = [stream_id for stream_id in ids if await record_of(store, stream_id)]
        assert kept == ids[-len(kept) :]
        assert self.LIMIT / 3 < await self.kept_bytes(store, ids) < self.LIMIT
        for stream_id in (*kept, "running", "ended last"):
            assert len(await segments_of(store, stream_id)) == 2
        assert await record_of(store, "queued")
        assert await store.bound(["name"]) == ["s0"]

    async def test_running_streams_that_fill_it_go_on_but_none_is_added(self, store):
        await self.grow(store, "s", 64)
        page = await page_of(store, "s")
        assert [kept.seq for kept in page.segments] == list(range(page.record.first, 64))
        assert self.LIMIT / 3 < await self.kept_bytes(store, ["s"]) < self.LIMIT * 1.25
        with pytest.raises(StoreFull):
            await store.create(Creation("new", TOKEN))
        assert await is_absent(store, "new")
        assert await store.create(Creation("s", TOKEN)) == page.record

        assert await store.write([Write("s", TOKEN, 64, None, COMPLETED)]) == {}
        await store.sweep()
        await fill(store, "new", [segment(0)])

    async def test_keys_count_and_are_never_dropped(self, store):
        names = []

        async def bind_until_full():
            while len(names) * 300 < 2 * self.LIMIT:
                more = [f"{len(names) + number:0100}" for number in range(500)]
                await store.bind([Binding(name, None, name * 2, 60) for name in more])
                names.extend(more)
                await store.sweep()

        with pytest.raises(StoreFull):
            await bind_until_full()
        assert await store.bound(names) == [name * 2 for name in names]
        assert await store.bind([Binding(names[0], names[0] * 2, "new", 60)]) == ["new"]
        assert await store.bind([Binding(names[0], "new", None)]) == [None]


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
        assert await store.create(Creation("s", "other")) == lapsed
        assert await store.write([forcing("s", FAILED)]) == {}
        record = await record_of(store, "s")
        assert (record.ending, record.lapsed, record.next) == (FAILED, False, 0)

    async def test_every_write_renews_the_lease(self, connect, shared_store_url):
        store = await connect(shared_store_url, lease=LEASE)
        for stream_id in ("appended", "renewed", "left"):
            await fill(store, stream_id)
        seq = 0
        while not await has_lapsed(store, "left"):
            await asyncio.sleep(0.02)
            writes = [appending("appended", segment(seq)), Write("renewed", TOKEN, 0)]
            assert await store.write(writes) == {}
            seq += 1

    async def test_a_taken_stream_has_its_writers_lease(self, connect, shared_store_url):
        await reserve(await connect(shared_store_url), "s", wait=600)
        store = await connect(shared_store_url, lease=0.05)
        await store.create(Creation("s", TOKEN))
        await eventually(lambda: has_lapsed(store, "s"))
        assert await ids_of(store, state=State.RUNNING) == ["s"]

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


class TestTallies:
    async def test_each_process_has_one_tally_on_a_stream(self, connections):
        one, two = await connections.open(), await connections.open()
        await fill(one, "s")
        await fill(one, "ended", ending=COMPLETED)
        await one.put_tallies("one", {"s": "old", "ended": '{"a": 1}', "absent": "lost"})
        await two.put_tallies("two", {"s": "second"})
        await one.put_tallies("one", {"s": "first"})
        assert await is_absent(one, "absent")
        await fill(one, "absent")
        tallies = await two.tallies(["s", "absent", "ended", "never"])
        texts = [sorted(tally.text for tally in found) for found in tallies]
        assert texts == [["first", "second"], [], ['{"a": 1}'], []]

    async def test_a_tally_ages_until_it_is_replaced(self, store):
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

    async def test_the_taking_of_a_watched_stream_is_reported(self, connections, store):
        await reserve(store, "s")
        other = await connections.open()
        hints = connections.hints[other]
        other.watch("s")
        await eventually(lambda: "s" in hints)
        hints.clear()
        await store.create(Creation("s", TOKEN))
        await eventually(lambda: "s" in hints)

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
                await store.write([appending("s", segment(0), FAILED)])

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
    assert (record.next, record.ending) == (1, FAILED)
