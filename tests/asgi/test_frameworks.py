"""Each way to write an event stream, cut and resumed over real sockets."""

import asyncio
import logging
import random

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.sse import EventSourceResponse as NativeResponse
from fastapi.sse import ServerSentEvent
from sse_starlette import EventSourceResponse
from starlette.testclient import TestClient

from midstream.asgi import Resumable
from midstream.client import Client
from midstream.hub import Hub
from midstream.sse import Event, decode, encode
from tests.support.environment import shared
from tests.support.pieces import read_in_pieces
from tests.support.servers import serving

GENERATED = [Event(f"{n} é 😀\nsecond line", "delta" if n % 2 else None) for n in range(150)]


def make_app(events, store_url="memory://"):
    app = FastAPI()
    app.add_middleware(Resumable, hub=Hub(store_url))
    app.state.runs = 0

    async def produce():
        app.state.runs += 1
        for event in events:
            await asyncio.sleep(0.002)
            yield event

    @app.post("/native", response_class=NativeResponse)
    async def native():
        async for event in produce():
            yield ServerSentEvent(raw_data=event.data, event=event.event)

    @app.post("/sse-starlette")
    async def sse_starlette():
        frames = ({"data": event.data, "event": event.event} async for event in produce())
        return EventSourceResponse(frames, ping=0.01)

    @app.post("/plain")
    async def plain():
        frames = (encode(event.data, event=event.event) async for event in produce())
        return StreamingResponse(frames, media_type="text/event-stream")

    return app


def assert_joins_exactly(app, path, events):
    size = sum(len(event.data) + 50 for event in events)
    offsets = [0, 1, *random.Random(1).choices(range(size // 25), k=40)]
    with serving(app) as url:
        read = read_in_pieces("POST", url + path, offsets)

    assert [(e.data, e.event) for e in read] == [(e.data, e.event) for e in events]
    assert [e.id.rpartition(":")[2] for e in read] == [str(n) for n in range(len(events))]
    assert app.state.runs == 1


PATHS = ["/native", "/sse-starlette", "/plain"]


@pytest.mark.parametrize("path", PATHS)
def test_the_pieces_join_to_the_whole_and_the_route_runs_once(path, store_url):
    assert_joins_exactly(make_app(GENERATED, store_url), path, GENERATED)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("folder", ["chat", "responses"])
def test_the_same_with_a_recording(path, folder):
    recordings = shared(f"recordings/{folder}").glob("openai-*.sse")
    recording = min(recordings, key=lambda file: abs(file.stat().st_size - 40_000))
    events = list(decode([recording.read_bytes()]))

    assert_joins_exactly(make_app(events), path, events)


def test_outer_authentication_and_cors_apply_to_resumes():
    app = make_app(GENERATED)

    @app.middleware("http")
    async def authenticate(request, call_next):
        if request.cookies.get("session") != "good":
            return JSONResponse({}, 401)
        return await call_next(request)

    app.add_middleware(CORSMiddleware, allow_origins=["http://localhost"])
    headers = {"Cookie": "session=good", "Origin": "http://localhost"}
    with serving(app) as url:
        with httpx2.stream("POST", url + "/plain", headers=headers) as first:
            location = first.url.join(first.headers["midstream-location"])
        refused, resumed = httpx2.get(location), httpx2.get(location, headers=headers)

    assert "Midstream-Location" in first.headers["access-control-expose-headers"]
    assert refused.status_code == 401
    assert resumed.headers["access-control-allow-origin"] == "http://localhost"
    assert [event.data for event in decode([resumed.content])] == [e.data for e in GENERATED]


def test_starlettes_test_client_can_resume(store_url):
    client = TestClient(make_app(GENERATED[:3], store_url))

    first = client.post("/plain")
    resumed = client.get("/plain" + first.headers["midstream-location"] + "&after=0")

    assert list(decode([resumed.content])) == list(decode([first.content]))[1:]


def test_neither_the_servers_log_nor_the_clients_holds_a_whole_stream_id(caplog):
    caplog.set_level(logging.INFO)
    with serving(make_app(GENERATED[:3])) as url, Client() as client:
        first = client.post(url + "/plain")
        location = first.headers["midstream-location"]
        client.get(first.url.join(location))

    naming_it = {record.name for record in caplog.records if location[:20] in record.getMessage()}
    assert naming_it == {"httpx2", "uvicorn.access"}
    assert location not in caplog.text
