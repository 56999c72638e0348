"""A scripted app, and a client that talks ASGI to it, so that a test controls every step."""

import asyncio
import json

from midstream.sse import decode
from tests.support.waiting import eventually

SSE = [(b"content-type", b"text/event-stream")]
FINISH = object()


class App:
    """Begins an event stream and sends what it is given: bytes, an exception, or `FINISH`."""

    def __init__(self, *script, status=200, headers=SSE):
        self.status, self.headers = status, headers
        self.script = asyncio.Queue()
        self.say(*script)
        self.calls = 0
        self.told_to_stop = asyncio.Event()

    def say(self, *steps):
        for step in steps:
            self.script.put_nowait(step)

    async def __call__(self, scope, receive, send):
        self.calls += 1
        listener = asyncio.create_task(self._listen(receive))
        try:
            await asyncio.sleep(0)  # as Starlette does, it listens before it starts its response
            await send(
                {"type": "http.response.start", "status": self.status, "headers": self.headers}
            )
            while (step := await self.script.get()) is not FINISH:
                if isinstance(step, Exception):
                    raise step
                await send({"type": "http.response.body", "body": step, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        finally:
            listener.cancel()

    async def _listen(self, receive):
        while (await receive())["type"] != "http.disconnect":
            pass
        self.told_to_stop.set()
        self.say(FINISH)


class Call:
    """One request in progress. Await it for its end."""

    def __init__(self, app, query="", *, method="GET", headers=None, body=(b"",), **scope):
        self.messages = []
        self.accepting = asyncio.Event()
        self.accepting.set()
        self.incoming = asyncio.Queue()
        for index, part in enumerate(body, 1):
            self.upload(part, more=index < len(body))
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "method": method,
            "path": "/",
            "query_string": query.removeprefix("?").encode(),
            "headers": [(k.lower().encode(), v.encode()) for k, v in (headers or {}).items()],
            **scope,
        }
        self.task = asyncio.create_task(app(scope, self.incoming.get, self._send))

    def upload(self, part, *, more):
        self.incoming.put_nowait({"type": "http.request", "body": part, "more_body": more})

    def __await__(self):
        yield from asyncio.wait_for(asyncio.shield(self.task), 20).__await__()
        return self

    async def _send(self, message):
        await self.accepting.wait()
        self.messages.append(message)

    async def started(self):
        await eventually(lambda: self.messages)
        return self

    async def received(self, count):
        await eventually(lambda: len(self.events) >= count)
        return self

    async def leave(self):
        self.incoming.put_nowait({"type": "http.disconnect"})
        return await self

    @property
    def status(self):
        return self.messages[0]["status"]

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.messages[0]["headers"]}

    @property
    def location(self):
        return self.headers["midstream-location"]

    @property
    def stream_id(self):
        return self.location.rpartition("=")[2]

    @property
    def body(self):
        return b"".join(message.get("body", b"") for message in self.messages)

    @property
    def finished(self):
        return len(self.messages) > 1 and not self.messages[-1].get("more_body")

    @property
    def events(self):
        return list(decode([self.body]))

    @property
    def ids(self):
        return [event.id for event in self.events]

    @property
    def data(self):
        return [event.data for event in self.events]

    @property
    def error(self):
        """The type of the error that the response is, or ends with."""
        text = self.events[-1].data if self.status == 200 else self.body
        return json.loads(text)["error"]["type"]
