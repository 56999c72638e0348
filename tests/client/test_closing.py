"""An early close cancels the stream, and no other close sends anything."""

import asyncio
import json
import subprocess
import sys
import threading

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from midstream import llm
from midstream.asgi import Resumable
from midstream.asgi.starlette import follow_topic, start_topic
from midstream.client import AsyncClient, Client, location
from midstream.hub import Hub
from tests.client.scripted import CUT, END, LOCATION, frames, resumable, sse
from tests.hub.support import Endless
from tests.support.models import CALLERS, FRAMES, TEXT, WORDS, frame
from tests.support.proxy import FaultyProxy
from tests.support.servers import serving
from tests.support.waiting import eventually, wait_until

CHAT = "/v1/chat/completions"


def task_in(state):
    update = {"taskId": "t", "status": {"state": state}}
    return frame({"jsonrpc": "2.0", "id": 1, "result": {"statusUpdate": update}})


LAST_FRAMES = [
    *(make(WORDS)[-1] for make in FRAMES.values()),
    frame({"type": "response.incomplete", "response": {"status": "incomplete"}}, named=True),
    frame({"candidates": [{"content": {"parts": [{"text": "."}]}, "finishReason": "STOP"}]}),
    frame({"error": {"message": "overloaded"}}),
    b"event: error\ndata: overloaded\n\n",
    task_in("TASK_STATE_COMPLETED"),
    task_in("TASK_STATE_INPUT_REQUIRED"),
    frame({"result": {"kind": "message", "messageId": "m", "role": "agent", "parts": []}}),
]
EARLIER_FRAMES = [
    *(make(["[DONE]", "message_stop"])[at] for make in FRAMES.values() for at in (0, 2, 3)),
    frame({"candidates": [{"content": {"parts": [{"text": "."}]}}]}),
    task_in("TASK_STATE_WORKING"),
    b"data: plain\n\n",
]


@pytest.mark.parametrize("last", LAST_FRAMES)
def test_a_close_at_the_last_event_sends_nothing(drive, last):
    outcome = drive.body(resumable(b"id: ms_1:0\n" + last, CUT), take=1)
    assert outcome.methods == ["POST"]


@pytest.mark.parametrize("earlier", EARLIER_FRAMES)
def test_a_close_at_an_earlier_event_cancels(drive, earlier):
    first = resumable(b"id: ms_1:0\n" + earlier, CUT)
    outcome = drive.body(first, take=1, headers={"Authorization": "key"})
    assert outcome.methods == ["POST", "DELETE"]
    assert outcome.requests[1].url == LOCATION
    assert outcome.requests[1].headers["authorization"] == "key"


def test_a_close_on_a_later_connection_cancels(drive):
    outcome = drive.body(resumable(frames(0), CUT), sse(frames(1), frames(2), END), take=2)
    assert outcome.methods == ["POST", "GET", "DELETE"]


@pytest.mark.parametrize(
    "request_",
    [
        {"method": "GET", "url": LOCATION},
        {"headers": {"Last-Event-ID": "ms_1:0"}},
        {"client": {"cancel_on_close": False}},
    ],
)
def test_only_the_starter_cancels(drive, request_):
    outcome = drive.body(resumable(frames(1), frames(2), END), take=1, **request_)
    assert (outcome.body, len(outcome.requests)) == (frames(1), 1)


def test_a_topics_asker_cancels_and_its_other_readers_do_not():
    topic, methods = Hub().topic("chat"), []

    async def chat(request):
        methods.append(request.method)
        if request.method == "POST":
            return await start_topic(request, topic, Endless("a"))
        return await follow_topic(request, topic)

    app = Starlette(routes=[Route("/", chat, methods=["POST", "GET", "DELETE"])])
    with serving(app) as url, Client() as client, client.events(url, json={}):
        with client.events(url) as following:
            assert next(following).data == "a"
        assert methods == ["POST", "GET"]
    assert methods == ["POST", "GET", "DELETE"]


@pytest.fixture
def proxy(model):
    with serving(Resumable(model, Hub())) as url, FaultyProxy(url, faults=()) as proxy:
        yield proxy


@pytest.fixture
def silent(model):
    """After its first frame the model says nothing until it is told to stop."""
    model.delay = 60


@pytest.mark.parametrize("caller", CALLERS, ids=repr)
async def test_an_sdks_normal_end_sends_nothing(caller, model, proxy):
    model.linger = 0.3 if caller.path == CHAT else 0
    with Client() as client:
        assert caller.text(caller.call(proxy.url, client)) == TEXT
    async with AsyncClient() as client:
        assert caller.text(await caller.acall(proxy.url, client)) == TEXT
    assert proxy.methods == {"POST": 2}
    await eventually(lambda: model.finished == 2)


@pytest.mark.usefixtures("silent")
@pytest.mark.parametrize("caller", CALLERS, ids=repr)
async def test_an_sdks_early_close_stops_the_model(caller, model, proxy):
    # With one connection, the cancellation must not wait for the stream's own.
    limits = httpx2.Limits(max_connections=1)
    with Client(limits=limits) as client, caller.open(proxy.url, client) as stream:
        next(stream)
    async with (
        AsyncClient(limits=limits) as client,
        await caller.aopen(proxy.url, client) as stream,
    ):
        await anext(stream)
    assert proxy.methods == {"POST": 2, "DELETE": 2}
    await eventually(lambda: model.abandoned == 2)


async def test_a_close_at_an_unknown_kind_of_last_event_sees_the_end(model, proxy, monkeypatch):
    monkeypatch.setitem(FRAMES, "/own", lambda words: [b"data: bye\n\n"])
    monkeypatch.setattr("midstream.client._bodies.LAST_LOOK", 20)
    model.linger = 0.1
    with Client() as client, client.events(f"{proxy.url}/own") as events:
        assert next(events).data == "bye"
    async with AsyncClient() as client, client.events(f"{proxy.url}/own") as events:
        assert (await anext(events)).data == "bye"
    assert proxy.methods == {"GET": 2}


@pytest.mark.usefixtures("silent")
class TestWaysToLeave:
    @pytest.fixture(autouse=True)
    def _stops_the_model(self, model, proxy, caplog):
        yield
        wait_until(lambda: model.abandoned == 1)
        assert proxy.methods == {"POST": 1, "DELETE": 1}
        assert not [record for record in caplog.get_records("call") if record.levelno >= 30]

    def test_break(self, model, proxy):
        with Client() as client:
            for _ in CALLERS[0].open(proxy.url, client):
                break
            wait_until(lambda: model.abandoned)

    async def test_async_break(self, model, proxy):
        async with AsyncClient() as client:
            async for _ in client.events(proxy.url + CHAT, json={}):
                break
            await eventually(lambda: model.abandoned)

    def test_dropping_the_events(self, model, proxy):
        with Client() as client:
            next(client.events(proxy.url + CHAT, json={}))
            wait_until(lambda: model.abandoned)

    def test_before_reading(self, proxy):
        with Client() as client, client.stream("POST", proxy.url + CHAT):
            pass

    def test_closing_the_client(self, proxy):
        with Client() as client:
            stream = CALLERS[0].open(proxy.url, client)
            next(stream)
        with pytest.raises(Exception, match="Connection error"):
            next(stream)

    async def test_closing_the_async_client(self, proxy):
        client = AsyncClient()
        stream = await CALLERS[0].aopen(proxy.url, client)
        await anext(stream)
        await client.aclose()

    def test_from_another_thread(self, proxy):
        with Client(timeout=None) as client, client.stream("POST", proxy.url + CHAT) as response:
            chunks = response.iter_bytes()
            next(chunks)
            closer = threading.Timer(0.05, response.close)
            closer.start()
            with pytest.raises(httpx2.ReadError, match="closed"):
                list(chunks)
            closer.join()

    async def test_task_cancellation(self, proxy):
        async with AsyncClient() as client:
            stream = await CALLERS[0].aopen(proxy.url, client)
            await anext(stream)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.05)
            assert proxy.methods["DELETE"] == 1

    async def test_cancel_scope(self, proxy):
        async with AsyncClient() as client:
            with anyio.CancelScope() as scope:
                async for _ in client.events(proxy.url + CHAT, json={}):
                    scope.cancel()
            assert proxy.methods["DELETE"] == 1

    def test_the_end_of_the_event_loop(self, proxy):
        kept = []

        async def main():
            kept.append(await CALLERS[4].aopen(proxy.url, AsyncClient()))
            await anext(kept[0])

        asyncio.run(main())


@pytest.mark.parametrize(
    ("outcomes", "logged"),
    [
        ([httpx2.ReadError("reset"), 502, 204], False),
        ([503, 503, 503], True),
        ([httpx2.ConnectError("refused")] * 3, True),
        ([httpx2.ReadTimeout("slow")], True),
        ([403], True),
        ([404], False),
    ],
)
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_only_a_quick_failure_to_cancel_is_retried(caplog, outcomes, logged, asynchronous):
    deletes = []

    def answer(request):
        if request.method != "DELETE":
            return resumable(frames(0))
        deletes.append(request)
        if isinstance(outcome := outcomes[len(deletes) - 1], Exception):
            raise outcome
        return httpx2.Response(outcome)

    transport = httpx2.MockTransport(answer)
    if asynchronous:
        async with AsyncClient(transport=transport) as client, client.stream("POST", "http://a"):
            pass
    else:
        with Client(transport=transport) as client, client.stream("POST", "http://a"):
            pass

    assert len(deletes) == len(outcomes)
    assert ("could not be cancelled" in caplog.text) == logged


FIRST_PROCESS = """
import json, sys
from midstream.client import Client

with Client(cancel_on_close=False) as client:
    with client.events(sys.argv[1], json={}, headers={"X-Api-Key": "k"}) as events:
        data = [event.data for _, event in zip(range(5), events)]
    print(json.dumps([events.location, events.last_event_id, data]))
"""


def test_another_process_picks_a_stream_up(model, proxy):
    model.delay = 0.005
    command = [sys.executable, "-c", FIRST_PROCESS, proxy.url + CHAT]
    url, last_id, data = json.loads(subprocess.check_output(command))
    with Client(headers={"X-Api-Key": "k"}) as client:
        data += [event.data for event in client.events(url, last_event_id=last_id)]
        assert [f"data: {item}\n\n".encode() for item in data] == FRAMES[CHAT](WORDS)

        again = client.events(url)
        answer = llm.read(again.iter_bytes())
        list(answer)
        assert (answer.message.text, location(again.response)) == (TEXT, url)
    assert model.calls == {CHAT: 1}
