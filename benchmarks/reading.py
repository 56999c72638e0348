"""Model streams to events and a message, beside the OpenAI, Anthropic and Google SDKs.

Every contender makes a whole request to the same mock transport and joins the answer from the
events, so ours is charged for the HTTP client's iteration too. The check of how a relayed
stream ends, which follows the reader's rules, is timed here as well.
"""

import asyncio
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import anthropic
import httpx2
import openai
from google import genai

from benchmarks.harness import Contender, Options, Row, Spoiled, best_times, compare, in_parts
from benchmarks.sse_inputs import TOKENS, cut, recordings, to_json
from midstream import MidstreamError, formats, llm
from midstream.a2a.versions import Spelling

URL = "http://127.0.0.1/v1"
MODEL = "example-model-2026-01-01"
PROMPT = [{"role": "user", "content": "Hello"}]


def typed(kind: str, **members) -> bytes:
    return f"event: {kind}\ndata: {to_json({'type': kind, **members})}\n\n".encode()


def chat_frames(deltas: list[str], call: bool) -> list[bytes]:
    def chunk(delta, finish=None):
        value = {
            "id": "chatcmpl-9f8e7d6c5b4a39281706f5e4d3c2b",
            "object": "chat.completion.chunk",
            "created": 1767225600,
            "model": MODEL,
            "service_tier": "default",
            "system_fingerprint": "fp_0a1b2c3d4e",
            "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}],
        }
        return f"data: {to_json(value)}\n\n".encode()

    def fragment(function, **members):
        return {"tool_calls": [{"index": 0, **members, "function": function}]}

    opening = fragment({"name": "save", "arguments": ""}, id="call_1", type="function")
    return [
        chunk({"role": "assistant", **(opening if call else {"content": ""})}),
        *(chunk(fragment({"arguments": d}) if call else {"content": d}) for d in deltas),
        chunk({}, "tool_calls" if call else "stop"),
        b"data: [DONE]\n\n",
    ]


def responses_frames(deltas: list[str], call: bool) -> list[bytes]:
    whole = "".join(deltas)
    response = {"id": "resp_1", "object": "response", "model": MODEL, "output": []}
    place = {"item_id": "item_05500b38c2cd9bfc00691c7c9d222481a3b595421266dab4", "output_index": 0}
    part = {"type": "output_text", "text": "", "annotations": []}
    if call:
        kind, opening = "response.function_call_arguments.delta", []
        item = {"type": "function_call", "call_id": "call_1", "name": "save", "arguments": ""}
        filled = {"arguments": whole}
    else:
        place |= {"content_index": 0}
        kind = "response.output_text.delta"
        opening = [typed("response.content_part.added", **place, part=part)]
        place |= {"logprobs": []}
        item = {"type": "message", "role": "assistant", "content": []}
        filled = {"content": [part | {"text": whole}]}
    item |= {"id": place["item_id"]}
    ending = {"status": "completed", "output": [item | filled]}
    return [
        typed("response.created", response=response),
        typed("response.output_item.added", output_index=0, item=item),
        *opening,
        *(typed(kind, sequence_number=n, **place, delta=d) for n, d in enumerate(deltas)),
        typed("response.output_item.done", output_index=0, item=item | filled),
        typed("response.completed", response=response | ending),
    ]


def anthropic_frames(deltas: list[str], call: bool) -> list[bytes]:
    usage = {"input_tokens": 9, "output_tokens": 1}
    message = {"id": "msg_1", "role": "assistant", "model": MODEL, "content": [], "usage": usage}
    block, kind, member = {"type": "text", "text": ""}, "text_delta", "text"
    if call:
        block = {"type": "tool_use", "id": "toolu_1", "name": "save", "input": {}}
        kind, member = "input_json_delta", "partial_json"
    return [
        typed("message_start", message=message),
        typed("content_block_start", index=0, content_block=block),
        *(typed("content_block_delta", index=0, delta={"type": kind, member: d}) for d in deltas),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        typed("message_stop"),
    ]


def gemini_frames(deltas: list[str], call: bool) -> list[bytes]:
    def chunk(part, count=0, **members):
        value = {
            "candidates": [{"content": {"parts": [part], "role": "model"}, **members, "index": 0}],
            "usageMetadata": {
                "promptTokenCount": 9,
                "candidatesTokenCount": count,
                "totalTokenCount": count + 9,
                "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 9}],
            },
            "modelVersion": MODEL,
            "responseId": "3noMaojQL_2s6tkPiO26qQ4",
        }
        return f"data: {to_json(value)}\r\n\r\n".encode()

    def fragment(text):
        piece = {"jsonPath": "$.note", "stringValue": text, "willContinue": True}
        return {"functionCall": {"partialArgs": [piece], "willContinue": True}}

    opening = [chunk({"functionCall": {"name": "save", "willContinue": True}})] if call else []
    return [
        *opening,
        *(chunk(fragment(d) if call else {"text": d}, n) for n, d in enumerate(deltas)),
        chunk({"text": ""}, len(deltas), finishReason="STOP"),
    ]


def chat_piece(chunk):
    for choice in chunk.choices:
        if choice.delta.tool_calls:
            return choice.delta.tool_calls[0].function.arguments
        return choice.delta.content
    return None


def responses_piece(event):
    kinds = ("response.output_text.delta", "response.function_call_arguments.delta")
    return event.delta if event.type in kinds else None


def anthropic_piece(event):
    if event.type != "content_block_delta":
        return None
    if event.delta.type == "text_delta":
        return event.delta.text
    return event.delta.partial_json if event.delta.type == "input_json_delta" else None


def gemini_piece(chunk):
    content = chunk.candidates and chunk.candidates[0].content
    return content and "".join(p.text or "" for p in content.parts or () if not p.thought)


def openai_client(http):
    kind = openai.OpenAI if isinstance(http, httpx2.Client) else openai.AsyncOpenAI
    return kind(api_key="key", base_url=URL, http_client=http)


def anthropic_client(http):
    kind = anthropic.Anthropic if isinstance(http, httpx2.Client) else anthropic.AsyncAnthropic
    return kind(api_key="key", base_url=URL, http_client=http)


def google_client(http):
    if isinstance(http, httpx2.Client):
        return genai.Client(api_key="key", http_options={"base_url": URL, "httpx_client": http})
    options = {"base_url": URL, "httpx_async_client": http}
    return genai.Client(api_key="key", http_options=options)


@dataclass(frozen=True)
class Dialect:
    name: str
    frames: Callable
    peer: str
    client: Callable
    create: Callable
    piece: Callable
    helper: Callable | None = None
    acreate: Callable | None = None


DIALECTS = [
    Dialect(
        "chat",
        chat_frames,
        "openai",
        openai_client,
        lambda sdk: sdk.chat.completions.create(model=MODEL, messages=PROMPT, stream=True),
        chat_piece,
        lambda sdk: sdk.chat.completions.stream(model=MODEL, messages=PROMPT),
    ),
    Dialect(
        "responses",
        responses_frames,
        "openai",
        openai_client,
        lambda sdk: sdk.responses.create(model=MODEL, input="Hello", stream=True),
        responses_piece,
        lambda sdk: sdk.responses.stream(model=MODEL, input="Hello"),
    ),
    Dialect(
        "anthropic",
        anthropic_frames,
        "anthropic",
        anthropic_client,
        lambda sdk: sdk.messages.create(model=MODEL, messages=PROMPT, max_tokens=9, stream=True),
        anthropic_piece,
        lambda sdk: sdk.messages.stream(model=MODEL, messages=PROMPT, max_tokens=9),
    ),
    Dialect(
        "gemini",
        gemini_frames,
        "google-genai",
        google_client,
        lambda sdk: sdk.models.generate_content_stream(model=MODEL, contents="Hello"),
        gemini_piece,
        acreate=lambda sdk: sdk.aio.models.generate_content_stream(model=MODEL, contents="Hello"),
    ),
]


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, chunks: list[bytes]) -> None:
        self.chunks = chunks

    def __iter__(self):
        return iter(self.chunks)

    async def __aiter__(self):
        for chunk in self.chunks:
            yield chunk


def serving(kind, bodies: list[list[bytes]]):
    """A client whose requests get the bodies in turn."""
    queue = deque(bodies)

    def answer(_request):
        queue.rotate()
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, stream=Body(queue[0]))

    return kind(transport=httpx2.MockTransport(answer))


PIECES = (llm.OutputTextDelta, llm.FunctionCallArgumentsDelta)


def with_read(http) -> str:
    with http.stream("POST", URL, json={"model": MODEL, "messages": PROMPT}) as response:
        stream = llm.read(response.iter_bytes())
        pieces = [event.delta for event in stream if type(event) in PIECES]
    assert stream.message.error is None
    return "".join(pieces)


async def with_aread(http) -> str:
    async with http.stream("POST", URL, json={"model": MODEL, "messages": PROMPT}) as response:
        stream = llm.aread(response.aiter_bytes())
        pieces = [event.delta async for event in stream if type(event) in PIECES]
    assert stream.message.error is None
    return "".join(pieces)


def with_sdk(dialect: Dialect, sdk) -> str:
    return "".join(filter(None, map(dialect.piece, dialect.create(sdk))))


async def with_async_sdk(dialect: Dialect, sdk) -> str:
    events = await (dialect.acreate or dialect.create)(sdk)
    return "".join([dialect.piece(event) or "" async for event in events])


def with_helper(dialect: Dialect, sdk) -> str:
    with dialect.helper(sdk) as stream:
        if dialect.name == "chat":
            events = (event.chunk for event in stream if event.type == "chunk")
            return "".join(filter(None, map(chat_piece, events)))
        return "".join(filter(None, map(dialect.piece, stream)))


def race(options, work, case, dialect, bodies, goal, ours=with_read, theirs=with_sdk) -> Row:
    with asyncio.Runner() as runner:
        is_async = ours is with_aread
        kind = httpx2.AsyncClient if is_async else httpx2.Client
        sdk = dialect.client(serving(kind, bodies))

        def contender(name, request):
            finish = runner.run if is_async else lambda answer: answer
            return Contender(name, lambda: [finish(request()) for _ in bodies])

        return compare(
            options,
            work,
            f"{dialect.name}, {case}",
            contender("midstream", partial(ours, serving(kind, bodies))),
            [contender(dialect.peer, partial(theirs, dialect, sdk))],
            amount=sum(b"".join(body).count(b"\ndata:") for body in bodies),
            goal=goal,
        )


def generated(dialect: Dialect, count: int, call: bool = False) -> list[bytes]:
    deltas = random.Random(0).choices(TOKENS, k=count)
    if call:
        deltas = ['{"note":"', *(to_json(delta)[1:-1] for delta in deltas), '"}']
    return dialect.frames(deltas, call)


def with_ids(frames: list[bytes]) -> list[bytes]:
    """The frames as a midstream server sends them."""
    head = b"id: ms_5f0c1d7e9a3b4c6d8e2f1a0b9c8d7e6f:%d\n"
    return [head % seq + frame.replace(b"\r", b"") for seq, frame in enumerate(frames)]


def generated_streams(options: Options) -> Iterator[Row]:
    count = options.size(4000)
    for dialect in DIALECTS:
        text = generated(dialect, count)
        cases = {
            "text, one frame a chunk": text,
            "text, 1400-byte chunks": cut(b"".join(text), 1400),
            "text, 16 KiB chunks": cut(b"".join(text), 16384),
        }
        # Google's SDK does not read ids, nor put streamed arguments together.
        if dialect.name != "gemini":
            cases["text with ids"] = with_ids(text)
            cases["a tool call"] = generated(dialect, count, call=True)
        for case, chunks in cases.items():
            yield race(options, "llm.read", case, dialect, [chunks], 15)
        for case, chunks in list(cases.items())[:3:2]:
            yield race(
                options, "llm.aread", case, dialect, [chunks], 15, with_aread, with_async_sdk
            )
        for case in ("text, one frame a chunk", "a tool call") if dialect.helper else ():
            work = "llm.read, against the accumulating helper"
            yield race(options, work, case, dialect, [cases[case]], 20, theirs=with_helper)


def both_read_alike(dialect: Dialect, frames: list[bytes]) -> bool:
    """The SDK refuses or misreads some recordings, and those cannot be timed."""
    http = serving(httpx2.Client, [frames])
    try:
        return with_read(http) == with_sdk(dialect, dialect.client(http))
    except (MidstreamError, ValueError, TypeError):
        return False


def recorded(dialect: Dialect) -> list[list[bytes]]:
    return [re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", s)[:-1] for s in recordings(dialect.name)]


def real_streams(options: Options) -> Iterator[Row]:
    for dialect in DIALECTS:
        bodies = [frames for frames in recorded(dialect) if both_read_alike(dialect, frames)]
        groups = [
            ("recordings of under 50 events", [body for body in bodies if len(body) < 50], 6),
            ("longer recordings", [body for body in bodies if len(body) >= 50], 8),
        ]
        for case, group, goal in groups:
            if group:
                yield race(options, "llm.read", case, dialect, group, goal)


def agent_frames(count: int) -> list[bytes]:
    ids = {"taskId": "0b9f6c1e-52d7-4f0a-9c3e", "contextId": "7a1d8e4b-2f60-4c1b-8d5a"}

    def piece(text):
        artifact = {"artifactId": "answer", "parts": [{"text": text}]}
        return {"artifactUpdate": {**ids, "artifact": artifact, "append": True}}

    results = [
        {"task": {"id": ids["taskId"], "status": {"state": "TASK_STATE_WORKING"}}},
        *map(piece, random.Random(0).choices(TOKENS, k=count)),
        {"statusUpdate": {**ids, "status": {"state": "TASK_STATE_COMPLETED"}}},
    ]
    responses = ({"jsonrpc": "2.0", "id": 1, "result": result} for result in results)
    return [f"data: {to_json(response)}\r\n\r\n".encode() for response in responses]


def take_in(format: formats.Format | None, bodies: list[list[bytes]]) -> list[bool]:
    """What a relay does with each body before it logs the events. Returns which were whole."""
    verdicts = []
    for chunks in bodies:
        intake = formats.Intake(format, max_event_bytes=2**26)
        for chunk in chunks:
            intake.push(chunk)
        intake.finish()
        verdicts.append(intake.judge.whole)
    return verdicts


def ending_check(options: Options) -> Iterator[Row]:
    def row(case, bodies, format=None):
        run = partial(take_in, format, bodies)
        assert any(run())
        cost = 1e6 * best_times(options, [run])[0] / sum(map(len, bodies))
        return Row("The ending check", case, cost, "µs an event", goal=2, lower_is_better=True)

    count = options.size(4000)
    for dialect in DIALECTS:
        text = [frame.replace(b"\r", b"") for frame in generated(dialect, count)]
        cases = {
            "text": [text],
            "text with CRLF": [[frame.replace(b"\n", b"\r\n") for frame in text]],
            "text with ids": [with_ids(text)],
            "a tool call": [generated(dialect, count, call=True)],
            "recordings": recorded(dialect),
        }
        for case, bodies in cases.items():
            if bodies:
                yield row(f"{dialect.name}, {case}", bodies)
    yield row("A2A, text with CRLF", [agent_frames(count)], formats.a2a_format(Spelling.V1, "1"))


def drain(chunks) -> llm.Message:
    stream = llm.read(chunks)
    deque(stream, maxlen=0)
    return stream.message


def growth(options: Options) -> Iterator[Row]:
    """Ten times the deltas should take about ten times as long, and memory follow the answer."""
    for dialect in DIALECTS:
        small, large = (generated(dialect, options.size(n), call=True) for n in (20_000, 200_000))
        times = best_times(Options(quick=True), [partial(drain, small), partial(drain, large)])
        case = f"{dialect.name}, a tool call of 200,000 deltas"
        unit = "times the time of a tenth"
        yield Row("llm.read", case, times[1] / times[0], unit, goal=12, lower_is_better=True)

        tracemalloc.start()
        drain(large)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        share = 100 * peak / sum(map(len, large))
        yield Row("llm.read", case, share, "% of the stream's size in memory", lower_is_better=True)


def child_seconds(code: str, cache: str) -> float:
    environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def importing(options: Options) -> Iterator[Row]:
    programs = ("pass", "import midstream.llm", "import openai")
    # Both get cached bytecode, as after an ordinary install: the first round writes it.
    with tempfile.TemporaryDirectory() as cache:
        rounds = [[child_seconds(code, cache) for code in programs] for _ in range(options.rounds)]
    bare, ours, theirs = (1000 * min(times) for times in zip(*rounds, strict=True))
    case = "beyond Python's own start"
    yield Row("import midstream.llm", case, ours - bare, "ms", "openai", theirs - bare, 10, True)


def run(options: Options) -> Iterator[Row | Spoiled]:
    return in_parts(options, generated_streams, real_streams, ending_check, growth, importing)
