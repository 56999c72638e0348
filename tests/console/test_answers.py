"""What the server makes of a stream for the page's Answer tab."""

import json
import tracemalloc
from contextlib import suppress

import pytest

from midstream import a2a, llm
from midstream.errors import MidstreamError
from midstream.hub.interface import COMPLETED, session_of
from midstream.sse import decode, encode
from midstream.stores.limits import MIB
from tests.console.streams import STOP, artifact, call, chat, shown, status, updates, write
from tests.support.environment import shared, shared_names


@pytest.fixture
def fold(client, hub):
    async def updates_of(payloads):
        return await updates(client, await write(hub, payloads, singly=True))

    return updates_of


async def test_a_models_answer_has_its_parts_usage_and_first_token(fold):
    second_choice = chat("Other")
    second_choice["choices"][0] |= {"index": 1, "finish_reason": "stop"}
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 0}}
    received = await fold(
        [
            chat(role="assistant"),
            chat(reasoning_content="Hm"),
            chat("Hi"),
            chat(refusal="No"),
            call("look", '{"a":'),
            call(None, "1}"),
            second_choice,
            chat(finish="tool_calls") | usage,
        ]
    )
    assert shown(received) == [
        ("Reasoning", "Hm"),
        ("", "Hi"),
        ("Refusal", "No"),
        ("Tool call: look", '{"a":1}'),
        ("Choice 2", "Other"),
    ]
    last = received[-1]
    assert list(last["facts"].values()) == ["m1", "chat", "tool_use", 7, 0]
    assert last["first_token_at"] == pytest.approx(received[0]["times"][1][0], rel=0, abs=0.00051)


async def test_an_agents_task_has_its_progress_artifacts_and_message(fold):
    received = await fold(
        [
            status("WORKING", "Looking"),
            status("WORKING", "Found"),
            artifact("report", {"text": "draft"}),
            artifact("report", {"text": "final"}),
            artifact("report", {"text": " text"}, append=True),
            artifact("rest", {"data": {"é": 1}}),
            artifact("rest", {"raw": "AAAA", "filename": "a.png"}, append=True),
            json.dumps(status("INPUT_REQUIRED", "Half: \ud83d")),
        ]
    )
    assert shown(received) == [
        ("Progress", "Looking\nFound\n"),
        ("Artifact: report", "final text"),
        ("Artifact: rest", '{"é": 1}\n[file: a.png]\n'),
        ("Message", "Half: \ud83d"),
    ]
    assert received[-1]["facts"] == {"Dialect": "a2a", "Task": "t1", "Task state": "input-required"}


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        ([], "truncated: the stream stopped"),
        ([{"error": {"message": "Overloaded"}}], "the stream failed: Overloaded"),
        (["{broken", chat("lost"), STOP], "an event's data is not JSON"),
    ],
)
@pytest.mark.parametrize("hub", [{"check_endings": False}], indirect=True)
async def test_an_answer_that_is_not_whole_says_why(fold, rest, problem):
    received = await fold([chat("So far"), *rest])
    assert shown(received) == [("", "So far")]
    assert received[-1]["ending"]["words"].startswith(problem)


@pytest.mark.parametrize("payloads", [[], ["tick", "tock"], [{"done": 0.5}], [[1], "x" * 10**5]])
async def test_a_stream_of_another_kind_is_no_answer_and_no_problem(fold, payloads):
    received = await fold(payloads)
    assert shown(received) == []
    assert (received[-1]["recognised"], received[-1]["ending"]["state"]) == (False, "completed")


async def test_an_update_stays_small_however_large_its_events(fold):
    huge = "x" * 2_000_000
    received = await fold([chat(huge + "end") | {"model": huge}, call(huge, "{}"), STOP])
    part = received[0]["parts"][0]
    assert (part["omitted"] + len(part["text"]), part["text"][-4:]) == (2_000_003, "xend")
    assert len(json.dumps(received)) < 110_000


def read_whole(reader, events):
    with suppress(MidstreamError):
        for event in events:
            reader.push(encode(event.data, event=event.event))
        reader.finish()
    return reader


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "gemini"])
async def test_recorded_answers_are_shown_as_the_reader_has_them(client, hub, dialect):
    for name in shared_names(f"recordings/{dialect}/*.sse"):
        events = list(decode([shared(name).read_bytes()]))
        parts = dict(by_title := shown(await updates(client, await write(hub, events))))
        message = read_whole(llm.Reader(), events).message
        if message.choice == 0:
            assert parts.get("", "") == message.text, name
            assert parts.get("Reasoning", "") == message.reasoning, name
            calls = [(f"Tool call: {call.name}", call.arguments) for call in message.tool_calls]
            assert [part for part in by_title if part[0].startswith("Tool call")] == calls, name


async def test_recorded_tasks_are_shown_as_the_reader_has_them(client, hub):
    for name in shared_names("recordings/a2a/*.sse") + shared_names("a2a-wire/*.sse"):
        events = list(decode([shared(name).read_bytes()]))
        received = await updates(client, await write(hub, events))
        task = read_whole(a2a.Reader(), events).task
        text = "".join(text for _, text in shown(received))
        assert all(part.text in text for a in task.artifacts for part in a.parts if part.text), name
        assert task.message is None or task.message.text in text, name
        assert task.error is None or task.error in received[-1]["ending"]["words"], name


async def test_an_update_has_no_more_parts_than_the_page_keeps(fold):
    calls = [{"index": n, "id": f"c{n}", "function": {"name": "f"}} for n in range(1000)]
    assert len(shown(await fold([chat(tool_calls=calls), STOP]))) == 201


HUGE_EVENTS = {
    "short lines": lambda: b"data: x\n" * (MIB // 2) + b"\n",
    "choices": lambda: b'data: {"choices":[%b{}]}\n\n' % (b'{"delta":{"content":"x"}},' * 200_000),
    "numbers": lambda: b'data: {"x":[%b1]}\n\n' % (b"1.5," * MIB),
    "text": lambda: encode(chat("x" * 17 * MIB)),
}


@pytest.mark.parametrize("name", HUGE_EVENTS)
async def test_a_huge_event_is_left_out_and_costs_a_few_times_its_size(client, hub, name):
    huge = HUGE_EVENTS[name]()
    # Without a judge, which would only make the test slow.
    appender = await (await session_of(hub)).begin("a", {"direct": True})
    for frame in encode(chat("Before")), huge, encode(chat(" after")), encode(STOP):
        if appender.add(frame[:-2]):
            await appender.flush()
    appender.end(COMPLETED)

    tracemalloc.start()
    try:
        received = await updates(client, "a")
        for route in "streams", "events?id=a&start=1":
            (await client.get(f"api/{route}")).raise_for_status()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (shown(received), received[-1]["left_out"]) == ([("", "Before after")], 1)
    assert peak < 4 * len(huge)
