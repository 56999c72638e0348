"""`Hub.reply` under frameworks other than Starlette, over real sockets."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as AiohttpServer
from django.core.handlers.asgi import ASGIHandler
from django.http import StreamingHttpResponse
from django.urls import path

from midstream.hub import Hub
from tests.hub.support import numbers
from tests.support.django_site import django_settings
from tests.support.pieces import read_in_pieces
from tests.support.servers import serving
from tests.support.waiting import eventually

hub = Hub(heartbeat=0.05)


async def django_view(request, stream_id):
    reply = await hub.reply(stream_id, request.headers.get("Last-Event-ID"))
    return StreamingHttpResponse(reply.body, status=reply.status, headers=reply.headers)


urlpatterns = [path("<stream_id>", django_view)]


async def aiohttp_view(request):
    reply = await hub.reply(request.match_info["stream_id"], request.headers.get("Last-Event-ID"))
    return web.Response(body=reply.body, status=reply.status, headers=reply.headers)


@asynccontextmanager
async def under_django():
    with django_settings(ROOT_URLCONF=__name__), serving(ASGIHandler(), lifespan="off") as url:
        yield url


@asynccontextmanager
async def under_aiohttp():
    app = web.Application()
    app.router.add_get("/{stream_id}", aiohttp_view)
    async with AiohttpServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.mark.parametrize("framework", [under_django, under_aiohttp])
async def test_a_reply_is_resumed_and_readers_that_left_are_released(framework):
    async def has_no_reader():
        return (await hub.status(writer.stream_id)).readers == 0

    async with hub, framework() as base, httpx2.AsyncClient() as client:
        async with hub.writer() as writer:
            url = f"{base}/{writer.stream_id}"
            await writer.send("0")
            async with client.stream("GET", url) as response:
                await anext(response.aiter_raw())
            await eventually(has_no_reader)
            reading = asyncio.create_task(
                asyncio.to_thread(read_in_pieces, "GET", url, [70, 200, 9])
            )
            for value in numbers(40)[1:]:
                await writer.send(value)
                await asyncio.sleep(0.002)

        assert [event.data for event in await reading] == numbers(40)
        assert (
            await client.get(url, headers={"Last-Event-ID": f"{writer.stream_id}:39"})
        ).status_code == 204
        assert (await client.get(f"{base}/other")).json()["error"]["type"] == "unknown_stream"
