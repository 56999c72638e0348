"""A turn as its own client sees it."""

import asyncio
import re

import pytest
from a2a.client import A2AClientError, ClientCallContext
from a2a.helpers import new_text_message
from a2a.types import Role, SendMessageRequest, SubscribeToTaskRequest
from a2a.utils.errors import A2AError

from midstream.client import AsyncClient
from tests.agent.wire import Caller
from tests.support.agents import sdk_client
from tests.support.proxy import CLOSE, CUT, RESET, FaultyProxy


def saying(script):
    return SendMessageRequest(message=new_text_message(script, role=Role.ROLE_USER))


async def test_events_get_the_tasks_ids_and_the_location_a_generated_one(caller):
    answer = await caller.send("2 note")
    assert answer.story == "task:submitted working 0 1 working completed"
    assert answer.ids == [f"{answer.task_id}:{seq}" for seq in range(6)]
    assert re.fullmatch(r"\?midstream=ms_\w+", answer.response.headers["midstream-location"])
    assert answer.response.headers["cache-control"] == "no-store"
    assert re.fullmatch(rb"(data: [^\n]+\nid: [^\n]+\n\n)+: end\n", answer.body)
    assert "\u2028".encode() not in answer.body


async def test_the_stock_client_gets_every_event_once_through_cuts(url, binding, shared_desk):
    script = " ".join(["3 note"] * 10) + f" #{binding}"
    with FaultyProxy(url, faults=[CUT, CLOSE, RESET], after=(0, 1500)) as proxy:
        async with AsyncClient() as http:
            client = sdk_client(proxy.url, binding, http)
            events = [event async for event in client.send_message(saying(script))]
            cuts = proxy.counts.total()
            task_id = events[0].task.id
            after = ClientCallContext(service_parameters={"Last-Event-ID": f"{task_id}:4"})
            replay = client.subscribe(SubscribeToTaskRequest(id=task_id), context=after)
            assert [event async for event in replay] == events[5:]
    assert cuts > 5
    assert proxy.counts.total() > cuts + 5
    assert proxy.methods["POST"] == 2
    assert shared_desk.runs.count(script) == 1
    chunks = [part.text for event in events for part in event.artifact_update.artifact.parts]
    notes = [part.text for event in events for part in event.status_update.status.message.parts]
    assert chunks == [f"{number} é😀\u2028" for number in range(30)]
    assert notes == [f"note {index}" for index in range(1, 20, 2)]
    assert len(events) == 43


async def test_the_location_resumes_from_every_event(caller):
    first = await caller.send("2")
    assert (await caller.request("GET", first.location)).body == first.body
    for seq, last_id in enumerate(first.ids[:-1]):
        by_header = await caller.request("GET", first.location, last_id)
        by_query = await caller.request("GET", f"{first.location}&after={seq}")
        assert by_header.events == by_query.events == first.events[seq + 1 :]
    for last_id, status in (first.ids[-1], 204), (f"{first.task_id}:5", 400), ("other:1", 400):
        assert (await caller.request("GET", first.location, last_id)).status == status


async def test_the_location_of_a_later_turn_takes_the_tasks_seqs(caller):
    first = await caller.send("1 ask")
    second = await caller.send("1", first.task_id)
    assert second.seqs == [4, 5, 6]
    assert (await caller.request("GET", second.location, second.ids[0])).seqs == [5, 6]
    assert (await caller.request("GET", second.location, first.ids[0])).status == 400


async def test_closing_and_deleting_a_stream_leaves_its_task_running(caller, gate):
    async with caller.sending(f"1 {gate} 1") as first:
        await first.read(3)
    assert (await caller.request("DELETE", first.location)).status == 204
    gate.open()
    assert (await caller.subscribe(first.task_id, 2)).story == "1 completed"


async def test_a_single_message_is_an_ordinary_stream(caller):
    first = await caller.send("reply")
    assert first.story == "message"
    assert first.ids == [f"{first.location.params['midstream']}:0"]
    assert (await caller.request("GET", first.location)).body == first.body


@pytest.mark.parametrize("step", ["raise", "stop"])
async def test_a_stream_that_stops_early_ends_in_its_bindings_error(caller, binding, step):
    answer = await caller.send(f"1 {step}")
    assert answer.story == "task:submitted working 0 error"
    assert answer.ids[-1] == f"{answer.task_id}:3"
    assert answer.body.endswith(b"\n\n: end\n")
    assert answer.events[-1].event == (None if binding == "0.3-jsonrpc" else "error")
    last = answer.payloads[-1]
    if caller.jsonrpc:
        assert (last["jsonrpc"], last["id"], last["error"]["code"]) == ("2.0", "first", -32603)
    else:
        assert (last["error"]["code"], last["error"]["status"]) == (500, "INTERNAL")
    assert (await caller.subscribe(answer.task_id, 1)).events == answer.events[2:]
    assert (await caller.subscribe(answer.task_id, 3)).body == b": end\n"
    assert (await caller.request("GET", answer.location, answer.ids[2])).events == answer.events[3:]


async def test_the_stock_client_raises_on_a_stream_that_stops_early(url, binding):
    async with AsyncClient() as http:
        events = sdk_client(url, binding, http).send_message(saying("stop"))
        with pytest.raises((A2AError, A2AClientError), match="stopped before its task finished"):
            [event async for event in events]


async def test_a_turn_that_starts_the_instant_input_is_asked_for_carries_on_the_seq(caller):
    async with caller.sending("ask") as first:
        await first.read(3)
        task_id, seqs = first.task_id, first.seqs
        for _ in range(5):
            async with caller.sending("ask", task_id) as turn:
                seqs += (await turn.read(2)).seqs
    assert seqs == list(range(13))


async def test_a_send_during_a_turn_is_not_logged_a_second_time(url, gate):
    caller = Caller(url)
    async with caller.sending(f"1 {gate} note ask") as first:
        await first.read(3)
        async with caller.subscribing(first.task_id, 2) as replay:
            second = asyncio.create_task(caller.send("1", first.task_id))
            # The agent queues the message in silence, so there is nothing to wait for.
            await asyncio.sleep(0.6)
            gate.open()
            await replay.read()
    assert (await second).story.endswith("working 1 completed")
    assert (await caller.subscribe(first.task_id, 2)).story in (
        "working input-required task:completed",
        "working input-required working 1 completed",  # on a machine so slow that it came after
    )


async def test_an_agents_refusal_of_a_send_reaches_the_client(caller):
    answer = await caller.send("1", "no-such-task")
    assert answer.story == "error"
    assert "not found" in answer.typed[0].message
