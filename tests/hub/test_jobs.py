"""What a job needs: to be queued once, and a writer with `on_end` that takes encoded SSE."""

import asyncio
from contextvars import Context

import pytest

from midstream.errors import StreamEnded, StreamFailed
from tests.hub.support import collect


async def test_racing_repeats_of_a_key_queue_one_job(hub):
    topic, queued = hub.topic("chat"), []

    reserving = (topic.reserve(idempotency_key="k", enqueue=queued.append) for _ in range(5))

    assert await asyncio.gather(*reserving) == queued * 5


async def test_a_job_that_cannot_be_queued_fails_its_stream_and_frees_the_topic(hub):
    topic, queued = hub.topic("chat"), []

    async def enqueue(stream_id):
        queued.append(stream_id)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await topic.reserve(enqueue=enqueue)

    assert await topic.current() is None
    assert (await hub.status(*queued)).error == "The stream's job could not be queued."


async def test_a_writers_stream_is_current_until_its_on_end_has_returned(hub):
    topic, seen = hub.topic("chat"), []
    stream_id = await topic.reserve()

    async def on_end(status):
        to_others = await asyncio.create_task(topic.current(), context=Context())
        seen.append((status.state, status.events, to_others))

    async with hub.writer(stream_id, on_end=on_end) as writer:
        await writer.send("a")

    assert seen == [("completed", 1, stream_id)]
    assert await topic.current() is None


async def test_a_writers_on_end_follows_a_failure_and_a_stop(hub):
    ends = []

    async def job(stream_id, step):
        async with hub.writer(stream_id, on_end=ends.append) as writer:
            await step(stream_id)
            await writer.send(object())

    with pytest.raises(ValueError, match="JSON"):
        await job("failed", hub.status)
    with pytest.raises(StreamEnded):
        await job("cancelled", hub.cancel)

    assert [status.state for status in ends] == ["failed", "cancelled"]


async def test_an_encoded_writer_takes_sse_cut_anywhere(hub):
    large = "x" * 200_000
    async with hub.writer(encoded=True) as writer:
        for chunk in ["da", b"ta: a\r\n\r\ndata: b", f"\n\ndata: {large}\n\n"]:
            await writer.send(chunk)
        with pytest.raises(TypeError, match="text or bytes, not dict"):
            await writer.send({})

    assert await collect(hub.events(writer.stream_id)) == (["a", "b", large], None)


async def test_an_encoded_writer_that_stops_inside_an_answer_fails(hub):
    with pytest.raises(StreamEnded):
        async with hub.writer("s", encoded=True, kind="ai-sdk") as writer:
            await writer.send('data: {"type":"start"}\n\n')

    assert isinstance((await collect(hub.events("s")))[1], StreamFailed)
