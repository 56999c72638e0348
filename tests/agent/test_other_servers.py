"""Servers that are not a2a-sdk, and requests and conditions out of the ordinary."""

import asyncio
import json

import httpx2
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from tests.a2a.streams import chunk, status, task
from tests.agent.wire import Caller
from tests.support.agents import agent_app
from tests.support.servers import free_port, serving
from tests.support.waiting import eventually

WHOLE = [task("WORKING"), chunk("0"), status("COMPLETED")]


class PlainAgent:
    """Streams `events` for any send, and keeps neither history nor timestamps."""

    def __init__(self, events=WHOLE, frame="data: {}\n\n"):
        self.events = events
        self.task = task("COMPLETED")
        self.frame = frame
        self.pause = 0
        self.called = False
        self.app = Starlette(routes=[Route("/rpc", self.answer, methods=["POST"])])

    async def answer(self, request):
        call = await request.json()
        if call["method"] == "GetTask":
            return JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": self.task["task"]})
        self.called = True
        await asyncio.sleep(self.pause)
        return StreamingResponse(self.frames(call["id"]), media_type="text/event-stream")

    async def frames(self, request_id):
        for event in self.events:
            await asyncio.sleep(self.pause)
            if isinstance(event, str | bytes):
                yield event
            else:
                yield self.frame.format(json.dumps({"id": request_id, "result": event}))


def resumable(app, hub=None, **options):
    options = {"task_key": lambda scope: "the only caller"} | options
    return serving(ResumableAgent(app, hub or Hub("memory://"), **options))


async def test_a_servers_own_ids_are_replaced_and_its_event_names_kept():
    agent = PlainAgent(frame="id:its-own\r\nevent:jsonrpc\r\ndata:{}\r\n\r\n: ping\r\n\r\n")
    with resumable(agent.app) as url:
        first = await Caller(url).send("")
        replay = await Caller(url).subscribe("t", 0, request_id=2)
    assert (first.ids, replay.ids) == (["t:0", "t:1", "t:2"], ["t:1", "t:2"])
    assert {event.event for event in first.events + replay.events} == {"jsonrpc"}


async def test_odd_events_are_kept_in_their_place():
    pretty = "".join(f"data: {line}\n" for line in '{"id": "first",\n"result": {}}'.splitlines())
    events = [WHOLE[0], "data: not json\nretry: 5\n\n", pretty + "\n", chunk("\ud83d"), WHOLE[2]]
    with resumable(PlainAgent(events).app) as url:
        first = await Caller(url).send("")
        replay = await Caller(url).subscribe("t", 0, request_id=2)
    assert first.seqs == [0, *replay.seqs] == [0, 1, 2, 3, 4]
    assert replay.events[0].data == "not json"
    assert b"retry: 5\n" in first.body
    assert [json.loads(event.data)["result"] for event in replay.events[1:]] == [{}, *events[3:]]


@pytest.mark.parametrize("task_id", ["a\nid: b", "", "\ud83d"])
async def test_a_task_id_that_cannot_be_an_event_id_gives_an_ordinary_stream(task_id):
    with resumable(PlainAgent([task("COMPLETED", id=task_id)]).app) as url:
        first = await Caller(url).send("")
    assert first.ids == [f"{first.location.params['midstream']}:0"]


async def test_a_stream_without_events_is_an_error():
    with resumable(PlainAgent([]).app) as url:
        assert (await Caller(url).send("")).story == "error"


@pytest.mark.parametrize("ending", [b"", b"\n\n"])
async def test_an_event_that_is_not_utf8_fails_the_stream_and_keeps_those_before(ending):
    with resumable(PlainAgent([WHOLE[0], b'data: {"artifact": {"\xff": 1}}' + ending]).app) as url:
        first = await Caller(url).send("")
    assert (first.story, first.ids) == ("task:working error", ["t:0", "t:1"])
    assert ("UTF-8" if ending else "stopped") in first.typed[-1].message


async def test_an_event_over_the_limit_fails_the_stream_and_keeps_those_before():
    def frame(event):
        return f"data: {json.dumps({'result': event})}\n\n"

    agent = PlainAgent([frame(WHOLE[0]) + frame(chunk("x" * 2000))])
    with resumable(agent.app, Hub("memory://", max_event_bytes=1000)) as url:
        first = await Caller(url).send("")
    assert (first.story, first.ids) == ("task:working error", ["t:0", "t:1"])


async def test_a_change_that_only_the_artifacts_show_is_noticed():
    agent = PlainAgent([task("WORKING"), chunk("0"), status("INPUT_REQUIRED")])
    with resumable(agent.app) as url:
        await Caller(url).send("")
        for text, story in ("0", ""), ("0 1", "task:input-required"):
            artifact = chunk(text)["artifactUpdate"]["artifact"]
            agent.task = task("INPUT_REQUIRED", artifacts=[artifact])
            assert (await Caller(url).subscribe("t", 2)).story == story


async def test_a_task_that_works_outside_the_log_is_reported_between_quick_heartbeats():
    agent = PlainAgent([task("WORKING"), status("INPUT_REQUIRED")])
    agent.task = task("WORKING")
    with resumable(agent.app, Hub("memory://", heartbeat=0.02)) as url:
        await Caller(url).send("")
        async with asyncio.timeout(20):
            assert (await Caller(url).subscribe("t", 0)).story == "input-required error"


async def test_another_envelope_keeps_a_retry_and_an_event_that_came_without_one():
    bare = f"retry: 7\ndata: {json.dumps(WHOLE[1])}\n\n"
    with resumable(PlainAgent([WHOLE[0], bare, WHOLE[2]]).app) as url:
        await Caller(url).send("")
        replay = await Caller(url).subscribe("t", 0, request_id=2)
    assert replay.story == "0 completed"
    assert replay.body.startswith(b"retry: 7\n")


async def test_a_task_id_that_is_given_out_again_does_not_get_the_same_seqs():
    with resumable(PlainAgent().app) as url:
        assert [(await Caller(url).send("")).seqs for _ in "12"] == [[0, 1, 2], [3, 4, 5]]


async def test_a_turn_is_logged_though_its_client_left_before_the_answer_and_nobody_reads():
    agent = PlainAgent()
    agent.pause = 0.2
    with resumable(agent.app, abandon_after=0.01, max_readerless=0) as url:
        client = asyncio.create_task(Caller(url).send(""))
        await eventually(lambda: agent.called)
        client.cancel()
        await asyncio.sleep(3 * agent.pause)  # nobody reads, for longer than `abandon_after`

        async def is_logged():
            return (await Caller(url).subscribe("t", 0)).story == "0 completed"

        await eventually(is_logged)


async def test_a_silent_task_gets_heartbeats_on_each_kind_of_stream(desk):
    with resumable(agent_app(desk), Hub("memory://", heartbeat=0.02)) as url:
        caller, gate = Caller(url), desk.new_gate()
        async with caller.sending(f"{gate}") as first:
            await first.read(2)
            async with caller.subscribing(first.task_id, 1) as replay:
                for answer in first, replay:
                    await answer.read_until(b": keep-alive\n")
                gate.open()
                assert (await replay.read()).story == "completed"
    assert b": keep-alive\n\n" not in replay.body


async def test_with_the_store_down_turns_pass_through_and_replays_say_why_not(
    desk, binding, caplog
):
    with resumable(agent_app(desk), Hub(f"redis://127.0.0.1:{free_port()}")) as url:
        caller = Caller(url, binding)
        first = await caller.send("ask")
        second = await caller.send("1", first.task_id)
        replay = await caller.subscribe(first.task_id, 0)
    assert (second.story, second.ids) == ("working 0 completed", [None] * 3)
    assert "midstream-location" not in first.response.headers
    assert replay.typed[0].data[0]["reason"] == "STORE_UNAVAILABLE"
    assert replay.status == (200 if caller.jsonrpc else 503)
    assert "A stream cannot be served: Redis is unavailable" in caplog.text


async def test_a_request_over_the_limit_is_served_and_resumable_by_its_location(desk):
    with resumable(agent_app(desk), max_request_bytes=1000) as url:
        caller = Caller(url)
        first = await caller.send("1 " + "x" * 300_000)
        assert first.story == "task:submitted working 0 completed"
        assert first.ids[0].startswith("ms_")
        assert (await caller.request("GET", first.location, first.ids[0])).ids == first.ids[1:]


async def test_a_body_in_pieces_with_a_byte_order_mark_is_understood():
    async def pieces():
        for byte in b'\xef\xbb\xbf\n {"id": null, "method": "SendStreamingMessage"}':
            yield bytes([byte])
            await asyncio.sleep(0)

    with resumable(PlainAgent().app) as url:
        async with Caller(url).opening("POST", f"{url}/rpc", content=pieces()) as answer:
            assert (await answer.read()).ids == ["t:0", "t:1", "t:2"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"method": "GetTask"}',
        b'{"method": []}',
        b"\xff" * 200_000,
        b"{" * 200_000,
    ],
    ids=lambda body: repr(body[:22]),
)
async def test_other_requests_and_their_streams_are_left_alone(body):
    async def echo(request):
        return Response(b"data: x\n\n" + await request.body(), media_type="text/event-stream")

    with resumable(Starlette(routes=[Route("/", echo, methods=["POST"])])) as url:
        response = httpx2.post(url, content=body, headers={"Last-Event-ID": "t:1"})
    assert response.content == b"data: x\n\n" + body
    assert "midstream-location" not in response.headers


async def test_it_can_be_added_as_middleware(desk, binding):
    app = FastAPI(routes=agent_app(desk).routes)
    app.add_middleware(ResumableAgent, hub=Hub("memory://"))
    with serving(app) as url:
        first = await Caller(url, binding).send("1")
        assert (await Caller(url, binding).subscribe(first.task_id, 0)).events == first.events[1:]


async def test_include_narrows_the_requests_that_are_taken():
    with resumable(PlainAgent().app, include=lambda scope: False) as url:
        assert (await Caller(url).send("")).ids == [None] * 3
