"""Apps for real servers to load. The environment variable STORE names their hub's store."""

import asyncio
import os

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from sse_starlette import EventSourceResponse

from midstream.asgi import Resumable
from midstream.hub import Hub

app = FastAPI()
app.add_middleware(Resumable, hub=Hub(os.environ.get("STORE", "memory://")), shutdown_grace=0.1)
runs = {"started": 0, "closed": 0}


async def count(to, fail=False):
    runs["started"] += 1
    try:
        for n in range(to):
            yield f"{n} é"
            await asyncio.sleep(0.01)
        if fail:
            raise RuntimeError
    finally:
        runs["closed"] += 1


@app.post("/plain")
async def plain(to: int, fail: bool = False):
    frames = (f"data: {data}\n\n" async for data in count(to, fail))
    return StreamingResponse(frames, media_type="text/event-stream")


@app.post("/sse-starlette")
async def sse_starlette(to: int):
    return EventSourceResponse(count(to))


@app.get("/quick")
async def quick():
    async def frames():
        yield "data: a\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream")


@app.get("/runs")
async def get_runs():
    return runs
