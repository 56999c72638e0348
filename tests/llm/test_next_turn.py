"""`to_turn` against what the providers' SDKs accumulate, and against their request types."""

import json
from collections.abc import Iterator
from functools import cache

import pytest
from anthropic.lib.streaming._beta_messages import accumulate_event
from anthropic.types.beta import BetaMessageParam
from google.genai.types import Content
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionAssistantMessageParam, ChatCompletionChunk
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

from midstream import llm, sse
from tests.llm.streams import (
    DIALECTS,
    DONE,
    RESPONSE_START,
    answer,
    block_delta,
    block_start,
    block_stop,
    body,
    chat,
    gemini,
    message_ending,
    message_start,
    read_chunks,
    read_whole,
    response,
    response_ending,
)
from tests.support.environment import shared, shared_names

adapter = cache(TypeAdapter)


def recordings_of(dialect):
    return pytest.mark.parametrize("name", shared_names(f"recordings/{dialect}/*.sse"))


def load(name):
    data = shared(name).read_bytes()
    events = sse.decode([data.replace(b"\n data:", b"\ndata:").lstrip() + b"\n\n"])
    payloads = [json.loads(event.data) for event in events if event.data.startswith("{")]
    return payloads, read_chunks([data]).message


def assert_fits(kind, value):
    def exhaust(checked):
        """Pydantic checks an `Iterable` only as it is read."""
        if isinstance(checked, dict | list | Iterator):
            for item in checked.values() if isinstance(checked, dict) else checked:
                exhaust(item)

    exhaust(adapter(kind).validate_python(value))


def without_empty(value):
    if isinstance(value, dict):
        return {k: without_empty(v) for k, v in value.items() if v not in (None, "", [])}
    return [without_empty(item) for item in value] if isinstance(value, list) else value


def accumulate_chat(payloads):
    """The SDK's message, once the quirks that it stumbles on are taken out of the chunks."""
    state, places, annotations = ChatCompletionStreamState(), {}, []
    for payload in payloads:
        for choice in payload.get("choices") or []:
            delta = choice.get("delta") or {}
            if choice.get("index"):
                continue
            annotations += delta.get("annotations") or []
            for call in delta.get("tool_calls") or []:
                if call["index"] in places:
                    call["id"] = call["function"]["name"] = None
                call["index"] = places.setdefault(call["index"], len(places))
            kept = ("content", "refusal", "tool_calls", "reasoning", "reasoning_content")
            choices = [{"index": 0, "delta": {name: delta.get(name) for name in kept}}]
            chunk = {"id": "", "object": "chat.completion.chunk", "created": 0, "model": ""}
            state.handle_chunk(ChatCompletionChunk.construct(**chunk, choices=choices))
    message = state.current_completion_snapshot.choices[0].message.model_dump(warnings=False)
    for call in message["tool_calls"] or []:
        del call["index"]
    return message | {"role": "assistant", "annotations": annotations}


@recordings_of("chat")
def test_a_chat_turn(name):
    payloads, message = load(name)
    if message.error:
        return
    [turn] = message.to_turn()
    if isinstance(turn["content"], list):
        # Mistral's own form, which OpenAI's SDK has neither a type nor an accumulator for.
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": message.reasoning}]}
        assert [turn["content"][0] | thinking, *turn["content"][1:]] == turn["content"]
        assert turn["content"][1:] == [{"type": "text", "text": message.text}]
        return
    assert_fits(ChatCompletionAssistantMessageParam, turn)
    details = [piece.data for piece in message.carry_over]
    assert turn.pop("reasoning_details", []) == details
    for extension in ("provider_metadata", "executed_tools"):
        assert (turn.pop(extension, None) is None) == (f'"{extension}"' not in json.dumps(payloads))
    assert without_empty(turn) == without_empty(accumulate_chat(payloads))


@recordings_of("anthropic")
def test_an_anthropic_turn(name):
    payloads, message = load(name)
    snapshot, buffers = None, {}
    for payload in payloads:
        if payload["type"] != "ping":
            snapshot = accumulate_event(
                event=payload, current_snapshot=snapshot, json_bufs=buffers, request_headers={}
            )
    blocks = [block.to_dict(mode="json", warnings=False) for block in snapshot.content]
    [turn] = message.to_turn()
    assert without_empty(turn) == without_empty({"role": "assistant", "content": blocks})
    assert_fits(BetaMessageParam, turn)


@recordings_of("responses")
def test_a_responses_turn(name):
    payloads, message = load(name)
    done = [p for p in payloads if p["type"] == "response.output_item.done"]
    items = [p["item"] for p in sorted(done, key=lambda payload: payload["output_index"])]
    assert message.to_turn() == items
    # Other servers leave out members that the types require, and these lack one kind of source.
    if "/openai-" in name and "'type': 'api'" not in str(items):
        for item in items:
            assert_fits(ResponseInputItemParam, item)


@recordings_of("gemini")
def test_a_gemini_turn(name):
    payloads, message = load(name)
    [turn] = message.to_turn()
    candidates = [c for p in payloads for c in p.get("candidates", []) if not c.get("index")]
    sent = [part for c in candidates for part in c.get("content", {}).get("parts", [])]

    def summary(parts):
        texts = [
            "".join(p.get("text", "") for p in parts if bool(p.get("thought")) == is_thought)
            for is_thought in (False, True)
        ]
        others = [p for p in parts if p.keys() - {"text", "thought"} and "functionCall" not in p]
        return texts, others, [p["thoughtSignature"] for p in parts if "thoughtSignature" in p]

    assert summary(turn["parts"]) == summary(sent)
    calls = [part["functionCall"] for part in turn["parts"] if "functionCall" in part]
    assert [(call["name"], call.get("args", {})) for call in calls] == [
        (call.name, json.loads(call.arguments)) for call in message.tool_calls
    ]
    # Some recordings have a word in place of a signature's base64.
    unsigned = [part | {"thoughtSignature": None} for part in turn["parts"]]
    Content.model_validate_json(json.dumps(turn | {"parts": unsigned}))


def test_chat_keeps_what_is_beside_the_text():
    extra = {"google": {"thought_signature": "S"}}
    function = {"name": "f", "arguments": "{}"}
    outcome = read_whole(
        chat(reasoning_content="H", content="a", annotations=[{"n": 1}], audio={"id": "au"}),
        chat(reasoning_content="m", annotations=[{"n": 2}], audio={"data": "AA"}),
        chat(tool_calls=[{"index": 0, "id": "c", "custom": {"name": "sh", "input": "l"}}]),
        chat(tool_calls=[{"index": 0, "custom": {"input": "s"}}]),
        chat(tool_calls=[{"index": 1, "id": "d", "function": function, "extra_content": extra}]),
        chat("stop"),
    )
    assert outcome.message.to_turn() == [
        {
            "role": "assistant",
            "content": "a",
            "reasoning_content": "Hm",
            "annotations": [{"n": 1}, {"n": 2}],
            "audio": {"id": "au"},
            "tool_calls": [
                {"id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls"}},
                {"id": "d", "type": "function", "function": function, "extra_content": extra},
            ],
        }
    ]


def test_anthropic_keeps_blocks_in_order_with_all_their_members():
    tool = {"type": "tool_use", "id": "a", "name": "f", "toolset_name": "crm", "caller": {"x": 1}}
    outcome = read_whole(
        message_start(),
        block_start(0, type="text", text=""),
        block_delta(0, "citations", citation={"url": "u"}),
        block_delta(0, "text", text="a"),
        block_start(1, **tool, input={}),
        block_delta(1, "input_json", partial_json='{"x": 1}'),
        block_stop(1),
        block_start(2, type="text", text="b"),
        *message_ending(),
    )
    assert outcome.message.to_turn()[0]["content"] == [
        {"type": "text", "text": "a", "citations": [{"url": "u"}]},
        tool | {"input": {"x": 1}},
        {"type": "text", "text": "b"},
    ]
    assert outcome.message.tool_calls[0].namespace == "crm"


def finished(*items):
    done = [response("output_item.done", output_index=i, item=item) for i, item in enumerate(items)]
    return read_whole(RESPONSE_START, *done, response_ending())


def test_responses_keeps_namespaces_callers_and_phases():
    call = {"type": "function_call", "id": "i", "call_id": "a", "name": "f", "arguments": "{}"}
    call |= {"namespace": "crm", "caller": {"type": "program", "caller_id": "p"}}
    items = [{"type": "message", "id": "m", "phase": "commentary", "content": []}, call]
    outcome = finished(*items)
    assert outcome.message.to_turn() == items
    assert outcome.message.tool_calls == [llm.ToolCall("a", "f", "{}", namespace="crm")]
    assert outcome.of(llm.FunctionCallStarted)[0].namespace == "crm"


def test_responses_text_without_an_item_is_not_left_out():
    [item] = read_whole(*answer("responses", "a", "b")).message.to_turn()
    assert item == {"type": "message", "role": "assistant", "content": "ab"}
    assert_fits(ResponseInputItemParam, item)


@pytest.mark.parametrize("tool", ["custom_tool", "shell", "local_shell", "apply_patch", "computer"])
def test_a_pending_call_of_any_tool_is_tool_use(tool):
    call = {"type": f"{tool}_call", "call_id": "a"}
    assert finished(call).message.metadata.stop_reason == "tool_use"
    output = {"type": f"{tool}_call_output", "call_id": "a"}
    assert finished(call, output).message.metadata.stop_reason == "stop"


def test_a_search_that_the_provider_ran_as_a_custom_call_is_not_pending():
    items = {"type": "custom_tool_call", "call_id": "a"}, {"type": "message", "content": []}
    assert finished(*items).message.metadata.stop_reason == "stop"


def test_a_pending_custom_call_in_chat_is_tool_use():
    custom = chat(tool_calls=[{"index": 0, "id": "a", "custom": {"name": "f", "input": "ls"}}])
    assert read_whole(custom, chat("stop"), DONE).message.metadata.stop_reason == "tool_use"


def test_gemini_gives_signed_text_once_and_in_its_own_part():
    signed = {"text": "c", "thoughtSignature": "T"}
    call = {"functionCall": {"name": "f", "args": {"x": 1}}, "thoughtSignature": "S"}
    parts = {"text": "Hm", "thought": True}, {"text": "a"}, {"text": "b"}, signed, call
    outcome = read_whole(*map(gemini, parts), gemini({"text": ""}, finish="STOP"))
    expected = [parts[0], {"text": "ab"}, signed, call]
    assert outcome.message.to_turn() == [{"role": "model", "parts": expected}]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_turn_is_the_callers_to_change(dialect):
    message = read_whole(body(*answer(dialect, "a"))).message
    before = json.dumps(message.to_turn())
    message.to_turn()[0].clear()
    assert json.dumps(message.to_turn()) == before != "[{}]"
