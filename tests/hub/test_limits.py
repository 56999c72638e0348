import asyncio
import tracemalloc

import pytest

from midstream import EventsExpired, EventTooLarge, InvalidStore, StoreFull, UnknownStream
from midstream.hub import Hub
from tests.hub.support import body_of, collect, write
from tests.support.waiting import eventually

VALUES = [f"{n} {'x' * 1000}" for n in range(1000)]


async def test_dropped_events_are_reported_and_the_rest_is_served(store_url):
    async with Hub(store_url, max_stream_bytes=100_000) as hub:
        stream_id = await write(hub, VALUES)
        first = (await hub.status(stream_id)).first

        assert 900 <= first <= 930
        with pytest.raises(EventsExpired):
            await anext(hub.events(stream_id, first - 2))
        assert (await hub.reply(stream_id)).status == 410
        assert await collect(hub.events(stream_id, first - 1)) == (VALUES[first:], None)


async def test_a_size_may_be_written_as_a_float(store_url):
    sizes = {"max_stream_bytes": 1e5, "max_memory_bytes": 1e9, "max_store_bytes": 1e9}
    async with Hub(store_url, max_event_bytes=2e3, **sizes) as hub:
        status = await hub.status(await write(hub, VALUES))
        assert (status.state, status.events) == ("completed", 1000)
        assert 900 <= status.first <= 930
        with pytest.raises(EventTooLarge, match="limit of 2000 bytes"):
            await write(hub, ["x" * 2000])


async def test_a_reader_that_falls_behind_the_trimming_gets_an_error_and_no_gap(store_url):
    async with Hub(store_url, max_stream_bytes=100_000) as hub:
        async with hub.writer() as writer:
            await writer.send(VALUES[0])
            events = hub.events(writer.stream_id)
            reply = await hub.reply(writer.stream_id)
            await anext(events)
            await anext(reply.body)
            for value in VALUES[1:]:
                await writer.send(value)

        seen, error = await collect(events)
        assert seen == []
        assert isinstance(error, EventsExpired)
        assert await body_of(reply) == (
            b'event: error\ndata: {"error":{"type":"events_expired",'
            b'"message":"The events asked for are no longer kept."}}\n\n: end\n'
        )


async def test_a_stream_expires_after_its_end_but_not_while_it_runs(store_url):
    async def is_gone(stream_id):
        return (await hub.reply(stream_id)).status == 404

    async with Hub(store_url, retention=0.2) as hub, hub.writer() as running:
        await running.send("kept")
        ended = await write(hub, ["x"])

        await eventually(lambda: is_gone(ended))

        assert (await hub.status(running.stream_id)).events == 1


async def test_an_oversized_event_is_refused_and_the_stream_goes_on(store_url):
    async with Hub(store_url, max_event_bytes=1000) as hub:
        async with hub.writer() as writer:
            with pytest.raises(EventTooLarge):
                await writer.send("x" * 1000)
            await writer.send("small")

        assert await collect(hub.events(writer.stream_id)) == (["small"], None)


async def test_a_large_event_arrives_whole_and_in_bounded_parts(hub):
    large = "é" * 2_000_000
    stream_id = await write(hub, ["a", large, "b"], "s")

    chunks = [chunk async for chunk in (await hub.reply(stream_id, "s:0")).body]

    assert b"".join(chunks).decode() == f"data: {large}\nid: s:1\n\ndata: b\nid: s:2\n\n: end\n"
    assert max(map(len, chunks)) <= 256 * 1024


async def test_a_full_memory_store_drops_ended_streams_first_and_then_refuses():
    async with Hub(max_memory_bytes=500_000) as hub:
        oldest = await write(hub, VALUES[:200])
        newer = await write(hub, VALUES[:200])
        async with hub.writer() as writer:
            for value in VALUES[:250]:
                await writer.send(value)
            await writer.flush()
            with pytest.raises(UnknownStream):
                await hub.status(oldest)
            assert (await hub.status(newer)).events == 200

            for value in VALUES[250:]:
                await writer.send(value)
            status = await hub.status(writer.stream_id)
            with pytest.raises(StoreFull):
                await write(hub, ["no room"])

        assert status.events == 1000
        assert 400 < status.first < 600
        assert await write(hub, ["room again"])


async def test_twenty_readers_that_stop_reading_hold_under_ten_megabytes(store_url):
    tracemalloc.start()
    try:
        async with Hub(store_url, max_stream_bytes=1_000_000) as hub, hub.writer() as writer:
            await writer.send("first")
            stopped = [(await hub.reply(writer.stream_id)).body for _ in range(20)]
            for body in stopped:
                await anext(body)
            before, _ = tracemalloc.get_traced_memory()
            for _ in range(3000):
                await writer.send("x" * 10_000)
            await writer.flush()
            after, _ = tracemalloc.get_traced_memory()
            await asyncio.gather(*(body.aclose() for body in stopped))
    finally:
        tracemalloc.stop()

    assert after - before < 10_000_000


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_a_limit_must_be_above_zero(value):
    with pytest.raises(ValueError, match="heartbeat"):
        Hub(heartbeat=value)


@pytest.mark.parametrize("url", ["", "memory", "mysql://user:hunter2@db/x"])
def test_an_unknown_store_is_refused_without_quoting_its_url(url):
    with pytest.raises(InvalidStore, match="memory://") as raised:
        Hub(url)

    assert "hunter2" not in str(raised.value)
