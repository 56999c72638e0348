"""Topics: one stream at a time, its keys, and what follows its ending."""

import asyncio
import json

import pytest

from midstream import InvalidField, StreamExists
from midstream.hub import Hub
from midstream.hub.interface import session_of
from midstream.sse import decode
from midstream.sse.wire import generate_key
from tests.hub.support import LEASE, Endless, Unused, body_of, collect, items
from tests.support.faults import Faults
from tests.support.waiting import eventually


async def data_of(reply):
    return [event.data for event in decode([await body_of(reply)])]


async def type_of(reply):
    return reply.status, json.loads(await body_of(reply))["error"]["type"]


async def until_free(topic):
    async def is_free():
        return await topic.current() is None

    await eventually(is_free)


async def test_one_stream_runs_at_a_time_and_a_refused_source_is_closed(hub):
    topic, refused = hub.topic("chat/1"), Unused()
    assert (await topic.current(), (await topic.reply()).status) == (None, 204)
    first = await topic.start(Endless("a"))

    with pytest.raises(StreamExists):
        await topic.start(refused)
    other = await hub.topic("chat/2").start(items("b"))

    assert refused.closed
    assert await topic.current() == first
    assert [status.stream_id for status in await hub.streams()] == [other, first]
    assert [status.stream_id for status in await hub.streams(topic="chat/1")] == [first]


async def test_on_start_precedes_the_source_of_a_stream_that_runs_and_no_other(hub):
    topic, order = hub.topic("chat"), []

    async def note(stream_id):
        await asyncio.sleep(0.01)
        order.append(stream_id)

    source = Endless("a")
    stream_id = await topic.start(source, idempotency_key="k", on_start=note)
    assert (order, source.waiting.is_set()) == ([stream_id], False)

    await topic.start(Unused(), idempotency_key="k", on_start=note)
    with pytest.raises(StreamExists):
        await topic.start(Unused(), on_start=note)
    assert order == [stream_id]


async def test_an_on_start_that_raises_fails_its_stream_and_frees_the_topic(hub):
    topic, source, ended = hub.topic("chat"), Unused(), []

    with pytest.raises(ZeroDivisionError):
        await topic.start(source, on_start=lambda _: 1 / 0, on_end=ended.append)

    await until_free(topic)
    assert source.closed
    assert [status.state for status in ended] == ["failed"]


async def test_replace_cancels_the_running_stream_and_waits_for_its_on_end(hub):
    topic, order = hub.topic("chat"), []

    async def save(status):
        await asyncio.sleep(0.05)
        order.append(status.state)

    async def second():
        order.append("second")
        yield "b"

    await topic.start(Endless("a"), on_end=save)
    stream_id = await topic.start(second(), replace=True)

    assert await collect(hub.events(stream_id)) == (["b"], None)
    assert order == ["cancelled", "second"]


@pytest.mark.parametrize("key", [None, "same"])
async def test_of_racing_starts_one_runs(new_store_url, key):
    url, runs = new_store_url(), []

    async def answer():
        runs.append(None)
        yield "a"
        await asyncio.Event().wait()

    one = Hub(url)
    other = one if url.startswith("memory") else Hub(url)
    async with one, other:
        starts = [hub.topic("t").start(answer(), idempotency_key=key) for hub in [one, other] * 10]
        results = await asyncio.gather(*starts, return_exceptions=True)
        ids = [result for result in results if isinstance(result, str)]
        await anext(one.events(ids[0]))

        assert (len(ids), len(set(ids)), len(runs)) == (20 if key else 1, 1, 1)
        assert all(isinstance(result, str | StreamExists) for result in results)
        assert len(await one.streams()) == 1


async def test_a_key_that_was_seen_returns_its_stream_also_after_later_ones(hub):
    topic, repeat = hub.topic("chat"), Unused()
    first = await topic.start(items("a"), idempotency_key="1")
    await until_free(topic)
    second = await topic.start(Endless(), idempotency_key="2")

    assert await topic.start(repeat, idempotency_key="1", replace=True) == first
    assert repeat.closed
    assert await topic.current() == second
    assert await data_of(await topic.reply(idempotency_key="1")) == ["a"]
    assert await hub.topic("other").start(items(), idempotency_key="1") != first


async def test_a_reply_names_its_stream_so_a_late_request_never_meets_the_next(hub):
    topic = hub.topic("chat")
    first = await topic.start(source := Endless("a", "b"))
    await source.waiting.wait()
    assert (await topic.reply()).headers["Midstream-Location"] == f"?midstream={first}"
    await topic.cancel()
    second = await topic.start(Endless("c"))

    await topic.cancel(first)

    assert (await data_of(await topic.reply(stream_id=first)))[:2] == ["a", "b"]
    assert (await data_of(await topic.reply(f"{first}:0")))[0] == "b"
    assert (await topic.reply(f"{first}:2")).status == 204
    assert await topic.current() == second


async def test_another_topics_stream_is_unknown_and_cannot_be_cancelled(hub):
    theirs = await hub.topic("theirs").start(Endless("private"), idempotency_key="k")
    loose = await hub.start(Endless("private"))
    mine = hub.topic("mine")

    for named in (
        {"stream_id": theirs},
        {"stream_id": loose},
        {"last_event_id": f"{theirs}:0"},
        {"last_event_id": "nonsense"},
        {"idempotency_key": "k"},
    ):
        assert await type_of(await mine.reply(**named)) == (404, "unknown_stream")
    await mine.cancel(theirs)

    assert (await hub.status(theirs)).state == "running"


async def test_a_stream_stays_current_until_its_on_end_returns(hub):
    topic, saving, saved = hub.topic("chat"), asyncio.Event(), asyncio.Event()

    async def save(status):
        saving.set()
        await saved.wait()

    first = await topic.start(items("a"), on_end=save)
    await saving.wait()
    following = asyncio.create_task(topic.start(Endless()))

    assert await topic.current() == first
    assert await data_of(await topic.reply()) == ["a"]
    await topic.cancel()
    assert not following.done()
    saved.set()
    assert await following == await topic.current()


async def test_an_on_end_that_outlasts_the_lease_keeps_the_topic(store_url):
    async with Hub(store_url, lease=LEASE) as hub:
        topic, saved = hub.topic("chat"), asyncio.Event()
        first = await topic.start(items("a"), on_end=lambda status: saved.wait())
        await collect(hub.events(first))

        for _ in range(2):
            with pytest.raises(StreamExists):
                await topic.start(items("b"))

        saved.set()
        await until_free(topic)


async def test_a_dead_writer_frees_its_topic_within_the_lease(shared_store_url):
    dying = Hub(shared_store_url, lease=0.5)
    faults = Faults(dying)
    async with Hub(shared_store_url, lease=0.5) as hub, dying:
        await dying.topic("chat").start(Endless("a"), on_end=lambda status: None)
        faults.down = True

        await until_free(hub.topic("chat"))

        assert await hub.topic("chat").start(items("b"))


async def failing():
    yield "a"
    raise RuntimeError


@pytest.mark.parametrize(
    ("source", "act", "state"),
    [
        (lambda: items("a"), None, "completed"),
        (failing, None, "failed"),
        (lambda: Endless("a"), Hub.cancel, "cancelled"),
        (lambda: Endless("a"), Hub.delete, "failed"),
        (lambda: Endless("a"), lambda hub, _: hub.close(), "failed"),
    ],
    ids=["completed", "raised", "cancelled", "deleted", "closed"],
)
async def test_on_end_runs_once_after_any_ending_and_the_sources_clean_up(hub, source, act, state):
    calls, cleaned = [], []

    async def wrapped():
        try:
            async for item in source():
                yield item
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async def on_end(status):
        await asyncio.sleep(0.01)
        calls.append((status.stream_id, status.state, status.events, bool(cleaned)))

    stream_id = await hub.start(wrapped(), on_end=on_end)
    await anext(hub.events(stream_id))
    if act:
        await act(hub, stream_id)
    await eventually(lambda: calls)
    await hub.close()

    assert calls == [(stream_id, state, 1, True)]


@pytest.mark.parametrize("source", [items, Endless])
def test_the_end_of_the_loop_does_not_interrupt_on_end(source):
    saved = []

    async def main():
        began = asyncio.Event()

        async def save(status):
            began.set()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await asyncio.Event().wait()
            saved.append(status.state)

        await Hub().topic("chat").start(source(), on_end=save)
        if source is items:
            await began.wait()

    asyncio.run(main())

    assert saved == ["completed" if source is items else "failed"]


async def test_an_on_end_that_raises_is_logged_and_frees_the_topic(hub, caplog):
    await hub.topic("chat").start(items("a"), on_end=lambda status: 1 / 0)

    await until_free(hub.topic("chat"))

    assert "ZeroDivisionError" in caplog.text


async def test_a_stream_that_nobody_reads_is_abandoned(hub):
    source = Endless("a")
    stream_id = await hub.topic("chat").start(source, abandon_after=0.05)

    await source.closed.wait()

    assert (await hub.status(stream_id)).state == "cancelled"


async def test_a_running_stream_keeps_its_keys_past_the_retention(store_url):
    async with Hub(store_url, retention=0.1, lease=LEASE) as hub:
        topic = hub.topic("chat")
        first = await topic.start(Endless("a"), idempotency_key="k")

        await asyncio.sleep(LEASE + 0.3)  # only time can show it

        assert await topic.current() == await topic.start(Unused(), idempotency_key="k") == first


async def test_a_clients_unknown_key_is_unused_and_then_barred(shared_store_url):
    async with Hub(shared_store_url) as hub:
        topic, key, late = hub.topic("chat"), generate_key(), Unused()

        for doubtful in None, 10**6:
            reply = await topic.reply(idempotency_key=key, age=doubtful)
            assert await type_of(reply) == (404, "unknown_stream")
        assert await type_of(await topic.reply(idempotency_key=key, age=0)) == (404, "key_unused")

        with pytest.raises(StreamExists):
            await topic.start(late, idempotency_key=key)
        assert late.closed


async def test_a_request_that_is_sent_again_is_not_refused_for_its_own_first_try(
    shared_store_url, monkeypatch
):
    async with Hub(shared_store_url) as slow, Hub(shared_store_url) as hub:
        topic, key, late = hub.topic("chat"), generate_key(), Unused()
        keys, own_keys = (await session_of(slow)).keys, (await session_of(hub)).keys
        bind, bound, go_on, looks = keys.bind, own_keys.bound, asyncio.Event(), []

        async def bind_the_key_late(name, *arguments):
            if name.startswith("topic-key:"):
                await go_on.wait()
            return await bind(name, *arguments)

        async def note_look(*names):
            looks.append(names)
            return await bound(*names)

        monkeypatch.setattr(keys, "bind", bind_the_key_late)
        first_try = asyncio.create_task(slow.topic("chat").start(late, idempotency_key=key))
        await eventually(topic.current)
        assert await type_of(await topic.reply(idempotency_key=key, age=0)) == (404, "key_unused")

        monkeypatch.setattr(own_keys, "bound", note_look)
        again = asyncio.create_task(topic.start(items("a"), idempotency_key=generate_key()))
        await eventually(lambda: again.done() or len(looks) > 3)
        go_on.set()

        with pytest.raises(StreamExists, match="given up"):
            await first_try
        assert await collect(hub.events(await again)) == (["a"], None)
        assert late.closed


async def test_cancelling_by_key_stops_its_stream_or_bars_it(hub):
    topic, early, running = hub.topic("chat"), generate_key(), generate_key()
    stream_id = await topic.start(Endless(), idempotency_key=running)

    await topic.cancel(idempotency_key=early)
    assert await topic.current() == stream_id
    await topic.cancel(idempotency_key=running)

    assert (await hub.status(stream_id)).state == "cancelled"
    with pytest.raises(StreamExists):
        await topic.start(Unused(), idempotency_key=early)


async def test_an_encoded_source_is_cut_anywhere_and_not_encoded_again(hub):
    source = items("event: e\ndata: é", b"\n", b"\n: ping\n\nid: 9\ndata: b\n\ndata: c")

    stream_id = await hub.topic("chat").start(source, encoded=True)

    events = [(event.event, event.data, event.id) async for event in hub.events(stream_id)]
    assert events == [
        ("e", "é", f"{stream_id}:0"),
        (None, "b", f"{stream_id}:1"),
        (None, "c", f"{stream_id}:2"),
    ]


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 513])
def test_a_name_that_cannot_be_stored_is_refused(name):
    with pytest.raises(InvalidField, match="topic's name"):
        Hub().topic(name)


async def test_an_on_end_may_start_the_next_stream(hub):
    topic, started = hub.topic("chat"), []

    async def go_on(status):
        started.append(await topic.start(Endless("b")))

    await topic.start(items("a"), on_end=go_on)

    assert await eventually(lambda: started, timeout=8) == [await topic.current()]
