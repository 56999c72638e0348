"""Finding streams by state, topic and id, a page at a time."""

import asyncio
from itertools import combinations

from midstream.hub import Hub
from midstream.hub.interface import session_of
from midstream.sse import decode
from midstream.sse.wire import redact
from tests.hub.support import Endless, collect, items, write
from tests.support.faults import Faults
from tests.support.models import chat_frames
from tests.support.waiting import eventually


async def ids(hub, *args, **search):
    return [status.stream_id for status in await hub.streams(*args, **search)]


async def test_pages_hold_every_stream_once(hub):
    written = await asyncio.gather(*(write(hub, ["a"]) for _ in range(25)))

    listed, page = [], await hub.streams(7)
    while page:
        listed += page
        page = await hub.streams(7, before=page[-1])

    assert sorted(status.stream_id for status in listed) == sorted(written)
    assert listed == sorted(listed, key=lambda status: status.created_at, reverse=True)


async def test_each_filter_finds_a_stream_behind_newer_ones(hub):
    running, queued = await hub.topic("chat").start(Endless()), await hub.reserve()
    cut = await hub.start(items(*chat_frames(["a"])[:2]), encoded=True)
    await collect(hub.events(cut))
    for _ in range(5):
        await write(hub, ["a"])

    assert await ids(hub, 2, state="running") == await ids(hub, 2, topic="chat") == [running]
    assert await ids(hub, 2, state="queued") == [queued]
    assert await ids(hub, 2, id_prefix=redact(running)) == [running]
    assert await ids(hub, topic="chat", state="failed") == await ids(hub, topic="\0") == []
    [failed] = await hub.streams(2, state="failed")
    assert (failed.stream_id, failed.kind, failed.model) == (cut, "chat", "mock")
    assert failed.cause == "the stream stopped between events, before its end was marked"


async def test_a_dead_writers_stream_is_found_among_the_failed(shared_store_url):
    dying = Hub(shared_store_url, lease=0.2)
    faults = Faults(dying)
    async with Hub(shared_store_url) as hub, dying:
        stream_id = await dying.start(Endless())
        faults.down = True

        assert await eventually(lambda: ids(hub, state="failed")) == [stream_id]


async def test_resumes_are_counted_beyond_those_that_are_kept(hub):
    stream_id = await write(hub, ["a", "b"])
    for _ in range(60):
        await collect(hub.events(stream_id, after=0))

    status = await hub.status(stream_id)
    assert (len(status.resumes), status.resume_count) == (50, 60)


async def test_any_range_of_a_batch_is_read_whole_and_alone(hub):
    stream_id = await write(hub, ["a\n\nb", "", "c"])
    stream = await (await session_of(hub)).stream(stream_id)

    for start, stop in combinations(range(4), 2):
        data = [segment.data async for segment in stream.segments(start, stop)]
        assert [event.data for event in decode(data)] == ["a\n\nb", "", "c"][start:stop]
