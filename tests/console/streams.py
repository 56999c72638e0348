"""Streams for the console to show, and its routes as the page uses them."""

import json
from contextlib import suppress

import httpx2

from midstream.errors import StreamEnded
from midstream.server._admin import admin_app
from midstream.server._metrics import Metrics
from midstream.sse import decode


def chat(text=None, finish=None, **delta):
    """One chunk of a Chat Completions stream."""
    delta = {"content": text, **delta}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c1", "object": "chat.completion.chunk", "model": "m1", "choices": [choice]}


def call(name, arguments, index=0):
    function = {"name": name, "arguments": arguments}
    return chat(tool_calls=[{"index": index, "id": f"call{index}", "function": function}])


STOP = chat(finish="stop")


def status(state, text=None):
    message = text and {"messageId": text, "role": "ROLE_AGENT", "parts": [{"text": text}]}
    fields = {"state": f"TASK_STATE_{state}", "message": message}
    return {"statusUpdate": {"taskId": "t1", "status": fields}}


def artifact(name, part, append=False):
    fields = {"artifactId": name, "name": name, "parts": [part]}
    return {"artifactUpdate": {"taskId": "t1", "artifact": fields, "append": append}}


async def write(hub, values, stream_id=None, *, singly=False, kind=None):
    """Write a stream, which the hub fails if its events do not make a whole answer."""
    with suppress(StreamEnded):
        async with hub.writer(stream_id, kind=kind) as writer:
            for value in values:
                await writer.send(value)
                if singly:
                    await writer.flush()
    return writer.stream_id


def asking(hub):
    """A client that asks the routes over `hub` directly, with the token."""
    transport = httpx2.ASGITransport(admin_app(hub, Metrics(shared=False), "secret"))
    headers = {"Authorization": "Bearer secret"}
    address = "http://127.0.0.1/_midstream/"
    return httpx2.AsyncClient(transport=transport, base_url=address, headers=headers)


async def updates(client, stream_id, after=None):
    """The updates of a stream that ends, each with its `id`."""
    headers = {} if after is None else {"Last-Event-ID": f"{stream_id}:{after}".encode()}
    response = await client.get("api/updates", params={"id": stream_id}, headers=headers)
    assert response.raise_for_status().content.endswith(b"\n\n: end\n")
    return [json.loads(event.data) | {"id": event.id} for event in decode([response.content])]


def shown(received):
    """The text of each part after these updates, by its title."""
    titles, texts = {}, {}
    for part in [part for update in received for part in update["parts"]]:
        titles.setdefault(part["key"], part["title"])
        texts[part["key"]] = ("" if part["replace"] else texts.get(part["key"], "")) + part["text"]
    return [(titles[key], text) for key, text in texts.items()]
