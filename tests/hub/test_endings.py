import asyncio

import pytest

from midstream import StreamEnded, StreamFailed, UnknownStream
from midstream.hub import Hub, State
from midstream.sse import decode
from tests.hub.support import LEASE, Endless, collect, items, write
from tests.support.models import chat_frames, responses_frames
from tests.support.waiting import eventually


async def failing():
    yield "before"
    raise RuntimeError("a secret")


async def test_a_source_that_raises_fails_its_stream_after_its_events(hub, caplog):
    stream_id = await hub.start(failing())

    seen, error = await collect(hub.events(stream_id))

    assert seen == ["before"]
    assert isinstance(error, StreamFailed)
    assert "a secret" not in str(error)
    assert (await hub.status(stream_id)).state == "failed"
    assert "a secret" in caplog.text
    assert stream_id not in caplog.text


async def test_a_payload_that_cannot_be_encoded_fails_its_stream(hub):
    seen, error = await collect(hub.events(await hub.start(items("ok", object()))))

    assert seen == ["ok"]
    assert isinstance(error, StreamFailed)


async def test_an_exception_in_a_writers_block_fails_the_stream_and_propagates(hub):
    async def produce():
        async with hub.writer("job") as writer:
            await writer.send("before")
            raise KeyError

    with pytest.raises(KeyError):
        await produce()

    seen, error = await collect(hub.events("job"))
    assert seen == ["before"]
    assert isinstance(error, StreamFailed)


async def test_a_writer_whose_task_is_cancelled_fails_its_stream(hub):
    sent = asyncio.Event()

    async def produce():
        async with hub.writer("job") as writer:
            await writer.send("before")
            sent.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(produce())
    await sent.wait()
    task.cancel()

    seen, error = await collect(hub.events("job"))
    assert seen == ["before"]
    assert isinstance(error, StreamFailed)


async def test_cancelling_closes_the_source_and_tells_the_readers(hub):
    source = Endless("one")
    stream_id = await hub.start(source)
    reader = asyncio.create_task(collect(hub.events(stream_id)))
    await source.waiting.wait()

    await hub.cancel(stream_id)

    await source.closed.wait()
    seen, error = await reader
    assert seen == ["one"]
    assert isinstance(error, StreamFailed)
    status = await hub.status(stream_id)
    assert (status.state, status.error) == (State.CANCELLED, "The stream was cancelled.")


async def test_a_source_is_closed_even_if_it_never_ran(hub):
    class Connection:
        closed = False

        def __aiter__(self):
            return self

        async def __anext__(self):
            await asyncio.Event().wait()

        async def close(self):
            self.closed = True

    source = Connection()
    await hub.cancel(await hub.start(source))

    await eventually(lambda: source.closed)


async def test_nothing_is_written_after_a_cancellation(hub):
    async with hub.writer() as writer:
        await writer.send("kept")
        await hub.cancel(writer.stream_id)
        with pytest.raises(StreamEnded, match="cancelled"):
            await writer.send("refused")

    assert (await collect(hub.events(writer.stream_id)))[0] == ["kept"]
    assert (await hub.status(writer.stream_id)).state == "cancelled"


async def test_cancelling_a_completed_stream_changes_nothing(hub):
    stream_id = await write(hub, ["all"])

    await hub.cancel(stream_id)

    assert await collect(hub.events(stream_id)) == (["all"], None)


async def test_deleting_stops_the_source_and_the_readers(hub):
    source = Endless("one")
    stream_id = await hub.start(source)
    events = hub.events(stream_id)
    await anext(events)

    await hub.delete(stream_id)

    await source.closed.wait()
    with pytest.raises(UnknownStream):
        await anext(events)
    with pytest.raises(UnknownStream):
        await hub.cancel(stream_id)
    await hub.delete(stream_id)


async def test_a_reader_never_runs_on_into_a_new_stream_of_the_same_id(hub):
    await write(hub, ["old" * 30_000] * 5, "job", singly=True)
    events = hub.events("job")
    await anext(events)

    await hub.delete("job")
    await write(hub, ["new" * 30_000] * 5, "job", singly=True)

    seen, error = await collect(events)
    assert seen == []
    assert isinstance(error, UnknownStream)


async def test_a_silent_writer_keeps_its_lease(store_url):
    async def silent_for_longer_than_the_lease():
        await asyncio.sleep(LEASE + 0.5)
        yield "still here"

    async with Hub(store_url, lease=LEASE) as hub:
        stream_id = await hub.start(silent_for_longer_than_the_lease())

        assert await collect(hub.events(stream_id)) == (["still here"], None)


async def test_status_and_the_list_of_streams(hub):
    done = await write(hub, ["a", "b"])
    async with hub.writer() as writer:
        await writer.send("a")
        await writer.send("b")
        events = hub.events(writer.stream_id, after=0)
        await anext(events)

        running, completed = await hub.streams()
        await events.aclose()

        assert (running.stream_id, running.state) == (writer.stream_id, "running")
        assert (running.events, running.readers, running.ended_at) == (2, 1, None)
        assert [resume.after for resume in running.resumes] == [0]
        assert (await hub.status(writer.stream_id)).readers == 0
    assert (completed.stream_id, completed.state, completed.error) == (done, "completed", None)
    assert completed.created_at <= completed.ended_at


async def test_a_source_that_cancels_its_own_stream_can_clean_up(hub):
    cleaned_up = asyncio.Event()

    async def source():
        try:
            yield "a"
            await hub.cancel("s")
            yield "b"
        finally:
            await asyncio.sleep(0.01)
            cleaned_up.set()

    await hub.start(source(), stream_id="s")

    await eventually(cleaned_up.is_set)
    assert (await collect(hub.events("s")))[0] == ["a"]


async def test_a_source_that_awaits_something_cancelled_has_failed(hub, caplog):
    async def source():
        yield "a"
        work = asyncio.Future()
        work.cancel()
        await work

    _, error = await collect(hub.events(await hub.start(source())))

    assert "source failed" in str(error)
    assert "CancelledError" in caplog.text


async def test_an_answer_that_arrived_whole_is_stored_whole_though_the_hub_closes(shared_store_url):
    frames = chat_frames(["word"] * 380)
    async with Hub(shared_store_url) as hub:
        stream_id = await hub.start(source := Endless(b"".join(frames)), encoded=True)
        await asyncio.sleep(0)
        assert not source.waiting.is_set()

    async with Hub(shared_store_url) as hub:
        status = await hub.status(stream_id)
        assert (status.state, status.events) == ("completed", len(frames))


async def test_an_answer_whose_last_event_is_too_large_is_not_whole():
    first, *_, last = [event.data for event in decode(responses_frames(["x" * 2000]))]
    async with Hub(max_event_bytes=1000) as hub:
        seen, error = await collect(hub.events(await hub.start(items(first, last))))

    assert (seen, type(error)) == ([first], StreamFailed)
