"""The contenders as ASGI apps. `python -m benchmarks.load.apps NAME PORT [STORE]` serves one.

Each has those of these routes that it is timed on:

- `GET /answer/KEY?count=&rate=` begins a stream and serves it.
- `POST /streams/KEY?count=&rate=` begins one, which `GET /streams/KEY` serves to any reader.
- `POST /release` lets the streams go that were begun with `&held`.
"""

import asyncio
import sys
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from benchmarks.load.events import pool, produce

FRAME = "data: {}\n\n"

gates: list[asyncio.Future[None]] = []
tasks: set[asyncio.Task[None]] = set()


def source(request: Request, template: str = "{}") -> AsyncIterator[str]:
    query, gate = request.query_params, None
    if "held" in query:
        gates.append(gate := asyncio.get_running_loop().create_future())
    key = int(request.path_params["key"])
    return produce(key, int(query["count"]), float(query["rate"]), template, gate)


async def release(request: Request) -> Response:
    while gates:
        gates.pop().set_result(None)
    return Response()


def in_background(coroutine) -> None:
    tasks.add(task := asyncio.create_task(coroutine))
    task.add_done_callback(tasks.discard)


def application(answer, begin=None, read=None, *routes: Route) -> Starlette:
    routes += Route("/answer/{key}", answer), Route("/release", release, methods=["POST"])
    if begin:
        routes += Route("/streams/{key}", begin, methods=["POST"]), Route("/streams/{key}", read)
    return Starlette(routes=routes)


def hub(store: str = "memory://", *, wrapped: bool = False, check_endings: bool = True):
    from midstream.asgi.starlette import ReplyResponse
    from midstream.hub import Hub

    hub = Hub(store, check_endings=check_endings)

    async def respond(stream_id: str, request: Request):
        reply = await hub.reply(stream_id, request.headers.get("last-event-id"))
        if wrapped:
            return StreamingResponse(reply.body, reply.status, reply.headers)
        return ReplyResponse(reply)

    async def answer(request):
        return await respond(await hub.start(source(request)), request)

    async def begin(request):
        await hub.start(source(request), stream_id=request.path_params["key"])
        return Response()

    async def read(request):
        return await respond(request.path_params["key"], request)

    return application(answer, begin, read)


def topics(store: str = "memory://"):
    from midstream.asgi.starlette import follow_topic, start_topic
    from midstream.hub import Hub

    hub = Hub(store)

    async def answer(request):
        return await start_topic(request, hub.topic(request.path_params["key"]), source(request))

    async def read(request):
        return await follow_topic(request, hub.topic(request.path_params["key"]))

    return application(answer, None, None, Route("/streams/{key}", read))


def sse_starlette():
    from sse_starlette import EventSourceResponse

    readers: dict[str, list[asyncio.Queue[str | None]]] = {}

    async def answer(request):
        return EventSourceResponse(source(request))

    # It keeps no log, so a shared stream is a queue for each reader.
    async def broadcast(texts, queues):
        async for text in texts:
            for queue in queues:
                queue.put_nowait(text)
        for queue in queues:
            queue.put_nowait(None)

    async def drain(queue):
        while (text := await queue.get()) is not None:
            yield text

    async def begin(request):
        queues = readers[request.path_params["key"]] = []
        in_background(broadcast(source(request), queues))
        return Response()

    async def read(request):
        readers[request.path_params["key"]].append(queue := asyncio.Queue())
        return EventSourceResponse(drain(queue))

    return application(answer, begin, read)


def rakaia():
    from rakaia import StreamStore, create_app

    store = StreamStore()
    server = create_app(store=store)

    async def write(path, texts):
        async for text in texts:
            store.append(path, text.encode())
        store.close_stream(path)

    async def begin(request):
        path = f"/{request.path_params['key']}"
        store.create(path, content_type="text/plain")
        in_background(write(path, source(request)))
        return Response()

    async def read(request):
        target = {"path": f"/{request.path_params['key']}", "query_string": b"offset=-1&live=sse"}
        return lambda scope, receive, send: server(scope | target, receive, send)

    async def answer(request):
        await begin(request)
        return await read(request)

    return application(answer, begin, read)


def resumable_stream(store: str):
    from fastapi_resumable_stream import ResumableStream, streaming_response
    from redis.asyncio import Redis

    # It needs a connection for each reader, and loses streams with redis-py's default pool.
    streams = ResumableStream(Redis.from_url(store, max_connections=100_000))

    async def answer(request):
        texts = source(request, FRAME)
        return streaming_response(await streams.start(request.path_params["key"], lambda: texts))

    return application(answer)


def bare():
    """An app that knows nothing of resuming."""

    async def answer(request):
        return StreamingResponse(source(request, FRAME), media_type="text/event-stream")

    async def plain(request):
        return JSONResponse({"key": request.path_params["key"]})

    return application(answer, None, None, Route("/plain/{key}", plain))


def model():
    """A Chat Completions server. Its prompt is `KEY COUNT RATE`."""

    async def complete(request):
        prompt = (await request.json())["messages"][0]["content"]
        frames = produce(*map(int, prompt.split()), FRAME)
        return StreamingResponse(frames, media_type="text/event-stream")

    return Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])


def resumable(app, store: str = "memory://"):
    from midstream.asgi import Resumable
    from midstream.hub import Hub

    app.add_middleware(Resumable, hub=Hub(store))
    return app


APPS = {
    "hub": hub,
    "hub in StreamingResponse": lambda: hub(wrapped=True),
    "hub, unchecked": lambda: hub(check_endings=False),
    "topics": topics,
    "sse-starlette": sse_starlette,
    "rakaia-streams": rakaia,
    "fastapi-resumable-stream": resumable_stream,
    "bare": bare,
    "resumable bare": lambda: resumable(bare()),
    "resumable sse-starlette": lambda: resumable(sse_starlette()),
    "model": model,
    "resumable model": lambda store: resumable(model(), store),
}

if __name__ == "__main__":
    name, port, *arguments = sys.argv[1:]
    pool(), pool(FRAME)
    uvicorn.run(
        APPS[name](*arguments),
        host="127.0.0.1",
        port=int(port),
        loop="uvloop",
        http="httptools",
        log_level="warning",
    )
