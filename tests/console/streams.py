"""Streams for the console to show, and its routes as the page uses them."""

import json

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
