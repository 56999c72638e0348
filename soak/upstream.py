"""The mock model server, which notes every event that it sends."""

import asyncio
import json
import random
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import NamedTuple

from aiohttp import web

from soak.records import digest

WORDS = ["Rivers ", "run ", "é", "😀 ", "to\n", "海", "\u2028", "data: ", ": end\n", "sea. "]


class Dialect(NamedTuple):
    """The events of an answer, each as its name and its payload."""

    opening: list[tuple]
    delta: Callable[[str], tuple]
    closing: list[tuple]


def _chat(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return None, {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}


def _anthropic(type, **members):
    return type, {"type": type, **members}


DIALECTS = {
    "plain": Dialect([], lambda text: ("delta" if len(text) % 2 else None, {"text": text}), []),
    "chat": Dialect(
        [_chat(role="assistant")],
        lambda text: _chat(content=text),
        [_chat("stop"), (None, "[DONE]")],
    ),
    "anthropic": Dialect(
        [
            _anthropic("message_start", message={"id": "m", "role": "assistant", "content": []}),
            _anthropic("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ],
        lambda text: _anthropic(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": text}
        ),
        [
            _anthropic("content_block_stop", index=0),
            _anthropic("message_delta", delta={"stop_reason": "end_turn"}),
            _anthropic("message_stop"),
        ],
    ),
}


class Upstream:
    """Answers `POST /<number>` with the script of that stream."""

    def __init__(self, run):
        self._run = run
        self.answering = 0

    @asynccontextmanager
    async def serving(self):
        self._server = web.Server(self._answer, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(self._server, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self
        finally:
            await runner.cleanup()

    def close_idle_connections(self):
        """Spares the wait for a relay's pool to let them go."""
        self._server.pre_shutdown()

    async def _answer(self, request):
        if request.method != "POST":  # the relay asks whether this is midstream
            return web.Response(status=405)
        stream = self._run.streams[int(request.path[1:])]
        stream.requests += 1
        stream.relay_port = request.transport.get_extra_info("peername")[1]
        script = stream.script
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.answering += 1
        try:
            with suppress(ConnectionError):
                await request.read()
                await asyncio.sleep(script.think)
                await response.prepare(request)
                await self._send_events(stream, response)
                stream.finished = script.break_after is None
                stream.broke = not stream.finished
                if stream.finished or script.breaks_cleanly:
                    await response.write_eof()
                else:
                    request.transport.close()
        finally:
            self.answering -= 1
            stream.stopped_at = monotonic()
        return response

    async def _send_events(self, stream, response):
        script = stream.script
        draw = random.Random(f"{self._run.settings.seed} events {stream.number}")
        dialect = DIALECTS[script.dialect]

        async def send(name, payload):
            indent = draw.choice([None, None, 0])
            is_text = isinstance(payload, str)
            data = payload if is_text else json.dumps(payload, ensure_ascii=False, indent=indent)
            lines = [f"event: {name}"] if name else []
            lines += [f"data: {line}" for line in data.split("\n")]
            stream.digests.append(digest(name, data))
            stream.sent_at.append(monotonic())
            await response.write("\n".join([*lines, "\n"]).encode())

        for event in dialect.opening:
            await send(*event)
        for index in range(script.break_after or script.events):
            if draw.random() < 0.75:  # the others come in bursts
                await asyncio.sleep(draw.uniform(0, script.pause * 2 / 0.75))
            words = "".join(draw.choices(WORDS, k=draw.randint(1, 20)))
            await send(*dialect.delta(f"<{stream.number} {index}>{words}{'x' * script.padding}"))
        if script.break_after is None:
            for event in dialect.closing:
                await send(*event)
