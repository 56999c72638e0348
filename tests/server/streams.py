"""Looking at a served stream."""

import asyncio
import json

from midstream.hub import Hub
from midstream.sse import decode


def data(body):
    return [event.data for event in decode([body])]


def outcome(body):
    """The data of a whole body's events, and the error that it ends with, or `None`."""
    assert body.endswith(b": end\n"), body[-300:]
    events = list(decode([body]))
    error = json.loads(events.pop().data)["error"] if b"event: error\n" in body else None
    return [event.data for event in events], error


def error_of(asking):
    """The status and the error type of a refusal."""
    return asking.response.status, json.loads(asking.body())["error"]["type"]


def statuses(store_url):
    """The status of every stream in a store, by its id."""

    async def look():
        async with Hub(store_url) as hub:
            return {status.stream_id: status for status in await hub.streams(10_000)}

    return asyncio.run(look())
