"""A mock model server, and the official SDKs' ways of calling it."""

import asyncio
import json
from collections import Counter

import anthropic
import httpx2
import openai

WORDS = ["Rivers ", "run ", "é", "😀 ", "to\n", "the ", "海", "\u2028", "data: ", "sea. "] * 3
TEXT = "".join(WORDS)
MESSAGES = [{"role": "user", "content": "Where do rivers go?"}]


def frame(payload, named=False, ensure_ascii=False):
    name = f"event: {payload['type']}\n" if named else ""
    return f"{name}data: {json.dumps(payload, ensure_ascii=ensure_ascii)}\n\n".encode()


def chat_frames(words):
    def chunk(choices, **more):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        return frame({**head, "model": "mock", "choices": choices, **more})

    def choice(delta, finish_reason=None):
        return chunk([{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    usage = {"prompt_tokens": 5, "completion_tokens": len(words), "total_tokens": 5 + len(words)}
    return [
        choice({"role": "assistant", "content": ""}),
        *(choice({"content": word}) for word in words),
        choice({}, "stop"),
        chunk([], usage=usage),
        b"data: [DONE]\n\n",
    ]


def responses_frames(words):
    text = "".join(words)
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "mock"}
    item = {"id": "msg_1", "type": "message", "role": "assistant"}
    part = {"type": "output_text", "annotations": []}
    done = {**item, "status": "completed", "content": [{**part, "text": text}]}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    usage = {"input_tokens": 5, "output_tokens": len(words), "total_tokens": 5 + len(words)}
    completed = {**response, "status": "completed", "output": [done], "usage": usage}
    events = [
        ("created", {"response": {**response, "status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": {**item, "content": []}}),
        ("content_part.added", {**place, "part": {**part, "text": ""}}),
        *(("output_text.delta", {**place, "delta": word, "logprobs": []}) for word in words),
        ("output_text.done", {**place, "text": text, "logprobs": []}),
        ("content_part.done", {**place, "part": {**part, "text": text}}),
        ("output_item.done", {"output_index": 0, "item": done}),
        ("completed", {"response": completed}),
    ]
    return [
        frame({"type": f"response.{name}", "sequence_number": number, **fields}, named=True)
        for number, (name, fields) in enumerate(events)
    ]


def anthropic_frames(words):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock"}
    usage = {"input_tokens": 5, "output_tokens": 1}
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": len(words)}}
    events = [
        ("message_start", {"message": {**message, "content": [], "usage": usage}}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *(
            ("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": word}})
            for word in words
        ),
        ("content_block_stop", {"index": 0}),
        ("message_delta", ending),
        ("message_stop", {}),
    ]
    return [frame({"type": name, **fields}, named=True) for name, fields in events]


FRAMES = {
    "/v1/chat/completions": chat_frames,
    "/v1/responses": responses_frames,
    "/v1/messages": anthropic_frames,
}


class MockModel:
    """An ASGI app that streams `words` in the dialect of the request's path.

    It pauses for `delay` seconds after each frame and for `linger` before it ends the body, and
    raises once it has sent `fail_after` frames. All of these can be changed between requests.
    `calls` counts the requests by path; `finished` and `abandoned` count the answers that it
    completed and those that it stopped because its client had left.
    """

    def __init__(self, words=WORDS, *, delay=0.0, linger=0.0, fail_after=None):
        self.words = words
        self.delay = delay
        self.linger = linger
        self.fail_after = fail_after
        self.calls = Counter()
        self.finished = 0
        self.abandoned = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
            return
        self.calls[scope["path"]] += 1
        while (await receive()).get("more_body"):
            pass
        if scope["path"] not in FRAMES:
            await send({"type": "http.response.start", "status": 404, "headers": []})
            await send({"type": "http.response.body"})
            return
        left = asyncio.ensure_future(receive())
        try:
            await self._answer(FRAMES[scope["path"]](self.words), send, left)
        finally:
            left.cancel()

    async def _answer(self, frames, send, left):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for count, body in enumerate(frames):
            if left.done():
                self.abandoned += 1
                return
            if count == self.fail_after:
                raise RuntimeError("the mock model broke down")
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await (asyncio.wait([left], timeout=self.delay) if self.delay else asyncio.sleep(0))
        await asyncio.sleep(self.linger)
        self.finished += 1
        await send({"type": "http.response.body"})


class Caller:
    """One way to stream an answer with an official SDK.

    `call` and `acall` return every event that the SDK yielded, as dicts, which `text` joins.
    Without `http_client` the SDK gets a plain httpx2 client. The SDK never retries.
    """

    def __init__(self, path, helper):
        self.path = path
        self.helper = helper

    def __repr__(self):
        return f"{self.path.rpartition('/')[2]}-{'stream' if self.helper else 'create'}"

    def open(self, url, http_client=None, *, asynchronous=False):
        """What the SDK's method returns: a stream, its context manager, or a coroutine."""
        options = {"api_key": "test-key", "http_client": http_client, "max_retries": 0}
        if self.path == "/v1/messages":
            sdk = anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic
            resource = sdk(base_url=url, **options).messages
            request = {"messages": MESSAGES, "max_tokens": 100}
        else:
            sdk = openai.AsyncOpenAI if asynchronous else openai.OpenAI
            client = sdk(base_url=f"{url}/v1", **options)
            if self.path == "/v1/responses":
                resource, request = client.responses, {"input": MESSAGES}
            else:
                resource, request = client.chat.completions, {"messages": MESSAGES}
        if self.helper:
            return resource.stream(model="mock", **request)
        return resource.create(model="mock", stream=True, **request)

    async def aopen(self, url, http_client=None):
        """The async context manager of the SDK's stream."""
        opened = self.open(url, http_client, asynchronous=True)
        return opened if self.helper else await opened

    def call(self, url, http_client=None):
        if http_client is None:
            with httpx2.Client(timeout=60) as plain:
                return self.call(url, plain)
        with self.open(url, http_client) as stream:
            return [event.model_dump(warnings=False) for event in stream]

    async def acall(self, url, http_client=None):
        if http_client is None:
            async with httpx2.AsyncClient(timeout=60) as plain:
                return await self.acall(url, plain)
        async with await self.aopen(url, http_client) as stream:
            return [event.model_dump(warnings=False) async for event in stream]

    @staticmethod
    def text(events):
        pieces = []
        for event in events:
            match event:
                case (
                    {"choices": [{"delta": {"content": str(piece)}}]}
                    | {"type": "content.delta" | "response.output_text.delta", "delta": piece}
                    | {"type": "content_block_delta", "delta": {"text": piece}}
                ):
                    pieces.append(piece)
        return "".join(pieces)


CALLERS = [Caller(path, helper) for path in FRAMES for helper in (False, True)]
