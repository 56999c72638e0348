"""The example and its recipes, as a worker that the tests can hold up around `on_end`."""

import json
import os

import httpx2
from fastapi.responses import FileResponse, HTMLResponse

from examples.chat import app as example
from examples.chat import database, history, model
from examples.chat.recipes.server import app
from midstream.hub import Hub

example.hub = Hub(f"sqlite:///{database.FOLDER}/streams.db", **json.loads(os.environ["HUB"]))

gates = httpx2.AsyncClient(base_url=model.UPSTREAM, timeout=60)
end_turn = history.end_turn


async def end_turn_at_the_tests_pace(*arguments):
    await gates.get("/saving")
    saved = await end_turn(*arguments)
    await gates.get("/saved")
    return saved


history.end_turn = end_turn_at_the_tests_pace


@app.get("/react")
def react_page():
    return HTMLResponse('<div id="root"></div><script type="module" src="/bundle.js"></script>')


@app.get("/bundle.js")
def bundle():
    return FileResponse(database.FOLDER / "bundle.js")
