"""The chat's routes, and all that it has to do with midstream.

Each conversation is a topic, and each answer is a stream of it. The hub writes a stream to its
store whether or not anyone is reading, so any tab on any worker can follow or stop it.
"""

import json
import os
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from midstream import StreamFailed, UnknownStream
from midstream.asgi.starlette import follow_topic, start_topic
from midstream.hub import Hub

from . import accounts, database, history, model
from .accounts import SignedIn
from .history import Chat

STATIC = Path(__file__).with_name("static")

hub = Hub(os.environ.get("STORE") or f"sqlite:///{database.FOLDER}/streams.db")

app = FastAPI(openapi_url=None)
app.include_router(accounts.router)
app.mount("/static", StaticFiles(directory=STATIC))
app.mount("/midstream", StaticFiles(packages=[("midstream", "client/browser")]))


def topic_of(chat: Chat):
    # With the user in its name, nobody else can reach it.
    return hub.topic(f"{chat.session.user}/{chat.id}")


@app.post("/chats/{id}/stream")
async def ask(
    request: Request,
    chat: Chat,
    question: Annotated[str, Body(embed=True, min_length=1, max_length=20_000)],
):
    async def answer():
        async with aclosing(model.generate(await load_turns(chat))) as pieces:
            async for piece in pieces:
                yield {"type": "text-delta", "delta": piece}

    return await start_turn(request, chat, question, answer())


@app.api_route("/chats/{id}/stream", methods=["GET", "DELETE"])
async def follow_or_stop(request: Request, chat: Chat):
    return await follow_topic(request, topic_of(chat), allowed=chat.session.is_open)


async def start_turn(request: Request, chat: Chat, question: str, answer):
    return await start_topic(
        request,
        topic_of(chat),
        answer,
        on_start=lambda stream_id: chat.begin_turn(stream_id, question),
        on_end=lambda status: save_answer(status.stream_id, status.state),
        allowed=chat.session.is_open,
    )


async def save_answer(stream_id: str, state: str):
    """Saves the text that the stream holds, which is what its readers saw."""
    pieces = []
    try:
        async for event in hub.events(stream_id):
            pieces.append(text_of(event))
        state = "completed"
    except (StreamFailed, UnknownStream):
        pass  # It was stopped, failed or has expired. What came before is kept.
    return await history.end_turn(stream_id, "".join(pieces), state)


def text_of(event) -> str:
    """What an event adds to the answer: ours, or in the recipes the AI SDK's or AG-UI's."""
    part = {} if event.data == "[DONE]" else json.loads(event.data)
    return part["delta"] if part.get("type") in ("text-delta", "TEXT_MESSAGE_CONTENT") else ""


@app.get("/chats/{id}")
async def load_turns(chat: Chat):
    """Each turn either has its answer, or is running and has it in its stream."""
    turns = await chat.turns()
    current = await topic_of(chat).current()
    for turn in turns:
        if turn["stream_id"] == current:
            turn.update(answer="", state="running")
        elif turn["state"] == "running":  # It has just ended, or its worker died before on_end.
            turn.update(await save_answer(turn["stream_id"], "failed"))
    return turns


@app.get("/chats")
async def list_chats(session: SignedIn):
    return {"name": session.name, "chats": await history.chats_of(session.user)}


@app.get("/")
async def page():
    return FileResponse(STATIC / "index.html")


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError):
    """FastAPI's own answer repeats the input, which may be a password or no valid text."""
    problem = error.errors()[0]
    return JSONResponse({"detail": f"{problem['loc'][-1]}: {problem['msg']}"}, 422)
