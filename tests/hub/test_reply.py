import json

import pytest

from midstream import ReaderStalled
from midstream.hub import Hub
from midstream.sse import decode_event
from tests.hub.support import body_of, collect, write
from tests.support.waiting import eventually

CANCELLED = (
    b'event: error\ndata: {"error":{"type":"stream_cancelled",'
    b'"message":"The stream was cancelled."}}\nid: s:1\n\n: end\n'
)


async def test_a_reply_has_the_frames_and_the_end_mark(hub):
    await write(hub, ["a", "b"], "s")

    reply = await hub.reply("s")

    assert reply.status == 200
    assert reply.headers == {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",
        "Midstream-Heartbeat": "15",
    }
    assert await body_of(reply) == b"data: a\nid: s:0\n\ndata: b\nid: s:1\n\n: end\n"
    assert await body_of(await hub.reply("s", "s:0")) == b"data: b\nid: s:1\n\n: end\n"


async def test_an_ended_stream_with_nothing_left_is_a_204(hub):
    await write(hub, ["a"], "s")
    await write(hub, [], "empty")

    for reply in await hub.reply("s", "s:0"), await hub.reply("empty"):
        assert (reply.status, await body_of(reply)) == (204, b"")


async def test_the_error_of_a_cancelled_stream_is_an_event_with_the_next_id(hub):
    async with hub.writer("s") as writer:
        await writer.send("a")
        await hub.cancel("s")

    assert await body_of(await hub.reply("s")) == b"data: a\nid: s:0\n\n" + CANCELLED
    assert await body_of(await hub.reply("s", "s:0")) == CANCELLED
    assert (await hub.reply("s", "s:1")).status == 204
    assert (await hub.reply("s", "s:2")).status == 400


@pytest.mark.parametrize(
    ("stream_id", "last_event_id", "status", "kind"),
    [
        ("other", None, 404, "unknown_stream"),
        ("s", "s:1", 400, "invalid_event_id"),
        ("s", "s:" + "9" * 80, 400, "invalid_event_id"),
        ("s", "other:0", 400, "invalid_event_id"),
        ("s", "nonsense", 400, "invalid_event_id"),
    ],
)
async def test_a_refusal_says_why_in_json(hub, stream_id, last_event_id, status, kind):
    await write(hub, ["a"], "s")

    reply = await hub.reply(stream_id, last_event_id)

    assert reply.status == status
    assert reply.headers == {"Cache-Control": "no-store", "Content-Type": "application/json"}
    assert json.loads(await body_of(reply))["error"]["type"] == kind


async def test_silence_brings_heartbeats_without_a_blank_line():
    async with Hub(heartbeat=0.01) as hub:
        async with hub.writer("s") as writer:
            body = (await hub.reply("s")).body
            assert [await anext(body) for _ in range(3)] == [b": keep-alive\n"] * 3
            await writer.send("a")

        assert b"".join([chunk async for chunk in body]) == b"data: a\nid: s:0\n\n: end\n"


async def test_a_reader_that_accepts_nothing_is_let_go():
    async def has_no_reader():
        return (await hub.status("s")).readers == 0

    async with Hub(stall_timeout=0.05) as hub, hub.writer("s") as writer:
        await writer.send("a")
        body = (await hub.reply("s")).body
        await anext(body)

        await eventually(has_no_reader)

        assert json.loads(decode_event(await anext(body)).data)["error"]["type"] == "reader_dropped"
        with pytest.raises(ReaderStalled):
            await anext(body)


async def test_waiting_for_the_writer_is_not_stalling():
    async with Hub(stall_timeout=0.01, heartbeat=0.2) as hub, hub.writer("s"):
        body = (await hub.reply("s")).body

        assert [await anext(body), await anext(body)] == [b": keep-alive\n"] * 2
        await body.aclose()


async def test_a_body_that_is_never_read_is_no_reader(hub):
    async with hub.writer("s"):
        await hub.reply("s")

        assert (await hub.status("s")).readers == 0


async def test_a_late_reply_to_a_deleted_stream_leaves_the_next_of_that_id_alone(shared_store_url):
    async with Hub(shared_store_url) as writing, Hub(shared_store_url) as hub:
        async with writing.writer("s"):
            late = await hub.reply("s")
        await writing.delete("s")
        async with writing.writer("s") as writer:
            await writer.send("a")
            events = hub.events("s")
            await anext(events)

            assert b"unknown_stream" in await body_of(late)
            await writer.send("b")

        assert await collect(events) == (["b"], None)
