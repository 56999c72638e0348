"""SubscribeToTask, with and without Last-Event-ID."""

import asyncio
import itertools
import json
import uuid

import pytest

from midstream.asgi import ResumableAgent
from midstream.hub import Hub, Observer
from midstream.sse.wire import generate_key
from tests.agent.wire import Caller
from tests.support.agents import BINDINGS, agent_app
from tests.support.servers import serving
from tests.support.waiting import eventually


async def test_after_the_end_it_replays_exactly_what_follows_in_the_new_envelope(caller):
    first = await caller.send("2 note")
    for seq in first.seqs:
        replay = await caller.subscribe(first.task_id, seq, request_id=7)
        assert (replay.status, replay.results) == (200, first.results[seq + 1 :])
        assert replay.body.endswith(b": end\n")
        assert all(
            payload.get("id") == (7 if caller.jsonrpc else None) for payload in replay.payloads
        )
    assert replay.body == b": end\n"


async def test_a_replays_location_stops_an_event_source_only_if_nothing_is_left(caller):
    first = await caller.send("1 ask")
    location = (await caller.subscribe(first.task_id, 0)).location
    assert (await caller.request("GET", location, first.ids[-2])).story == "input-required"
    assert (await caller.request("GET", location, first.ids[-1])).status == 204
    await caller.send("1", first.task_id, verb="send")
    assert (await caller.request("GET", location, first.ids[-1])).story == "task:completed"


async def test_a_refusal_has_the_form_that_the_agents_own_subscription_gives_it(caller):
    own, replay = await caller.subscribe("nope"), await caller.subscribe("nope", 0)
    assert (replay.status, len(replay.events)) == (own.status, len(own.events))
    assert replay.typed[0].message == own.typed[0].message


async def test_concurrent_subscribers_join_the_live_task_and_nothing_is_logged_twice(caller, gate):
    async with caller.sending(f"2 {gate} 2") as first:
        await first.read(4)
        task_id = first.task_id
        async with (
            caller.subscribing(task_id, 0) as behind,
            caller.subscribing(task_id, 3) as level,
            caller.subscribing(task_id) as plain,
        ):
            await plain.read(1)
            gate.open()
            await asyncio.gather(*(answer.read() for answer in (first, behind, level, plain)))
    assert first.story == "task:submitted working 0 1 2 3 completed"
    assert behind.events == (await caller.subscribe(task_id, 0)).events == first.events[1:]
    assert level.events == first.events[4:]
    assert plain.story == "task:working 2 3 completed"


async def test_without_the_header_it_is_the_agents_own_subscription_but_resumable(caller, gate):
    async with caller.sending(f"1 {gate} 2") as first:
        task_id = (await first.read(3)).task_id
        async with caller.subscribing(task_id) as plain:
            await plain.read(1)
        gate.open()
        await first.read()
    stream_id = plain.location.params["midstream"]
    assert plain.ids == [f"{stream_id}:0"]
    rest = await caller.request("GET", plain.location, plain.ids[0])
    again = await caller.subscribe(task_id, plain.ids[0], request_id=2)
    assert (rest.story, rest.ids[0]) == ("1 2 completed", f"{stream_id}:1")
    assert again.results == rest.results
    assert again.payloads[0].get("id") == (2 if caller.jsonrpc else None)
    assert (await caller.subscribe(task_id, rest.ids[-1])).body == b": end\n"
    assert (await caller.subscribe("another-task", plain.ids[0])).story == "error"
    for header in None, "an-id-of-some-other-kind":
        assert "terminal state" in (await caller.subscribe(task_id, header)).typed[0].message


async def test_it_spans_the_turns_of_a_task(caller):
    first = await caller.send("1 ask")
    task_id = first.task_id
    assert (await caller.subscribe(task_id, 1)).story == "0 input-required"
    assert (await caller.subscribe(task_id, 3)).body == b": end\n"
    second = await caller.send("1 ask", task_id)
    third = await caller.send("1", task_id)
    events = first.events + second.events + third.events
    assert [event.id for event in events] == [f"{task_id}:{seq}" for seq in range(10)]
    for seq in range(10):
        assert (await caller.subscribe(task_id, seq)).events == events[seq + 1 :]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(BINDINGS, 2)))
async def test_another_binding_or_version_gets_the_events_as_its_own(url, source, target):
    def shape(value):
        if isinstance(value, dict):
            varying = ("id", "taskId", "contextId", "messageId", "timestamp", "code", "status")
            return {
                key: shape(item)
                for key, item in value.items()
                if item is not False and not (key in varying and isinstance(item, str))
            }
        return [shape(item) for item in value] if isinstance(value, list) else value

    reader = Caller(url, target)
    logged, native = await Caller(url, source).send("2 note ask"), await reader.send("2 note ask")
    replay = await reader.subscribe(logged.task_id, 0)
    assert replay.ids == logged.ids[1:]
    assert shape(replay.payloads) == shape(native.payloads[1:])
    follow_up = await reader.send("raise", logged.task_id)
    assert follow_up.seqs == [6, 7]
    assert (await Caller(url, source).subscribe(logged.task_id, 5)).story == "working error"


@pytest.mark.parametrize(
    ("turns", "story"),
    [
        ([("send", "1")], "task:completed"),
        ([("send", "ask")], "task:input-required"),
        ([("send", "ask"), ("stream", "1")], "working 1 completed task:completed"),
        ([("stream", "ask"), ("send", "1")], "working input-required task:completed"),
    ],
)
async def test_it_closes_with_the_task_after_a_turn_without_streaming(caller, turns, story):
    task_id = (await caller.send("1 ask")).task_id
    for verb, script in turns:
        await caller.send(script, task_id, verb=verb)
    replay = await caller.subscribe(task_id, 3)
    assert (replay.story, replay.ids[-1]) == (story, None)
    assert replay.typed[-1].artifacts[0].text.count("é") == 1 + story.endswith("completed")


async def test_it_says_so_if_a_turn_without_streaming_is_still_running(url, shared_desk, gate):
    caller = Caller(url)
    task_id = (await caller.send("ask")).task_id
    unseen = asyncio.create_task(caller.send(f"{gate}", task_id, verb="send"))
    await eventually(lambda: f"{gate}" in shared_desk.runs)
    replay = await caller.subscribe(task_id, 1)
    assert replay.story == "input-required error"
    assert replay.typed[-1].data[0]["reason"] == "TASK_CHANGED"
    gate.open()
    await unseen


@pytest.mark.parametrize("last_id", ["{}:5", "{}:" + "9" * 90, "another-task:1"])
async def test_an_id_that_names_no_event_is_an_error(caller, last_id):
    task_id = (await caller.send("2")).task_id
    answer = await caller.subscribe(task_id, last_id.format(task_id))
    [error] = answer.typed
    assert (answer.status, error.code) == ((200, -32602) if caller.jsonrpc else (400, 400))


async def test_an_expired_log_is_reported_and_its_seqs_are_not_used_again(desk):
    hub = Hub("memory://", retention=0.5)
    with serving(ResumableAgent(agent_app(desk), hub)) as url:
        caller = Caller(url)
        first = await caller.send("1 ask")
        task_id = first.task_id

        async def is_gone():
            return (await caller.subscribe(task_id, 1)).story == "error"

        await eventually(is_gone)
        for binding in BINDINGS:
            answer = await Caller(url, binding).subscribe(task_id, 1)
            [error] = answer.typed
            assert error.data[0]["reason"] == "EVENTS_EXPIRED"
            assert answer.status == (410 if binding.endswith("rest") else 200)
        gate = desk.new_gate()
        async with caller.sending(f"1 {gate}", task_id) as second:
            start = (await second.read(2)).seqs[0]
            assert start > 10**15
            assert await is_gone()
            async with caller.subscribing(task_id, start) as replay:
                # Only time can show that a running turn outlasts the retention of its index.
                await asyncio.sleep(0.7)
                async with caller.opening("GET", replay.location) as again:
                    gate.open()
                    assert (await again.read()).seqs == [start + 1, start + 2]


async def test_dropped_events_are_reported_and_the_rest_can_be_resumed(desk):
    hub = Hub("memory://", max_stream_bytes=16_000)
    with serving(ResumableAgent(agent_app(desk), hub)) as url:
        caller = Caller(url, "1.0-rest")
        first = await caller.send("100")
        assert (await caller.subscribe(first.task_id, 1)).status == 410
        assert (await caller.request("GET", first.location, first.ids[1])).status == 410
        assert (await caller.subscribe(first.task_id, 99)).events == first.events[100:]
        resumed = await caller.request("GET", first.location, first.ids[99])
        assert resumed.events == first.events[100:]


@pytest.mark.parametrize("task_id", ["a:b:3", "tâche 😀 %2F?#", "ms_" + "0" * 32, "x" * 2000])
async def test_any_task_id_will_do(desk, task_id):
    with serving(ResumableAgent(agent_app(desk, task_id=task_id), Hub("memory://"))) as url:
        first = await Caller(url).send("1")
        assert first.ids[0] == f"{task_id}:0"
        for binding in BINDINGS[:2]:
            assert (await Caller(url, binding).subscribe(task_id, 1)).ids == first.ids[2:]
        assert (await Caller(url).request("GET", first.location, first.ids[1])).ids == first.ids[2:]


async def test_a_turn_and_its_replays_are_one_stream(desk):
    class Counter(Observer):
        def stream_ended(self, state):
            ended.append(state)

    ended, hub = [], Hub(observer=Counter())
    with serving(ResumableAgent(agent_app(desk), hub)) as url:
        task_id = (await Caller(url).send("1")).task_id
        for _ in range(3):
            assert (await Caller(url).subscribe(task_id, 0)).story == "working 0 completed"

        async with hub:
            [status] = await hub.streams()

    assert (ended, status.kind, status.events) == (["completed"], "a2a", 4)


async def test_a_location_that_was_never_issued_asks_the_agent_nothing(caller):
    first = await caller.send("1")
    issued = (await caller.subscribe(first.task_id, 0)).location

    forged = await caller.request("GET", f"{issued}A")

    assert (forged.status, json.loads(forged.body)["error"]["type"]) == (404, "unknown_stream")


async def test_a_repeat_with_the_same_key_joins_the_turn(caller, shared_desk):
    script = f"1 #{uuid.uuid4()}"
    caller.headers["idempotency-key"] = generate_key()
    first = await caller.send(script)
    request = first.response.request

    async with caller.opening("POST", request.url, content=request.content) as repeat:
        await repeat.read()

    assert repeat.events == first.events
    assert shared_desk.runs.count(script) == 1
