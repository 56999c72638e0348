"""A reader that is let go must not take what it has for the whole."""

import asyncio
import threading
import tracemalloc

import openai
import pytest
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from midstream.asgi import Resumable
from midstream.client import AsyncClient
from midstream.hub import Hub, Observer
from midstream.sse import decode
from tests.asgi.support import App, Call
from tests.hub.support import LEASE, Endless, body_of, write
from tests.support.faults import Faults
from tests.support.models import MESSAGES, chat_frames
from tests.support.servers import serving
from tests.support.waiting import eventually

WORDS = ["x" * 20_000] * 1000


@pytest.fixture(params=["bare", "behind other middleware"])
def server(request):
    class Watch(Observer):
        def reader_left(self):
            dropped.set()

    dropped = threading.Event()
    app, hub = FastAPI(), Hub(stall_timeout=0.2, observer=Watch())
    app.add_middleware(Resumable, hub=hub)
    if request.param != "bare":
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/chat/completions")
    async def chat():
        return StreamingResponse(
            iter([b"".join(chat_frames(WORDS))]), media_type="text/event-stream"
        )

    with serving(app) as url:
        yield url, dropped


async def read_with_a_pause(url, dropped, words, **options):
    async with openai.AsyncOpenAI(base_url=url, api_key="unused", **options) as sdk:
        stream = await sdk.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        await anext(stream)
        await eventually(dropped.is_set)
        async for chunk in stream:
            words += [choice.delta.content for choice in chunk.choices if choice.delta.content]


async def test_a_stock_sdk_that_pauses_too_long_raises(server):
    words = []

    with pytest.raises(openai.APIError, match="dropped this connection"):
        await read_with_a_pause(*server, words)

    assert 0 < len(words) < len(WORDS)


async def test_our_client_resumes_instead(server):
    words = []

    await read_with_a_pause(*server, words, http_client=AsyncClient())

    assert words == WORDS


async def test_a_reader_that_stalls_inside_a_large_event_gets_its_rest_first():
    async with Hub(stall_timeout=0.2) as hub:
        route = App(b"data: a\n\n")
        call = await Call(Resumable(route, hub)).received(1)
        call.accepting.clear()
        route.say(b"data: %b\n\ndata: c\n\n" % (b"b" * 1_000_000))

        async def is_dropped():
            return (await hub.status(call.stream_id)).readers == 0

        await eventually(is_dropped)
        call.accepting.set()

        assert (await call).data[:2] == ["a", "b" * 1_000_000]
        assert (call.error, call.ids[-1], call.finished) == ("reader_dropped", None, False)
        assert not call.body.endswith(b": end\n")


async def test_a_reader_whose_worker_loses_the_store_is_told(shared_store_url):
    remote = Hub(shared_store_url, lease=0.3)
    faults = Faults(remote)
    async with Hub(shared_store_url) as hub, remote:
        first = await Call(Resumable(App(b"data: a\n\n"), hub)).received(1)
        reader = await Call(Resumable(App(), remote), first.location).received(1)

        faults.down = True

        assert ((await reader).error, reader.finished) == ("reader_dropped", False)
        await first.leave()


async def test_a_dead_writers_error_takes_no_seq(shared_store_url):
    dying = Hub(shared_store_url, lease=LEASE)
    faults = Faults(dying)
    async with Hub(shared_store_url, lease=0.3) as hub, dying:
        await dying.start(Endless("a"), stream_id="s")
        await anext(dying.events("s"))
        faults.down = True

        events = list(decode([await body_of(await hub.reply("s"))]))

        assert [event.id for event in events] == ["s:0", "s:end"]
        for had in "s:0", "s:1", "s:7":
            assert list(decode([await body_of(await hub.reply("s", had))])) == events[1:]
        assert (await hub.reply("s", "s:end")).status == 204


async def test_stalled_readers_share_a_large_event(store_url):
    size = 4_000_000
    async with Hub(store_url) as hub:
        await write(hub, [*"abcde", "x" * size], "s")
        bodies = [(await hub.reply("s", f"s:{number % 5}")).body for number in range(20)]

        async def stall_inside(body):
            while b"xxx" not in await anext(body):
                pass

        tracemalloc.start()
        try:
            await asyncio.gather(*map(stall_inside, bodies))
            held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

        assert held < 4 * size
        assert peak < 12 * size
        for body in bodies:
            await body.aclose()
