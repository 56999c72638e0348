"""A busy hub gathers events between commits, and nobody who waits for one is kept by that."""

import asyncio

import pytest

from midstream.hub import Hub
from midstream.stores.memory import MemoryStore
from tests.hub.support import body_of, write


@pytest.fixture
async def hub(monkeypatch):
    """A hub whose window is so long that waiting it out would fail the test."""
    monkeypatch.setattr(MemoryStore, "batch_window", 600)
    async with asyncio.timeout(30), Hub(lease=600) as hub:
        yield hub


async def test_a_lone_stream_is_not_held_for_the_window(hub):
    async with hub.writer() as writer:
        events = hub.events(writer.stream_id)
        for value in "abcde":
            reading = asyncio.create_task(anext(events))
            await asyncio.sleep(0.001)
            await writer.send(value)
            assert (await reading).data == value
        await events.aclose()


async def test_a_busy_hub_gathers_events_until_a_writer_flushes(hub):
    async with hub.writer() as first, hub.writer() as second:
        events = hub.events(first.stream_id)
        await first.send("a")
        await second.send("a")
        assert (await anext(events)).data == "a"

        reading = asyncio.create_task(anext(events))
        await first.send("b")
        await asyncio.sleep(0.02)
        assert not reading.done()

        await first.flush()
        assert (await reading).data == "b"
        await events.aclose()


@pytest.mark.parametrize("encoded", [False, True])
async def test_a_send_does_not_wait_for_its_commit(hub, encoded):
    async with hub.writer(encoded=encoded) as writer:
        gave_way = []
        asyncio.get_running_loop().call_soon(gave_way.append, True)
        await writer.send("data: a\n\n")
        assert gave_way == []


async def test_a_stream_id_with_percent_signs_is_written_as_it_is(hub):
    reply = await hub.reply(await write(hub, ["%s"], "100%d%"))

    assert await body_of(reply) == b"data: %s\nid: 100%d%:0\n\n: end\n"


async def test_an_encoded_source_that_never_waits_is_held_back_by_its_store():
    produced, at_first_event = 0, None

    async def source():
        nonlocal produced
        while (produced := produced + 1) < 5000:
            yield b"data: %01000d\n\n" % produced

    async with Hub() as hub:
        async for _ in hub.events(await hub.start(source(), encoded=True)):
            at_first_event = at_first_event or produced
    assert at_first_event < 1000
