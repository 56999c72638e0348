"""A connection that is lost in the instant it opens, which anyio under uvloop takes badly."""

import asyncio

import httpx2
import pytest
import uvloop

from midstream.asgi import Resumable
from midstream.client import AsyncClient
from midstream.hub import Hub
from tests.support.models import WORDS, MockModel, chat_frames
from tests.support.proxy import FaultyProxy
from tests.support.servers import serving


@pytest.fixture
def url():
    with (
        serving(Resumable(MockModel(), Hub())) as backend,
        FaultyProxy(backend, after=(500, 500), limit=1) as proxy,
    ):
        yield f"{proxy.url}/v1/chat/completions"


def read(url, *, losing, **options):
    """The events, on a loop whose connection number `losing` is gone before its caller has it."""

    class Loop(uvloop.Loop):
        connections = 0

        async def create_connection(self, *args, **kwargs):
            transport, protocol = await super().create_connection(*args, **kwargs)
            self.connections += 1
            if self.connections == losing:
                transport.abort()
                await asyncio.sleep(0.01)
            return transport, protocol

    async def events():
        async with AsyncClient(**options) as client:
            return [event async for event in client.events(url, json={})]

    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(events())


def test_a_resume_is_tried_again(url):
    reconnects = []
    assert len(read(url, losing=2, on_reconnect=reconnects.append)) == len(chat_frames(WORDS))
    assert len(reconnects) == 2


def test_a_first_request_raises_a_transport_error(url):
    with pytest.raises(httpx2.TransportError):
        read(url, losing=1)


def test_a_hook_keeps_its_own_error(url):
    async def refuse_resumes(request):
        if request.method == "GET":
            raise AttributeError("the hook's own")

    with pytest.raises(AttributeError, match="the hook's own"):
        read(url, losing=None, event_hooks={"request": [refuse_resumes]})
