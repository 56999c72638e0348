"""A chat as two FastAPI routes, alone and under the middleware."""

import asyncio
import threading

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask

from midstream.asgi import Resumable
from midstream.asgi.starlette import follow_topic, queue_topic, start_topic
from midstream.hub import Hub
from midstream.sse.wire import generate_key
from tests.asgi.support import Call
from tests.hub.support import Endless, items
from tests.support.waiting import eventually


@pytest.fixture(params=["alone", "under the middleware"])
async def app(request, tmp_path):
    app = FastAPI()
    app.state.sources = [Endless("a", "b"), Endless("c"), Endless("d")]
    app.state.options = {}

    @app.post("/")
    async def ask(request: Request):
        source = app.state.sources.pop(0)
        return await start_topic(request, hub.topic("chat"), source, **app.state.options)

    @app.api_route("/", methods=["GET", "DELETE"])
    async def follow(request: Request):
        return await follow_topic(request, hub.topic("chat"))

    async with Hub(f"sqlite:///{tmp_path}/hub.db") as hub:
        if request.param != "alone":
            app.add_middleware(Resumable, hub=hub)
        yield app


async def test_ask_follow_refuse_and_stop(app):
    assert (await Call(app)).status == 204
    first = await Call(app, "q=1", method="POST").received(2)
    second_tab = await Call(app, "q=1").received(2)

    refused = await Call(app, method="POST")
    stopped = await Call(app, method="DELETE")

    assert (refused.status, refused.error, stopped.status) == (409, "stream_exists", 204)
    assert first.location == second_tab.location == f"?q=1&midstream={first.stream_id}"
    assert (await first).body == (await second_tab).body
    assert first.error == "stream_cancelled"
    assert (await Call(app, f"{first.location}&after=0")).data == first.data[1:]
    assert (await Call(app)).status == 204


async def test_a_late_delete_and_a_repeated_post_name_their_own_stream(app):
    first = await Call(app, method="POST").received(2)
    await Call(app, first.location, method="DELETE")
    second = await Call(app, method="POST").received(1)

    await Call(app, first.location, method="DELETE")
    again = await Call(app, method="POST", headers={"Last-Event-ID": first.ids[0]})

    assert again.data == (await first).data[1:]
    assert not second.finished
    await second.leave()


@pytest.mark.parametrize("query", ["midstream=key&midstream_age=0", "midstream_age=0"])
async def test_a_client_finds_its_stream_by_its_key(app, query):
    own = {"Idempotency-Key": generate_key(), "Content-Length": "0"}
    first = await Call(app, method="POST", headers=own).received(2)
    await first.leave()

    found = await Call(app, query, headers=own).received(2)
    repeat = await Call(app, method="POST", headers=own).received(2)
    unused = await Call(app, query, headers={"Idempotency-Key": generate_key()})
    await Call(app, query.replace("age=0", "stop=1"), headers=own)

    assert first.location == found.location == repeat.location
    assert (await found).error == (await repeat).error == "stream_cancelled"
    assert unused.error == "key_unused"


async def test_the_location_can_be_another_routes(app):
    app.state.options = {"location": "/chats/é 1/stream?v=2"}

    first = await Call(app, "q=1", method="POST").started()

    assert first.location == f"/chats/%C3%A9%201/stream?v=2&midstream={first.stream_id}"
    await first.leave()


async def test_a_frameworks_response_is_taken_as_encoded_and_of_its_kind(app):
    headers = {"x-vercel-ai-ui-message-stream": "v1"}
    app.state.sources = [
        StreamingResponse(items('data: {"type":"start"}\n\n'), headers=headers),
        JSONResponse({}, 422),
    ]

    cut = await Call(app, method="POST")

    assert cut.headers.items() >= headers.items()
    assert cut.data[0] == '{"type":"start"}'
    assert cut.data[1].startswith('{"type":"error","errorText":')
    assert (await Call(app, method="POST")).status == 422


@pytest.mark.parametrize(
    "refusal",
    [
        {"status_code": 429, "media_type": "text/event-stream"},
        {"media_type": "application/json"},
    ],
)
async def test_a_streamed_refusal_is_returned_as_it_is(app, refusal):
    app.state.sources = [StreamingResponse(items('{"wait": 3}'), **refusal)]

    refused = await Call(app, method="POST")

    assert refused.body == b'{"wait": 3}'
    assert refused.status == refusal.get("status_code", 200)


@pytest.mark.parametrize(
    ("kind", "item"),
    [(StreamingResponse, "data: one\n\n"), (EventSourceResponse, {"data": "one"})],
)
async def test_a_response_keeps_its_headers_and_its_background_follows_the_stream(app, kind, item):
    calls, concluded = [], asyncio.Event()

    async def clean_up():
        calls.append("background")
        concluded.set()

    given = kind(Endless(item), headers={"X-Trace": "7"}, background=BackgroundTask(clean_up))
    given.set_cookie("chat", "1")
    app.state.sources = [given]
    app.state.options = {"on_end": lambda status: calls.append(status.state)}

    first = await Call(app, method="POST").received(1)
    await first.leave()
    assert (await Call(app).received(1)).data == first.data == ["one"]
    assert not calls
    await Call(app, method="DELETE")
    await concluded.wait()

    assert calls == ["cancelled", "background"]
    assert first.headers["x-trace"] == "7"
    assert first.headers["set-cookie"].startswith("chat=1")


@pytest.mark.parametrize("then", ["an event", "a heartbeat", "a cancellation"])
async def test_an_open_reader_that_is_no_longer_allowed_gets_nothing_more(then):
    app, words, sessions = FastAPI(), asyncio.Queue(), {"ada", "ada's phone"}

    async def answer():
        yield "before"
        while True:
            yield await words.get()

    @app.api_route("/", methods=["POST", "GET"])
    async def chat(request: Request, session: str):
        async def allowed():
            return session in sessions

        if request.method == "POST":
            return await start_topic(request, topic, answer(), allowed=allowed)
        return await follow_topic(request, topic, allowed=allowed)

    async with Hub(heartbeat=0.05 if then == "a heartbeat" else 60) as hub:
        topic = hub.topic("chat")
        tabs = [await Call(app, "session=ada", method=m).received(1) for m in ("POST", "GET")]
        phone = await Call(app, "session=ada's+phone").received(1)

        sessions.remove("ada")
        if then == "an event":
            words.put_nowait("after")
            await phone.received(2)
        elif then == "a cancellation":
            await topic.cancel()

        for tab in tabs:
            assert (await tab).error == "reader_dropped"
            assert tab.data[:-1] == ["before"]
            assert b": end" not in tab.body
        await topic.cancel()
        assert (await phone).error == "stream_cancelled"


async def test_stopping_by_key_reaches_a_route_that_is_still_preparing():
    app, preparing, prepared = FastAPI(), asyncio.Event(), asyncio.Event()
    own = {"Idempotency-Key": generate_key(), "Content-Length": "0"}

    @app.post("/")
    async def ask(request: Request):
        preparing.set()
        await prepared.wait()
        return await start_topic(request, hub.topic("chat"), Endless("a"))

    async with Hub() as hub:
        app.add_middleware(Resumable, hub=hub)
        first = Call(app, method="POST", headers=own)
        await preparing.wait()
        await Call(app, "midstream=key&midstream_stop=1", headers=own)
        prepared.set()
        await first

        assert [status.state for status in await hub.streams(topic="chat")] == ["cancelled"]


async def test_a_job_is_queued_once_off_the_loop_and_its_stream_is_served():
    app, queued = FastAPI(), []

    def enqueue(stream_id):
        queued.append((stream_id, threading.current_thread() is threading.main_thread()))

    @app.post("/")
    async def ask(request: Request):
        return await queue_topic(request, hub.topic("chat"), enqueue)

    async with Hub() as hub:
        calls = [Call(app, method="POST", headers={"Idempotency-Key": "k"}) for _ in range(2)]
        ((stream_id, on_the_loop),) = await eventually(lambda: queued)
        assert (await Call(app, method="POST")).status == 409
        await hub.start(items("a"), stream_id=stream_id)

        assert [(await call).data for call in calls] == [["a"], ["a"]]
        assert (len(queued), on_the_loop) == (1, False)
