"""Streams that wait for their writer, and starts that do not get theirs."""

import asyncio

import pytest

from midstream import StreamExists, StreamFailed, UnknownStream
from midstream.hub import Hub, Observer
from tests.hub.support import Endless, Unused, body_of, collect, items
from tests.support.faults import Faults
from tests.support.waiting import eventually


class Endings(Observer):
    def __init__(self):
        self.states = []

    def stream_ended(self, state):
        self.states.append(state)


async def test_readers_wait_with_heartbeats_until_a_writer_elsewhere_takes_it(new_store_url):
    url = new_store_url()
    web = Hub(url, heartbeat=0.01)
    worker = web if url.startswith("memory") else Hub(url)
    async with web, worker:
        stream_id = await web.reserve()
        body = (await web.reply(stream_id)).body
        assert (await web.status(stream_id)).state == "queued"
        assert await anext(body) == b": keep-alive\n"

        await worker.start(items("a"), stream_id=stream_id)

        rest = b"".join([chunk async for chunk in body]).replace(b": keep-alive\n", b"")
        assert rest == f"data: a\nid: {stream_id}:0\n\n: end\n".encode()


async def test_it_is_taken_once_and_reserved_once(hub):
    await hub.reserve("job")
    with pytest.raises(StreamExists):
        await hub.reserve("job")

    starts = [hub.start(Endless("a"), stream_id="job") for _ in range(5)]
    results = await asyncio.gather(*starts, return_exceptions=True)

    assert sorted(type(result).__name__ for result in results) == [*["StreamExists"] * 4, "str"]


async def test_one_that_nobody_takes_in_time_fails(store_url):
    async with Hub(store_url, lease=0.4) as hub:
        stream_id = await hub.reserve(timeout=0.05)

        _, error = await collect(hub.events(stream_id))

        assert isinstance(error, StreamFailed)
        assert "did not start in time" in str(error)
        with pytest.raises(StreamExists):
            await hub.start(items("late"), stream_id=stream_id)


async def test_a_cancelled_one_cannot_be_taken_and_is_counted(store_url):
    async with Hub(store_url, observer=(endings := Endings())) as hub:
        stream_id, source = await hub.reserve(kind="ai-sdk"), Unused()

        await hub.cancel(stream_id)

        assert b'"type":"abort"' in await body_of(await hub.reply(stream_id))
        with pytest.raises(StreamExists):
            await hub.start(source, stream_id=stream_id)
        assert source.closed
        assert endings.states == ["cancelled"]


async def test_a_topics_reservation_is_current_and_its_taker_has_on_end(hub):
    topic, saving, saved = hub.topic("chat"), asyncio.Event(), asyncio.Event()
    stream_id = await topic.reserve(idempotency_key="k")
    assert await topic.current() == await topic.reserve(idempotency_key="k") == stream_id
    with pytest.raises(StreamExists):
        await topic.reserve()

    async def save(status):
        saving.set()
        await saved.wait()

    await hub.start(items("a"), stream_id=stream_id, on_end=save)
    await saving.wait()

    assert await topic.current() == stream_id
    saved.set()
    assert await topic.reserve() != stream_id


async def test_a_start_that_is_cancelled_leaves_its_id_free_and_its_source_closed(hub):
    for turns in range(12):
        source = Unused()
        starting = asyncio.create_task(hub.start(source, stream_id=f"s{turns}"))
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        if not starting.cancel():
            break
        await asyncio.wait([starting])

        assert source.closed
        with pytest.raises(UnknownStream):
            await hub.status(f"s{turns}")
        await hub.start(items("a"), stream_id=f"s{turns}")
    assert turns > 1


async def test_a_writer_whose_own_lease_lapses_is_counted_once(shared_store_url):
    hub = Hub(shared_store_url, lease=0.3, observer=(endings := Endings()))
    faults = Faults(hub)
    async with hub:
        source = Endless("a")
        await hub.start(source)
        await source.waiting.wait()
        faults.writes_pass.clear()

        await asyncio.sleep(0.6)  # only time can make a lease run out
        faults.writes_pass.set()

        await eventually(lambda: endings.states)
        await source.closed.wait()
    assert endings.states == ["failed"]
