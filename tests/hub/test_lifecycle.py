import asyncio

import pytest

from midstream import StoreUnavailable, StreamFailed
from midstream.hub import Hub, Observer
from tests.hub.support import Endless, collect, write
from tests.support.waiting import eventually


def test_a_hub_opens_itself_under_one_loop_after_another(store_url):
    hub = Hub(store_url)

    stream_id = asyncio.run(write(hub, ["kept"]))

    assert asyncio.run(collect(hub.events(stream_id))) == (["kept"], None)


def test_the_end_of_the_loop_fails_running_streams_at_once(store_url):
    hub = Hub(store_url, lease=600)

    async def begin():
        source = Endless("a")
        await hub.start(source, stream_id="s")
        await source.waiting.wait()

    asyncio.run(begin())

    seen, error = asyncio.run(collect(hub.events("s")))
    assert seen == ["a"]
    assert "shut down" in str(error)


async def test_two_threads_share_a_hub(hub):
    source = Endless("a")
    stream_id = await hub.start(source)

    async def read_and_cancel():
        events = hub.events(stream_id)
        first = await anext(events)
        await hub.cancel(stream_id)
        return first.data, await collect(events)

    first, (rest, error) = await asyncio.to_thread(asyncio.run, read_and_cancel())

    assert (first, rest) == ("a", [])
    assert isinstance(error, StreamFailed)
    await source.closed.wait()


async def test_closing_lets_streams_finish_within_the_grace_and_takes_no_new_ones(hub):
    closing_began = asyncio.Event()

    async def finishes():
        await closing_began.wait()
        yield "in time"

    async def has_reader():
        return (await hub.status(stream_id)).readers

    stream_id = await hub.start(finishes())
    reader = asyncio.create_task(collect(hub.events(stream_id)))
    await eventually(has_reader)
    closing = asyncio.create_task(hub.close(grace=60))
    await asyncio.sleep(0)
    with pytest.raises(StoreUnavailable, match="closing"):
        await write(hub, ["too late"])
    closing_began.set()

    await closing
    assert await reader == (["in time"], None)


async def test_closing_fails_the_rest_and_leaves_no_task(store_url):
    before = asyncio.all_tasks()
    async with Hub(store_url) as hub:
        source = Endless("a")
        events = hub.events(await hub.start(source))
        await anext(events)
        reader = asyncio.create_task(collect(events))

    assert source.closed.is_set()
    assert "shut down" in str((await reader)[1])
    assert asyncio.all_tasks() == before


async def test_closing_cuts_off_the_readers_of_other_processes_streams(shared_store_url):
    async with Hub(shared_store_url) as writing, writing.writer("s") as writer:
        await writer.send("a")
        await writer.flush()
        async with Hub(shared_store_url) as hub:
            events = hub.events("s")
            await anext(events)
            reader = asyncio.create_task(collect(events))

        assert isinstance((await reader)[1], StoreUnavailable)
        assert (await writing.status("s")).state == "running"


async def test_readers_are_counted_across_hubs(shared_store_url):
    async def readers_are(count):
        return (await hub.status("s")).readers == count

    hub, other = Hub(shared_store_url), Hub(shared_store_url)
    async with hub, other, hub.writer("s") as writer:
        await writer.send("a")
        await writer.flush()
        readers = [hub.events("s"), other.events("s"), other.events("s")]
        for events in readers:
            await anext(events)
        await eventually(lambda: readers_are(3))
        for events in readers:
            await events.aclose()
        await eventually(lambda: readers_are(0))


async def test_an_observer_is_told_what_happens():
    class Recorder(Observer):
        def __init__(self):
            self.calls = []

        def first_event(self, seconds):
            self.calls.append(("first", seconds >= 0))

        def committed(self, events, size, seconds):
            self.calls.append(("committed", events, size))

        def stream_ended(self, state):
            self.calls.append(("ended", state))

        def reader_joined(self, resumed):
            self.calls.append(("joined", resumed))

        def reader_left(self):
            self.calls.append(("left",))

    observer = Recorder()
    async with Hub(observer=observer) as hub:
        await write(hub, ["a", "b"], "s")
        await collect(hub.events("s", after=0))

    assert observer.calls == [
        ("first", True),
        ("ended", "completed"),
        ("committed", 2, 2 * len("id: s:0\ndata: a\n\n")),
        ("joined", True),
        ("left",),
    ]


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("encoded", [False, True])
async def test_a_wait_for_a_commit_can_be_cancelled_without_a_warning(hub, encoded):
    """Compiled code would cancel what it awaits in a way that Python 3.12 has deprecated."""
    async with hub.writer(encoded=encoded) as writer:
        # So long a comment makes an encoded writer pause.
        sending = asyncio.create_task(writer.send(f": {'x' * 200_000}\n\n"))
        await asyncio.sleep(0)
        sending.cancel()
        await asyncio.wait([sending])

    assert sending.cancelled()
