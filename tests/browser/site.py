"""An app with a login, one route under `Resumable`, and topics with routes of their own."""

import asyncio
from collections import Counter, defaultdict

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse
from starlette.routing import Mount, Route

from midstream.asgi import Resumable
from midstream.asgi.starlette import follow_topic, start_topic
from midstream.hub import Hub
from tests.support.node import CLIENT

WORDS = [f"é{number}海😀" for number in range(40)]
PAGE = """<!doctype html>
<script type="importmap">{"imports": {"midstream-client": "./client.js"}}</script>
<body data-desk="%s"><script type="module" src="jobs.js"></script>"""


class Site:
    """Each answer has a name, by which `calls` counts it and `endings` says how it ended.

    `?wait=headers` or `?wait=words` holds it before those, or half way, until it is in `released`.
    """

    def __init__(self, store, jobs_script):
        self.calls = Counter()
        self.endings = defaultdict(list)
        self.released = set()
        self._hub = Hub(store, heartbeat=0.5)
        words = Starlette(routes=[Route("/words/{name}", self._words, methods=["POST"])])
        api = Starlette(
            routes=[
                Route("/chats/{name}", self._ask, methods=["POST"]),
                Route("/chats/{name}/stream", self._follow, methods=["GET", "DELETE"]),
                Mount("/", Resumable(words, self._hub)),
            ]
        )
        across_origins = CORSMiddleware(
            _signed_in(api),
            allow_origin_regex=r"http://127\.0\.0\.1:\d+",
            allow_credentials=True,
            allow_methods=["*"],
            allow_headers=["*"],
        )
        self.app = Starlette(
            routes=[
                Route("/", self._page),
                Route("/client.js", FileResponse(CLIENT)),
                Route("/jobs.js", FileResponse(jobs_script)),
                Mount("/api", across_origins),
            ]
        )

    async def _page(self, request):
        response = HTMLResponse(PAGE % request.query_params["desk"])
        response.set_cookie("session", "ada", httponly=True)
        return response

    async def _words(self, request):
        await request.body()
        name = await self._begin(request)
        frames = (f"data: {word}\n\n" async for word in self._generate(request, name))
        return StreamingResponse(frames, media_type="text/event-stream")

    async def _ask(self, request):
        await request.body()
        name = request.path_params["name"]

        async def answer():
            async for word in self._generate(request, await self._begin(request)):
                yield word

        return await start_topic(request, self._hub.topic(name), answer())

    async def _follow(self, request):
        return await follow_topic(request, self._hub.topic(request.path_params["name"]))

    async def _begin(self, request):
        name = request.path_params["name"]
        self.calls[name] += 1
        await self._hold(request, "headers")
        return name

    async def _generate(self, request, name):
        for word in WORDS:
            if word == WORDS[len(WORDS) // 2]:
                await self._hold(request, "words")
            yield word
            await asyncio.sleep(0)
        self.endings[name].append("finished")

    async def _hold(self, request, stage):
        name = request.path_params["name"]
        try:
            while request.query_params.get("wait") == stage and name not in self.released:
                if stage == "headers" and await request.is_disconnected():
                    self.endings[name].append("cancelled")
                    raise HTTPException(499)
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.endings[name].append("cancelled")
            raise


def _signed_in(app):
    async def guarded(scope, receive, send):
        request = Request(scope)
        known = request.cookies.get("session") or request.headers.get("authorization")
        await (app if known else Response(status_code=401))(scope, receive, send)

    return guarded
