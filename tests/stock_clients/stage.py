"""The servers that stock clients are pointed at.

A case is a base URL, `/<api>/<scenario>/<name>`, below which a client may ask for any path.
`Source` plays the scenario in that API's events, and `Stage` puts the middleware around it.
"""

import asyncio
from collections import Counter, defaultdict

from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import HTMLResponse, StreamingResponse

from midstream.asgi import Resumable
from midstream.hub import Hub
from midstream.sse import wire
from tests.stock_clients.answers import ANSWERS
from tests.support.waiting import eventually

HEARTBEAT = 0.03
# The frames that are sent before something goes wrong.
OPENING = 6
HEARTBEATS = (wire.HEARTBEAT, b"\n")
_HEARTBEAT_HEADER = wire.HEARTBEAT_HEADER.lower().encode()


def case_of(path):
    return tuple(f"{path}//".split("/")[1:4])


def _sleep(case, has_begun):
    return asyncio.sleep(10 * HEARTBEAT)


class Source:
    """An app that knows nothing of midstream. `calls` counts its answers by case.

    It awaits `pause` before its first event, and again once it has begun.
    """

    def __init__(self, pause=_sleep):
        self.calls = Counter()
        self._pause = pause

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        case = case_of(scope["path"])
        if case[0] not in ANSWERS:
            await HTMLResponse("<title>Stock clients</title>")(scope, receive, send)
            return
        self.calls[case] += 1
        while (await receive()).get("more_body"):
            pass
        headers = {"x-vercel-ai-ui-message-stream": "v1"} if case[0] == "ai-sdk" else {}
        response = StreamingResponse(self._play(case), 200, headers, "text/event-stream")
        await response(scope, receive, send)

    async def _play(self, case):
        api, scenario, _ = case
        frames = ANSWERS[api]
        await self._pause(case, False)
        if scenario == "fails-first":
            raise RuntimeError("the source broke down")
        for frame in frames[:OPENING]:
            yield frame
        await self._pause(case, True)
        if scenario == "failed":
            raise RuntimeError("the source broke down")
        if scenario == "truncated":
            yield frames[OPENING][:-20]
            return
        for frame in frames[OPENING:]:
            yield frame


class Stage:
    """`Resumable` around a `Source`, with what a scenario needs from outside the app.

    `bodies` has, by case, the chunks of each response that went to the client.
    """

    def __init__(self):
        self.source = Source(self._pause)
        self.bodies = defaultdict(list)
        self._stream_ids = {}
        self._hub = Hub(heartbeat=HEARTBEAT)
        self._quiet_hub = Hub()
        # A drop is hardest to see behind Starlette's `@app.middleware("http")`, which hides a cut.
        self._impatient_hub = Hub(heartbeat=HEARTBEAT, stall_timeout=0.5)
        impatient = Resumable(self.source, self._impatient_hub)
        self._app = Resumable(self.source, self._hub)
        self._apps_by_scenario = {
            "dropped": BaseHTTPMiddleware(impatient, lambda request, app: app(request)),
            "at-once": Resumable(self.source, self._quiet_hub),
        }
        self._begun = set()
        self._heartbeats = defaultdict(asyncio.Event)
        self._dropped = defaultdict(asyncio.Event)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            async with self._hub, self._quiet_hub, self._impatient_hub:
                await receive()
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
            return
        case = case_of(scope["path"])
        is_first, chunks = not self.bodies[case], []
        self.bodies[case].append(chunks)

        async def tap(message):
            headers = dict(message.get("headers", ()))
            if location := headers.get(wire.LOCATION_HEADER.lower().encode()):
                self._stream_ids[case] = location.decode().rpartition("=")[2]
            if _HEARTBEAT_HEADER in headers:
                # On a busy machine, our clients would give up on such quick heartbeats.
                message = {**message, "headers": [*(headers | {_HEARTBEAT_HEADER: b"15"}).items()]}
            chunk = message.get("body", b"")
            if is_first and "cut-first" in case and chunk == wire.HEARTBEAT:
                raise ConnectionResetError
            if is_first and "dropped" in case and b"data:" in chunk:
                await self._stall(case)
            chunks.append(chunk)
            await send(message)
            if b"data:" in chunk:
                self._begun.add(case)
            elif chunk in HEARTBEATS:
                self._heartbeats[case, case in self._begun].set()

        await self._apps_by_scenario.get(case[1], self._app)(scope, receive, tap)

    async def _stall(self, case):
        """Accept nothing, as a full socket does, until the server has given up on the reader."""

        async def is_dropped():
            return not (await self._impatient_hub.status(self._stream_ids[case])).readers

        await eventually(is_dropped)
        self._dropped[case].set()

    async def _pause(self, case, has_begun):
        if has_begun and "dropped" in case:
            await self._dropped[case].wait()
        elif "at-once" not in case:
            await self._heartbeats[case, has_begun].wait()
        if has_begun and "cancelled" in case:
            await self._hub.cancel(self._stream_ids[case])
