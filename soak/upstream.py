"""The mock model server, which notes every event that it sends."""

import asyncio
import json
import random
from contextlib import asynccontextmanager, suppress
from time import monotonic

from aiohttp import web

from soak.records import digest

WORDS = ["Rivers ", "run ", "é", "😀 ", "to\n", "海", "\u2028", "data: ", ": end\n", "sea. "]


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
        stream = self._run.streams[int(request.path[1:])]
        stream.requests += 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.answering += 1
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                await self._send_events(stream, response)
                if stream.script.break_after is None:
                    stream.finished = True
                    await response.write_eof()
                else:
                    stream.broke = True
                    request.transport.close()
        finally:
            self.answering -= 1
            stream.stopped_at = monotonic()
        return response

    async def _send_events(self, stream, response):
        script = stream.script
        draw = random.Random(f"{self._run.settings.seed} events {stream.number}")
        for index in range(script.break_after or script.events):
            if draw.random() < 0.75:  # the others come in bursts
                await asyncio.sleep(draw.uniform(0, script.pause * 2 / 0.75))
            text = "".join(draw.choices(WORDS, k=draw.randint(1, 20))) + "x" * script.padding
            payload = {"stream": stream.number, "index": index, "text": text}
            data = json.dumps(payload, ensure_ascii=False, indent=draw.choice([None, None, 0]))
            name = draw.choice([None, "delta"])
            lines = [f"event: {name}"] if name else []
            lines += [f"data: {line}" for line in data.split("\n")]
            stream.digests.append(digest(name, data))
            stream.sent_at.append(monotonic())
            await response.write("\n".join([*lines, "\n"]).encode())
