"""`ReplyResponse` as the return value of a FastAPI route, over real sockets."""

import asyncio
import threading

import httpx2
import pytest
from fastapi import BackgroundTasks, FastAPI, Header

from midstream.asgi.starlette import ReplyResponse
from midstream.hub import Hub
from midstream.sse import decode
from tests.hub.support import numbers, write
from tests.support.pieces import read_in_pieces
from tests.support.servers import serving
from tests.support.waiting import eventually


@pytest.fixture
async def hub():
    async with Hub() as hub:
        yield hub


@pytest.fixture
def tidied():
    return threading.Event()


@pytest.fixture
async def client(hub, tidied):
    app = FastAPI()

    @app.get("/{stream_id}")
    async def read(stream_id: str, later: BackgroundTasks, last_event_id: str = Header(None)):
        later.add_task(tidied.set)
        response = ReplyResponse(await hub.reply(stream_id, last_event_id))
        response.set_cookie("seen", "yes")
        return response

    with serving(app) as url:
        async with httpx2.AsyncClient(base_url=url) as client:
            yield client


async def test_a_live_stream_is_resumed_through_cuts(hub, client):
    async with hub.writer("s") as writer:
        url = str(client.base_url.join("/s"))
        reading = asyncio.create_task(asyncio.to_thread(read_in_pieces, "GET", url, [70, 200, 9]))
        for value in numbers(40):
            await writer.send(value)
            await asyncio.sleep(0.002)

    assert [event.data for event in await reading] == numbers(40)


async def test_headers_cookies_and_background_tasks_work_as_on_any_response(hub, client, tidied):
    response = await client.get(f"/{await write(hub, ['one'])}")

    assert [event.data for event in decode([response.content])] == ["one"]
    assert response.content.endswith(b": end\n")
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.cookies["seen"] == "yes"
    await eventually(tidied.is_set)


async def test_refusals_keep_their_status_and_body(hub, client):
    await write(hub, ["one"], "s")

    unknown = await client.get("/other")
    spent = await client.get("/s", headers={"Last-Event-ID": "s:0"})

    assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "unknown_stream")
    assert (spent.status_code, spent.content) == (204, b"")


async def test_an_idle_reader_that_leaves_is_released_before_any_heartbeat(hub, client):
    async def has_readers(count):
        return (await hub.status("s")).readers == count

    async with hub.writer("s"):
        async with client.stream("GET", "/s"):
            await eventually(lambda: has_readers(1))
        await eventually(lambda: has_readers(0), timeout=10)
