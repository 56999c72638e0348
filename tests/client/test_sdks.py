"""The official SDKs, over real sockets, through a proxy that breaks streams."""

import asyncio
import threading

import anthropic
import openai
import pytest
from starlette.middleware.base import BaseHTTPMiddleware

from midstream.asgi import Resumable
from midstream.client import AsyncClient, Client, ResumeFailed
from midstream.hub import Hub
from tests.support.models import CALLERS, TEXT
from tests.support.proxy import CLOSE, CUT, RESET, STALL, FaultyProxy
from tests.support.servers import serving

FAULTS = [CUT] * 4 + [CLOSE] * 3 + [RESET, STALL]
FAULTS_EACH = 40
API_ERRORS = (openai.APIError, anthropic.APIError)


@pytest.fixture
def server(model):
    with serving(Resumable(model, Hub(heartbeat=0.03))) as url:
        yield url


@pytest.fixture(params=["sync", "async"])
async def call(request):
    if request.param == "async":
        async with AsyncClient() as client:
            yield lambda caller, url: caller.acall(url, client)
        return

    async def call(caller, url):
        return caller.call(url, client)

    with Client() as client:
        yield call


@pytest.mark.parametrize("caller", CALLERS, ids=repr)
async def test_a_broken_answer_equals_the_unbroken_one(caller, call, model, server, request):
    unbroken = caller.call(server)
    assert caller.text(unbroken) == TEXT
    answers = 0
    with FaultyProxy(server, faults=FAULTS, after=(0, 3000), seed=request.node.name) as proxy:
        while proxy.counts.total() < FAULTS_EACH:
            assert await call(caller, proxy.url) == unbroken
            answers += 1
    assert set(proxy.counts) == set(FAULTS)
    assert set(proxy.methods) == {"POST", "GET"}
    assert proxy.methods["POST"] == answers
    assert model.calls == {caller.path: answers + 1}
    assert model.abandoned == 0


@pytest.mark.parametrize("caller", CALLERS[::2], ids=repr)
async def test_a_failed_stream_raises_across_cuts(caller, call, model, server):
    model.fail_after = 20
    with FaultyProxy(server, after=(0, 1500)) as proxy, pytest.raises(API_ERRORS) as caught:
        await call(caller, proxy.url)
    assert not isinstance(caught.value.__cause__, ResumeFailed)
    assert proxy.counts.total() > 0
    assert set(proxy.methods) == {"POST", "GET"}


@pytest.mark.parametrize("caller", CALLERS[::2], ids=repr)
async def test_the_sdk_wraps_a_failed_resume(caller, call, model, server):
    errors = (openai.APIConnectionError, anthropic.APIConnectionError)
    with (
        serving(Resumable(model, Hub())) as stranger,
        FaultyProxy(server, stranger, after=(500, 500)) as proxy,
        pytest.raises(errors) as caught,
    ):
        await call(caller, proxy.url)
    assert caught.value.__cause__.status_code == 404
    assert model.calls.total() == 1


@pytest.mark.parametrize("caller", CALLERS[::2], ids=repr)
async def test_a_cut_post_to_another_server_raises_and_is_not_repeated(caller, call, model):
    with serving(model) as url, FaultyProxy(url) as proxy, pytest.raises(API_ERRORS):
        await call(caller, proxy.url)
    assert proxy.methods == {"POST": 1}


async def test_heartbeats_keep_a_silent_stream_on_its_connection(call, model):
    model.words, model.delay = [], 0.35
    with (
        serving(Resumable(model, Hub(heartbeat=0.1))) as url,
        FaultyProxy(url, faults=()) as proxy,
    ):
        assert len(await call(CALLERS[0], proxy.url)) == 3
    # Each of the four silences would cost a reconnection, and a busy machine may cost one or two.
    assert proxy.methods["GET"] < 3


def test_a_reader_that_the_server_drops_resumes(model):
    """This outer middleware ends even a dropped reader's body cleanly."""
    model.words = [f"{number:100000}" for number in range(150)]
    inner = Resumable(model, Hub(stall_timeout=0.2))
    stalled, reconnects = threading.Event(), []

    async def watched(scope, receive, send):
        async def watch(message):
            timer = asyncio.get_running_loop().call_later(0.5, stalled.set)
            await send(message)
            timer.cancel()

        await inner(scope, receive, watch)

    with (
        serving(BaseHTTPMiddleware(watched, lambda request, call: call(request))) as url,
        Client(on_reconnect=reconnects.append) as client,
        CALLERS[0].open(url, client) as stream,
    ):
        assert stalled.wait(30)
        assert CALLERS[0].text(chunk.model_dump() for chunk in stream) == "".join(model.words)
    assert reconnects
    assert model.calls.total() == 1
