"""The Redis store's keys and format."""

import asyncio
import struct
import time

import pytest

from midstream import (
    EventsExpired,
    InvalidStore,
    StreamEnded,
    StreamFailed,
    UnknownStream,
)
from midstream.hub import Hub
from midstream.sse import Event
from tests.hub.support import LEASE
from tests.stores.redis_streams import (
    Reading,
    complete,
    count_to,
    count_until,
    go_on,
    round_trip,
    send_each,
)
from tests.support.waiting import eventually


def keys(server):
    return sorted(key.decode() for key in server.command("KEYS", "*"))


async def test_prefixes_keep_streams_apart_whatever_their_characters(server):
    names = [("a", "b"), ("a:{b}", "b"), ("a", "b}:{b"), ("a", "{"), ("a", "%7B"), ("é", "all")]
    for prefix, stream_id in names:
        async with Hub(f"{server.url}?prefix={prefix}") as hub, hub.writer(stream_id) as writer:
            await writer.send(prefix + stream_id)
    for prefix, stream_id in names:
        async with Hub(f"{server.url}?prefix={prefix}") as hub:
            assert [event.data async for event in hub.events(stream_id)] == [prefix + stream_id]
            listed = {status.stream_id for status in await hub.streams()}
            assert listed == {name for owner, name in names if owner == prefix}


async def test_every_key_expires(server):
    async with Hub(server.url, lease=LEASE, retention=LEASE) as hub:
        await round_trip(hub)
        async with hub.writer() as writer:
            await send_each(writer, range(3))
            assert all(server.command("PTTL", key) != -1 for key in keys(server))
        await eventually(lambda: keys(server) == [])
        await round_trip(hub)
    await eventually(lambda: keys(server) == [])  # also with no hub left to sweep


async def test_deleting_leaves_no_key(server):
    async with Hub(server.url) as hub:
        await hub.delete(await round_trip(hub))
        assert keys(server) == []


async def test_a_quiet_stream_outlives_its_first_expiry(server):
    async with Hub(server.url, lease=LEASE, retention=0.1) as hub, hub.writer("quiet") as writer:
        await send_each(writer, [0])
        first_expiry = max(server.command("PEXPIRETIME", key) for key in keys(server))
        await eventually(lambda: time.time() > first_expiry / 1000 + 0.1)
        assert [(status.stream_id, status.first) for status in await hub.streams()] == [
            ("quiet", 0)
        ]
        assert len(keys(server)) == 4


async def test_an_evicted_log_is_a_gap(server):
    async with Hub(server.url) as hub, Hub(server.url) as other:
        async with hub.writer("s") as writer:
            await send_each(writer, range(3))
            server.command("DEL", "midstream:{s}:log")
            assert isinstance(await Reading(other, "s").error(), EventsExpired)
            await send_each(writer, range(3, 6))
            assert server.command("PTTL", "midstream:{s}:log") > 0
        assert isinstance(await Reading(other, "s", after=1).error(), EventsExpired)
        await complete(other, [Reading(other, "s", after=2)])
        server.command("DEL", "midstream:{s}:log")
        assert (await other.reply("s", "s:3")).status == 410


async def test_an_evicted_state_is_an_absent_stream(server):
    async with Hub(server.url) as hub:
        async with hub.writer("s") as writer:
            await send_each(writer, ["old"] * 5)
            server.command("DEL", "midstream:{s}:state")
            with pytest.raises(StreamEnded):
                await send_each(writer, ["lost"])
        assert isinstance(await Reading(hub, "s").error(), UnknownStream)
        assert await hub.streams() == []
        await complete(hub, [Reading(hub, await hub.start(count_to(2), stream_id="s"))])


@pytest.mark.parametrize("part", ["state", "log"])
async def test_an_overwritten_key_harms_only_its_own_stream(server, part, caplog):
    done = asyncio.Event()
    async with Hub(server.url) as hub, Hub(server.url, lease=1) as other:
        ids = [await hub.start(count_until(done)) for _ in range(5)]
        harmed, *readings = [Reading(other, stream_id) for stream_id in ids]
        await go_on([harmed, *readings])
        server.command("SET", f"midstream:{{{ids[0]}}}:{part}", "foreign")
        await eventually(lambda: "midstream did not write" in caplog.text)
        await go_on(readings)
        done.set()
        await complete(hub, readings)
        assert server.command("GET", f"midstream:{{{ids[0]}}}:{part}") == b"foreign"
    assert await harmed.error() is not None
    assert ids[0] not in caplog.text


async def test_large_events_are_fetched_one_at_a_time(server):
    def sent():
        with server.client() as client:
            return client.info("stats")["total_net_output_bytes"]

    size = 3_000_000
    async with Hub(server.url) as hub:
        async with hub.writer() as writer:
            await send_each(writer, ["small"] * 10 + ["x" * size] * 6)
        before = sent()
        events = hub.events(writer.stream_id)
        assert (await anext(events)).data == "small"
        assert sent() - before < size * 1.1
        assert [len(event.data) async for event in events] == [5] * 9 + [size] * 6


async def test_trimming_gives_the_memory_back(server):
    async with Hub(server.url, max_stream_bytes=100_000) as hub:
        async with hub.writer("s") as writer:
            await send_each(writer, ["x" * 10_000] * 100)
        assert (await hub.status("s")).first == 91
        assert server.command("XLEN", "midstream:{s}:log") == 9


def entry(seq, end, frames):
    """Format 1's MessagePack array of two 64-bit numbers, a time and the bytes."""
    numbers = b"\x94\xcf" + seq.to_bytes(8) + b"\xcf" + end.to_bytes(8)
    return numbers + b"\xcb" + struct.pack(">d", 1.7e9) + b"\xc6" + len(frames).to_bytes(4) + frames


async def test_format_1_opens_whole(server):
    state, log = "my%7Bapp%7D:{a%25b}:state", "my%7Bapp%7D:{a%25b}:log"
    two = b"id: a%b:5\nevent: e\ndata: five\n\nid: a%b:6\ndata: six\n\n"
    one = "id: a%b:7\ndata: sieben ✓\n\n".encode()
    fields = {
        "format": "1",
        "token": "0123456789abcdef",
        "meta": "",
        "created": "1700000000250000",
        "first": "5",
        "next": "8",
        "lease": "1700000011000000",
        "size": "80",
        "largest": "52",
        "ending": '{"state":"failed","type":"stream_failed","message":"It broke."}',
        "ended": "1700000001500000",
        "note:feedface": '1700000001000000 {"resumes":[{"at":1700000001.0,"after":5}]}',
    }
    server.command("HSET", state, *(part for pair in fields.items() for part in pair))
    server.command("XADD", log, "7-5", "s", entry(5, 7, two))
    server.command("XADD", log, "8-7", "s", entry(7, 8, one))
    server.command("SET", "my%7Bapp%7D:{all}:format", "1")
    server.command("ZADD", "my%7Bapp%7D:{all}:index", "1700000000250000", "a%b")

    async with Hub(server.url + "?prefix=my{app}") as hub:
        (status,) = await hub.streams()
        assert (status.stream_id, status.state, status.error) == ("a%b", "failed", "It broke.")
        assert (status.first, status.events) == (5, 8)
        assert (status.created_at, status.ended_at) == (1700000000.25, 1700000001.5)
        assert [resume.after for resume in status.resumes] == [5]
        events = hub.events("a%b", after=4)
        assert [await anext(events) for _ in range(3)] == [
            Event("five", "e", "a%b:5"),
            Event("six", None, "a%b:6"),
            Event("sieben ✓", None, "a%b:7"),
        ]
        with pytest.raises(StreamFailed, match="It broke"):
            await anext(events)


async def test_a_newer_format_is_refused(server):
    async with Hub(server.url) as hub:
        await round_trip(hub)
        server.command("FLUSHALL")
        stream_id = await round_trip(hub)
        assert server.command("GET", "midstream:{all}:format") == b"1"

        state = f"midstream:{{{stream_id}}}:state"
        server.command("HSET", state, "format", "2")
        before = server.command("DUMP", state)
        for call in hub.status, hub.cancel, hub.delete:
            with pytest.raises(InvalidStore, match="format 2"):
                await call(stream_id)
        with pytest.raises(InvalidStore, match="format 2"):
            await hub.start(count_to(1), stream_id=stream_id)
        assert server.command("DUMP", state) == before

        server.command("SET", "midstream:{all}:format", "2")
        with pytest.raises(InvalidStore, match="format 2"):
            await hub.start(count_to(1))
    with pytest.raises(InvalidStore, match="format 2"):
        await Hub(server.url).status("any")
