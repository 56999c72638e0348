"""Fuzz `midstream.llm`: python fuzz/llm_reader.py -max_total_time=120

Only a `MidstreamError` may come out, the deltas must add up to the message, a call that is done
must have JSON, and the result may not depend on how the bytes were cut.

Random bytes are seldom JSON, so most of an input chooses payloads
of one dialect and damages them.
"""

import json
import sys
from contextlib import suppress

import atheris
import msgspec

with atheris.instrument_imports(include=["midstream"]):
    from midstream import MidstreamError, llm


def chat(**delta):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}


def responses(kind, **members):
    return {"type": f"response.{kind}", "output_index": 0, **members}


def anthropic(kind, **members):
    return {"type": f"content_block_{kind}", "index": 0, **members}


def gemini(**part):
    return {"candidates": [{"index": 0, "content": {"parts": [part]}, "finishReason": None}]}


def step(kind, **members):
    return {"event_type": f"step.{kind}", "index": 0, **members}


CALL = {"type": "function_call", "id": "i", "call_id": "a", "name": "f", "arguments": "{}"}
MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "a"}]}
USAGE = {"prompt_tokens": 1, "input_tokens": 1, "promptTokenCount": 1}
PAYLOADS = [
    [
        chat(content="a", reasoning="b", refusal=None),
        chat(content=[{"type": "thinking", "thinking": [{"text": "a"}], "signature": "s"}]),
        chat(reasoning_details=[{"type": "t", "index": 0, "text": "a", "signature": "s"}]),
        chat(tool_calls=[{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}]),
        chat(function_call={"name": "f", "arguments": "{"}),
        {"choices": [{"finish_reason": "stop", "message": {"content": "a"}, "error": None}]},
        {"choices": [], "usage": USAGE, "x_groq": {"usage": USAGE}, "error": None},
    ],
    [
        responses("created", response={"id": "r", "model": "m"}),
        *(responses(f"{kind}.delta", delta="a") for kind in ("output_text", "reasoning_text")),
        responses("output_text.done", text="a"),
        responses("function_call_arguments.delta", delta="{", item_id="i"),
        responses("function_call_arguments.done", arguments="{}"),
        *(
            responses(f"output_item.{s}", item=i)
            for s in ("added", "done")
            for i in (CALL, MESSAGE)
        ),
        responses("completed", response={"status": "completed", "output": [CALL, MESSAGE]}),
        responses("failed", response={"error": {"message": "a"}, "usage": USAGE}),
    ],
    [
        {"type": "message_start", "message": {"content": [{"type": "text"}], "usage": USAGE}},
        *(
            anthropic("start", content_block={"type": kind, "name": "f", "input": {}})
            for kind in ("text", "thinking", "tool_use", "server_tool_use", "fallback")
        ),
        anthropic("delta", delta={"type": "text_delta", "text": "a"}),
        anthropic("delta", delta={"type": "thinking_delta", "thinking": "a"}),
        anthropic("delta", delta={"type": "input_json_delta", "partial_json": "{}"}),
        anthropic("stop", incomplete=False),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ],
    [
        gemini(text="a", thought=False, thoughtSignature="s"),
        gemini(functionCall={"name": "f", "args": {"a": [1]}, "willContinue": True}),
        gemini(functionCall={"partialArgs": [{"jsonPath": "$.a[0]['b']", "stringValue": "a"}]}),
        gemini(functionCall={"partialArgs": [{"jsonPath": "$.a", "numberValue": 1}]}),
        gemini(functionCall={}),
        {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": USAGE, "error": None},
    ],
    [
        {"event_type": "interaction.created", "interaction": {"id": "i", "model": "m"}},
        *(
            step("start", step={"type": kind, "name": "f", "content": [{"text": "a"}]})
            for kind in ("model_output", "thought", "function_call", "google_search_call")
        ),
        step("delta", delta={"type": "text", "text": "a", "annotations": [{}]}),
        step("delta", delta={"type": "thought_summary", "content": {"text": "a"}}),
        step("delta", delta={"type": "arguments_delta", "arguments": "{}"}),
        step("stop", usage=USAGE),
        {"event_type": "interaction.completed", "interaction": {"status": "completed"}},
    ],
]
ODD_VALUES = [None, True, 0, 1, -1, 2**70, float("inf"), "", "\ud83d", "\ude42", [], [None], {}]
PREFIXES = [
    b"data: ",
    b"data: ",
    b"id: 1\ndata: ",
    b"data:",
    b"event: error\ndata: ",
    b"error: ",
    b" data: ",
]


def damaged(value, choices):
    fate = choices.ConsumeIntInRange(0, 31)
    if fate == 31:
        return choices.ConsumeUnicode(12)
    if fate >= 29:
        return choices.PickValueInList(ODD_VALUES)
    if fate == 28:
        return [value]
    if isinstance(value, dict):
        return {name: damaged(member, choices) for name, member in value.items()}
    return [damaged(item, choices) for item in value] if isinstance(value, list) else value


def outcome(chunks):
    stream, events, error = llm.read(chunks, max_event_bytes=2000), [], None
    try:
        events.extend(stream)
    except MidstreamError as raised:
        error = type(raised)
    for message in stream.messages:
        deltas = [event for event in events if isinstance(event, llm.OutputTextDelta)]
        assert "".join(e.delta for e in deltas if e.choice == message.choice) == message.text
        assert error or message.error is None
        message.to_turn()
        for call in message.tool_calls:
            if call.done:
                assert call.name
                json.loads(call.arguments or "{}")
            with suppress(MidstreamError):
                call.partial_arguments()
    msgspec.json.encode((events, stream.messages))
    return repr((events, error, stream.messages))


def check(data):
    choices = atheris.FuzzedDataProvider(data)
    step = choices.ConsumeIntInRange(1, 64)
    payloads = choices.PickValueInList(PAYLOADS)
    frames = []
    for _ in range(choices.ConsumeIntInRange(0, 6)):
        payload = json.dumps(damaged(choices.PickValueInList(payloads), choices)).encode()
        frames.append(choices.PickValueInList(PREFIXES) + payload + b"\n\n")
        llm.parse_responses_event(payload)
        with suppress(MidstreamError):
            llm.parse_chat_line(payload)
    frames.append(choices.ConsumeBytes(choices.remaining_bytes()))
    body = b"".join(frames)
    pieces = [body[start : start + step] for start in range(0, len(body), step)]
    assert outcome(frames) == outcome(pieces)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
