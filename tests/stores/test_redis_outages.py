"""When Redis fails: no duplicate, no silent gap, no hang, and service returns by itself."""

import asyncio
import gc
import threading
import time
import tracemalloc
from contextlib import suppress

import openai
import pytest

from midstream import StoreFull, StoreUnavailable, StreamEnded, StreamFailed, UnknownStream
from midstream.client import Client
from midstream.hub import Hub
from tests.stores.redis_streams import (
    PATIENT,
    Reading,
    complete,
    count_to,
    count_until,
    go_on,
    round_trip,
    send_each,
)
from tests.support.models import MESSAGES, chat_frames
from tests.support.proxy import FaultyProxy
from tests.support.redis import LossyProxy, RedisServer
from tests.support.serve import Serve
from tests.support.servers import free_port, serving
from tests.support.waiting import eventually


async def live_streams(hub, other, done):
    """Readings of running streams, in their writer's hub and in another."""
    ids = [await hub.start(count_until(done)) for _ in range(5)]
    readings = [Reading(each, stream_id) for stream_id in ids for each in (hub, other)]
    await go_on(readings)
    return readings


async def test_a_hub_opens_once_redis_is_there(server):
    server.kill()
    hub = Hub(server.url)
    with pytest.raises(StoreUnavailable, match=str(server.port)):
        await hub.start(count_to(1))
    assert (await hub.reply("any")).status == 503
    server.start()
    async with hub:
        await round_trip(hub)


async def test_an_idle_hub_does_not_notice_a_restart(server):
    async with Hub(server.url, **PATIENT) as hub:
        stream_id = await round_trip(hub)
        await asyncio.to_thread(server.kill)
        await asyncio.to_thread(server.start)
        with pytest.raises(UnknownStream):
            await hub.status(stream_id)


async def test_streams_go_on_after_a_restart_with_the_data(tmp_path):
    done = asyncio.Event()
    with RedisServer(tmp_path, *RedisServer.DURABLE) as server:
        async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
            readings = await live_streams(hub, other, done)
            for end in server.kill, server.stop:
                await asyncio.to_thread(end)
                with pytest.raises(StoreUnavailable):
                    await other.status(readings[0].stream_id)
                await asyncio.to_thread(server.start)
                await go_on(readings)
            done.set()
            await complete(hub, [*readings, Reading(other, readings[0].stream_id)])


async def test_a_restart_without_the_data_ends_every_stream_with_an_error(server):
    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
        readings = await live_streams(hub, other, asyncio.Event())
        server.kill()
        server.start()
        for reading in readings:
            assert isinstance(await reading.error(), UnknownStream)
        await round_trip(hub, other)


async def test_a_lost_tail_fails_the_stream_and_no_id_is_used_again(server):
    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
        async with hub.writer("s") as writer:
            readings = [Reading(hub, "s"), Reading(other, "s")]
            await send_each(writer, range(3))
            server.command("SAVE")
            await send_each(writer, range(3, 6))
            for reading in readings:
                await reading.reaches(6)
            server.kill()
            server.start()
            with pytest.raises(StreamEnded, match="lost"):
                await send_each(writer, [6])
        late, resumed = Reading(other, "s"), Reading(other, "s", after=4)
        for reading, seen in zip([*readings, late, resumed], [6, 6, 3, 5], strict=True):
            assert isinstance(await reading.error(), StreamFailed)
            assert reading.seen == seen
        body = b"".join([part async for part in (await other.reply("s", "s:5")).body])
        assert body.startswith(b"event: error\n")
        assert b"\nid: s:6\n\n" in body
        await round_trip(hub, other)


async def test_a_lost_tail_whose_writer_is_gone_ends_after_what_a_reader_saw(server):
    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:

        async def stuck():
            for number in range(6):
                yield str(number)
                if number == 2:
                    await reading.reaches(3)
                    server.command("SAVE")
            await asyncio.Event().wait()

        reading = Reading(other, await hub.start(stuck(), stream_id="s"))
        await reading.reaches(6)
        server.kill()
        server.start()
        server.command("HSET", "midstream:{s}:state", "lease", 0)
        assert "lost" in str(await reading.error())
        body = b"".join([part async for part in (await other.reply("s", "s:5")).body])
        assert body.startswith(b"event: error\n")
        assert b"\nid: s:end\n\n" in body


def test_the_sdk_raises_if_redis_loses_one_event_and_the_writer_dies(server):
    """An error with the lost event's id would look read, and the client would get a 204."""
    saved = threading.Event()

    async def model(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for count, body in enumerate(chat_frames(["word "] * 50)[:6]):
            await eventually(lambda count=count: count < 5 or saved.is_set())
            await send({"type": "http.response.body", "body": body, "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass

    async def states():
        async with Hub(server.url) as hub:
            return [(status.state, status.events) for status in await hub.streams()]

    with (
        serving(model, lifespan="off") as upstream,
        Serve("--upstream", upstream, "--store", server.url) as writer,
        Serve("--upstream", upstream, "--store", server.url) as survivor,
        FaultyProxy(writer.url, faults=()) as proxy,
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="key", http_client=Client()) as sdk,
    ):
        chunks = sdk.chat.completions.create(model="mock", messages=MESSAGES, stream=True)
        for _ in range(5):
            next(chunks)
        server.command("SAVE")
        saved.set()
        next(chunks)
        proxy.backends = [survivor.url]
        writer.kill()
        server.kill()
        server.start()
        (state,) = server.command("KEYS", "*:state")
        server.command("HSET", state, "lease", 0)
        assert asyncio.run(states()) == [("failed", 5)]
        with pytest.raises(openai.APIError) as caught:
            next(chunks)
        assert caught.value.type == "stream_failed"
        assert proxy.methods == {"POST": 1, "GET": 1}


async def test_a_write_whose_answer_is_lost_is_not_added_twice(server):
    done = asyncio.Event()
    async with LossyProxy(server) as proxy, Hub(proxy.url) as hub, Hub(server.url) as other:
        readings = await live_streams(hub, other, done)
        for losses in 1, 3:
            proxy.lose = losses
            await eventually(lambda: not proxy.lose)
            await go_on(readings)
        done.set()
        await complete(hub, [*readings, Reading(other, readings[0].stream_id)])


@pytest.mark.parametrize("marker", [b"my-stream", b"completed"], ids=["creation", "ending"])
async def test_a_lost_answer_at_either_end_changes_nothing(server, marker):
    async with LossyProxy(server, marker) as proxy, Hub(proxy.url) as hub:
        proxy.lose = 1
        async with hub.writer("my-stream") as writer:
            reading = Reading(hub, "my-stream")
            await writer.send("0")
        await complete(hub, [reading])
        assert (reading.seen, proxy.lose) == (1, 0)


async def test_connections_that_go_silent_are_replaced(server):
    done = asyncio.Event()
    async with (
        LossyProxy(server) as proxy,
        Hub(proxy.url, **PATIENT) as hub,
        Hub(proxy.url, **PATIENT) as other,
    ):
        readings = await live_streams(hub, other, done)
        proxy.freeze()
        calls = (each.status(readings[0].stream_id) for each in (hub, other))
        for result in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(result, StoreUnavailable)
        await go_on(readings)
        done.set()
        await complete(hub, readings)


async def test_a_paused_redis_holds_writers_back_and_fails_callers(server):
    sent, done = 0, asyncio.Event()

    async def flood():
        nonlocal sent
        while not done.is_set():
            yield str(sent)
            sent += 1

    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
        reading = Reading(other, await hub.start(flood()))
        await reading.reaches(1)
        with server.paused():
            before = sent
            calls = [other.status("any"), other.start(count_to(1)), Hub(server.url).status("any")]
            async with asyncio.timeout(15):
                for result in await asyncio.gather(*calls, return_exceptions=True):
                    assert isinstance(result, StoreUnavailable)
            assert sent - before < 5000
            done.set()
        await complete(hub, [reading])


async def test_retries_pile_nothing_up_for_the_garbage_collector(server):
    size = 2_000_000
    async with Hub(server.url, **PATIENT) as hub, hub.writer() as writer:
        await send_each(writer, [0])
        server.command("SAVE")
        server.kill()
        gc.disable()
        tracemalloc.start()
        try:
            sending = asyncio.create_task(writer.send("x" * size))
            await asyncio.sleep(1.5)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
            server.start()
        await sending
    assert held < 6 * size


async def test_a_blocked_loop_is_not_taken_for_a_silent_redis(server, monkeypatch):
    async with Hub(server.url) as hub:
        stream_id = await round_trip(hub)
        monkeypatch.setattr("midstream.stores.redis._link.TIMEOUT", 1.0)
        with server.paused():
            asking = asyncio.create_task(hub.status(stream_id))
            await asyncio.sleep(0.02)
        time.sleep(1.1)
        assert (await asking).events == 3


async def test_a_full_redis_refuses_events_but_lets_streams_end(server):
    done = asyncio.Event()
    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
        cancelled, _, *readings = await live_streams(hub, other, done)
        async with hub.writer() as quiet:
            server.command("CONFIG", "SET", "maxmemory", 1)
            with pytest.raises(StoreFull):
                await hub.start(count_to(1))
            held = (await other.status(readings[0].stream_id)).events
            await other.cancel(cancelled.stream_id)
        assert isinstance(await cancelled.error(), StreamFailed)
        assert (await other.status(quiet.stream_id)).state == "completed"
        assert (await other.status(readings[0].stream_id)).events == held
        server.command("CONFIG", "SET", "maxmemory", 0)
        await go_on(readings)
        done.set()
        await complete(hub, readings)


async def test_real_eviction_never_shows_as_wrong_data(tmp_path):
    with RedisServer(
        tmp_path, "--maxmemory", "6mb", "--maxmemory-policy", "allkeys-random"
    ) as server:
        async with Hub(server.url) as hub:
            ids = []
            for index in range(30):
                if index == 29:  # so that one stream is whole, whatever Redis chose to evict
                    server.command("CONFIG", "SET", "maxmemory", "0")
                with suppress(StreamEnded):
                    async with hub.writer() as writer:
                        ids.append(writer.stream_id)
                        for number in range(40):
                            await writer.send(f"{number:20000}")
            statuses = set()
            for stream_id in ids:
                reply = await hub.reply(stream_id)
                body = b"".join([part async for part in reply.body])
                statuses.add(reply.status)
                if reply.status == 200 and b"event: error" not in body:
                    lines = [line for line in body.splitlines() if line.startswith(b"data:")]
                    assert [int(line[5:]) for line in lines] == list(range(40))
            assert {200} < statuses <= {200, 404, 410}


async def test_streams_wait_while_redis_is_a_replica(server):
    done = asyncio.Event()
    async with Hub(server.url, **PATIENT) as hub, Hub(server.url, **PATIENT) as other:
        readings = await live_streams(hub, other, done)
        server.command("REPLICAOF", "127.0.0.1", free_port())
        with pytest.raises(StoreUnavailable, match="READONLY"):
            await hub.start(count_to(1))
        server.command("REPLICAOF", "NO", "ONE")
        server.command("SCRIPT", "FLUSH")
        await go_on(readings)
        done.set()
        await complete(hub, readings)


async def test_a_loading_redis_is_unavailable_until_it_is_done(tmp_path):
    options = ["--enable-debug-command", "local", "--loading-process-events-interval-bytes", 1024]
    with RedisServer(tmp_path, *options, "--key-load-delay", 300) as server:
        async with Hub(server.url) as hub:
            stream_id = await round_trip(hub)
            server.command("DEBUG", "POPULATE", 2000)
            loading = asyncio.create_task(asyncio.to_thread(server.command, "DEBUG", "RELOAD"))
            with pytest.raises(StoreUnavailable, match="LOADING"):
                await eventually(lambda: is_failed(hub, stream_id))
            await loading
            assert (await hub.status(stream_id)).events == 3


async def is_failed(hub, stream_id):
    return (await hub.status(stream_id)).state == "failed"
