"""The guarantees when the store misbehaves. Real outages are in the stores' own tests."""

import asyncio

import pytest

from midstream import InvalidStore, StoreUnavailable, StreamEnded, StreamFailed
from midstream.hub import Hub, Observer
from tests.hub.support import LEASE, Endless, body_of, collect, numbers, write
from tests.support.faults import Faults
from tests.support.waiting import eventually


async def test_a_write_whose_answer_is_lost_is_not_added_twice(store_url):
    hub = Hub(store_url)
    faults = Faults(hub)
    async with hub:
        faults.lose_answers = 1
        async with hub.writer("s") as writer:
            reader = asyncio.create_task(collect(hub.events("s")))
            for value in numbers(3):
                faults.lose_answers = 1
                await writer.send(value)
                await writer.flush()
            await writer.send("with the ending")
            faults.lose_answers = 1

        expected = [*numbers(3), "with the ending"], None
        assert await reader == await collect(hub.events("s")) == expected
        assert faults.answers_lost >= 4


async def test_no_reader_sees_an_event_before_it_is_committed(store_url):
    hub = Hub(store_url)
    faults = Faults(hub)
    async with hub, hub.writer("s") as writer:
        await writer.send("committed")
        events = hub.events("s")
        await anext(events)
        faults.down = True
        await writer.send("waiting")
        reading = asyncio.create_task(anext(events))

        await faults.refused(3)
        assert not reading.done()

        faults.down = False
        assert (await reading).data == "waiting"
        await events.aclose()


async def test_an_outage_holds_the_source_back_and_then_fails_the_stream():
    produced = 0

    async def flood():
        nonlocal produced
        while True:
            produced += 1
            yield "x" * 1000

    hub = Hub(lease=0.3)
    faults = Faults(hub)
    async with hub:
        idle = Endless("a")
        body = (await hub.reply(await hub.start(idle, stream_id="s"))).body
        await anext(body)
        await hub.start(flood())
        faults.down = True

        await idle.closed.wait()

        assert produced < 200
        assert await anext(body) == (
            b'event: error\ndata: {"error":{"type":"stream_failed","message":'
            b'"The stream\'s writer could not write to the store."}}\n\n: end\n'
        )


async def test_a_writer_whose_events_were_not_stored_is_told_on_leaving_its_block():
    hub = Hub(lease=0.2)
    faults = Faults(hub)

    async def produce():
        async with hub.writer() as writer:
            faults.down = True
            await writer.send("lost")

    async with hub:
        with pytest.raises(StreamEnded, match="could not write"):
            await produce()


async def test_a_store_that_lost_its_tail_fails_the_stream_and_reuses_no_seq():
    hub = Hub()
    faults = Faults(hub)
    async with hub:
        async with hub.writer("s") as writer:
            for value in numbers(5):
                await writer.send(value)
                await writer.flush()
            faults.lose_tail("s", keep=2)
            await writer.send("5")
            with pytest.raises(StreamEnded, match="lost"):
                await writer.flush()

        seen, error = await collect(hub.events("s"))
        assert seen == ["0", "1"]
        assert isinstance(error, StreamFailed)
        assert b"id:" not in await body_of(await hub.reply("s", "s:1"))
        assert (await body_of(await hub.reply("s", "s:4"))).endswith(b"}\nid: s:5\n\n: end\n")


async def test_an_unreachable_store_is_a_503_or_for_a_browser_an_empty_stream():
    hub = Hub()
    faults = Faults(hub)
    async with hub:
        await write(hub, ["a"], "s")
        faults.down = True

        reply, for_browser = await hub.reply("s"), await hub.reply("s", browser=True)

        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert (for_browser.status, await body_of(for_browser)) == (200, b"")
        assert for_browser.headers["Content-Type"].startswith("text/event-stream")


async def test_a_remote_reader_outlasts_a_short_outage_and_is_cut_by_a_long_one(shared_store_url):
    remote = Hub(shared_store_url, lease=LEASE)
    faults = Faults(remote)
    async with Hub(shared_store_url) as hub, remote, hub.writer("s") as writer:
        await writer.send("a")
        await writer.flush()
        events = remote.events("s")
        await anext(events)

        faults.down = True
        await writer.send("b")
        await faults.refused(1)
        faults.down = False
        assert (await anext(events)).data == "b"

        faults.down = True
        with pytest.raises(StoreUnavailable):
            await anext(events)


async def test_a_writer_cut_off_past_its_lease_is_fenced(shared_store_url):
    cut_off = Hub(shared_store_url, lease=LEASE)
    faults = Faults(cut_off)
    async with Hub(shared_store_url, lease=0.5) as hub, cut_off, cut_off.writer("s") as writer:
        await writer.send("before")
        await writer.flush()
        faults.writes_pass.clear()
        await writer.send("in flight")

        seen, error = await collect(hub.events("s"))
        faults.writes_pass.set()

        assert isinstance(error, StreamFailed)
        with pytest.raises(StreamEnded):
            await writer.flush()
        assert seen == (await collect(hub.events("s")))[0] == ["before"]


async def test_an_observer_that_raises_stops_nothing_and_is_logged_once(caplog):
    class Broken(Observer):
        def fail(self, *args, **keywords):
            raise OSError

        first_event = committed = stream_ended = reader_joined = reader_left = fail

    async with asyncio.timeout(20), Hub(observer=Broken()) as hub:
        for _ in range(2):
            assert await collect(hub.events(await write(hub, ["a"]))) == (["a"], None)

    assert len(caplog.records) == 5


async def test_background_work_goes_on_after_an_unexpected_error(shared_store_url, caplog):
    async def is_counted():
        return (await writing.status("s")).readers == 1

    async def refuse_once(*args):
        del store.put_tallies
        raise InvalidStore("the password has changed")

    writing, hub = Hub(shared_store_url, lease=2), Hub(shared_store_url, lease=2)
    async with writing, hub, writing.writer("s") as writer:
        store = (await hub._session()).store
        store.put_tallies = refuse_once
        await writer.send("a")
        events = hub.events("s")
        await anext(events)

        await eventually(is_counted)
        await events.aclose()

    assert "the password has changed" in caplog.text
