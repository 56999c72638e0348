"""The guarantees across real processes, which are killed, paused and restarted."""

import asyncio
import random
import time

import pytest

from midstream.errors import StreamFailed, UnknownStream
from midstream.hub import Hub
from tests.stores.connections import blocks_writes
from tests.stores.hub_process import hub_process
from tests.stores.readers import Reading, begin, stored
from tests.support.waiting import eventually

LEASE = 1.5  # as short as a live process can keep up on a loaded machine


async def test_a_stream_is_read_elsewhere_live_ended_and_after_restarts(shared_store_url):
    async with hub_process(shared_store_url) as writer, hub_process(shared_store_url) as reader:
        writer.tell("write", "s", 0.002)
        await writer.says("started", "s")
        reader.tell("read", "s")
        await reader.says("event", "s", "s:20")
        await reader.kill()
        before = reader.said("event", "s")

        async with hub_process(shared_store_url) as successor:
            successor.tell("read", "s", len(before) - 1)
            await successor.says("event", "s", f"s:{len(before) + 20}")
            writer.tell("finish")
            await successor.says("completed", "s")
            await successor.stop()
        await writer.stop()

    async with Hub(shared_store_url) as hub:
        assert await stored(hub, "s") == (before + successor.said("event", "s"), None)


async def test_a_writer_that_shuts_down_fails_its_streams_at_once(shared_store_url):
    async with Hub(shared_store_url) as hub, hub_process(shared_store_url, lease=600) as writer:
        reading = await begin(hub, writer, "s")
        await writer.stop()
        assert "shut down" in str(await reading)
        assert (await stored(hub, "s"))[0] == reading.events


async def test_what_any_reader_saw_survives_a_kill_at_any_moment(shared_store_url):
    rng = random.Random(4)
    seen = {}
    async with Hub(shared_store_url, lease=LEASE) as hub:
        for life in range(6):
            async with hub_process(shared_store_url, lease=LEASE) as writer:
                readings = {}
                # A reader beside the writer is the first to see an event, and dies with it.
                for name, pause in [("tokens", 0.003), ("burst", 0.0002)]:
                    stream_id = f"{name}{life}"
                    readings[stream_id] = await begin(hub, writer, stream_id, pause)
                    writer.tell("read", stream_id)
                    await writer.says("event", stream_id)
                await asyncio.sleep(rng.uniform(0, 0.2))
                await writer.kill()
            seen |= {id_: (reading, writer.said("event", id_)) for id_, reading in readings.items()}
        for reading, _ in seen.values():
            assert isinstance(await reading, StreamFailed)

    async with Hub(shared_store_url) as hub:
        for stream_id, (reading, beside_the_writer) in seen.items():
            events, error = await stored(hub, stream_id)
            assert "stopped responding" in str(error)
            assert reading.events == events
            assert beside_the_writer == events[: len(beside_the_writer)]


async def test_by_default_readers_learn_of_a_kill_within_15_seconds(tmp_path):
    url = f"sqlite:///{tmp_path}/streams.db"
    async with Hub(url) as hub, hub_process(url) as writer:
        reading = await begin(hub, writer, "s")
        await writer.kill()
        killed_at = time.monotonic()
        assert isinstance(await reading, StreamFailed)
        assert time.monotonic() - killed_at < 15


@pytest.mark.parametrize("noticed", [True, False], ids=["with a reader", "unnoticed"])
async def test_a_writer_paused_past_its_lease_adds_nothing(shared_store_url, noticed):
    url = shared_store_url
    # With a long lease, a hub looks too seldom to find that the writer's has lapsed.
    hub = Hub(url, lease=LEASE if noticed else 600)
    async with hub, hub_process(url, lease=LEASE) as writer:
        reading = await begin(hub, writer, "s", pause=0.02)
        writer.pause()
        while blocks_writes(url):
            writer.resume()
            await asyncio.sleep(0.007)
            writer.pause()
        if noticed:
            assert isinstance(await reading, StreamFailed)
        else:
            await asyncio.sleep(LEASE + 0.1)
        before = list(reading.events)
        writer.resume()
        await writer.says("closed", "s")
        await writer.stop()
        assert isinstance(await reading, StreamFailed)
        events, error = await stored(hub, "s")
        assert events == before == reading.events
        assert "stopped responding" in str(error)


@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_a_source_is_closed_from_elsewhere_within_a_second(shared_store_url, action):
    async with Hub(shared_store_url) as hub, hub_process(shared_store_url) as writer:
        # The silent source is not stopped by a write of its own being refused.
        for stream_id, pause in [("busy", 0.002), ("silent", 600)]:
            reading = await begin(hub, writer, stream_id, pause)
            await getattr(hub, action)(stream_id)
            done_at = time.time()
            (closed_at,) = await writer.says("closed", stream_id)
            assert closed_at - done_at < 1
            if action == "delete":
                assert isinstance(await reading, UnknownStream)
            else:
                assert "cancelled" in str(await reading)
                assert (await stored(hub, stream_id))[0] == reading.events


async def test_readers_are_counted_in_every_process_while_it_lives(shared_store_url):
    url = shared_store_url

    async def readers_become(count):
        async def counted():
            return (await hub.status("s")).readers == count

        await eventually(counted)

    async with (
        Hub(url) as producer,
        producer.writer("s") as writer,
        Hub(url, lease=LEASE) as hub,
        hub_process(url, lease=LEASE) as polite,
        hub_process(url, lease=LEASE) as doomed,
    ):
        await writer.send("first")
        await writer.flush()
        here = Reading(hub, "s")
        polite.tell("read", "s")
        doomed.tell("read", "s")
        doomed.tell("read", "s", 0)
        await readers_become(4)
        await polite.stop()
        await readers_become(3)
        await doomed.kill()
        await readers_become(1)
        assert [resume.after for resume in (await hub.status("s")).resumes] == [0]
        await hub.cancel("s")
        await here
        await readers_become(0)
