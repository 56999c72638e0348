"""A transport that plays a script of responses, and one way to drive both clients over it."""

import asyncio
from dataclasses import dataclass, field

import httpx2

from midstream.client import AsyncClient, Client

URL = "http://model.test/v1/chat"
LOCATION = f"{URL}?midstream=ms_1"
END = b": end\n"
CUT = httpx2.ReadError("connection reset")
SILENCE = httpx2.ReadTimeout("timed out")


def frames(*seqs, stream_id="ms_1"):
    return b"".join(f"data: é{seq}\nid: {stream_id}:{seq}\n\n".encode() for seq in seqs)


class Steps(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Yields the steps that are bytes and raises the others."""

    def __init__(self, steps):
        self.steps = steps
        self.closed = False

    def __iter__(self):
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            yield step

    async def __aiter__(self):
        for step in self:
            yield step

    def close(self):
        self.closed = True

    async def aclose(self):
        self.closed = True


def sse(*steps, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers = {"content-type": "text/event-stream; charset=utf-8"} | headers
    return httpx2.Response(200, headers=headers, stream=Steps(steps))


def resumable(*steps, **headers):
    return sse(*steps, **{"midstream_location": "?midstream=ms_1"} | headers)


def status(code, message="no", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    body = None if code == 204 else {"error": {"type": "some_type", "message": message}}
    return httpx2.Response(code, headers=headers, json=body)


@dataclass
class Outcome:
    items: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    reconnects: list = field(default_factory=list)
    error: Exception | None = None
    response: httpx2.Response | None = None

    @property
    def body(self):
        return b"".join(self.items)

    @property
    def data(self):
        return [event.data for event in self.items]

    @property
    def methods(self):
        return [request.method for request in self.requests]

    @property
    def last_ids(self):
        return [request.headers.get("last-event-id") for request in self.requests]

    @property
    def delays(self):
        return [reconnect.delay for reconnect in self.reconnects]


class Driver:
    """Reads through a `Client` or an `AsyncClient`, whose server gives `script`'s answers in turn.

    An answer is a response, an exception to raise, or a function to call for this and every later
    request. A DELETE gets 204. `take` closes the stream after that many items.
    """

    def __init__(self, asynchronous):
        self.asynchronous = asynchronous

    def body(self, *script, method="POST", url=URL, take=None, client=None, **request):
        return self._play(script, client, take, "stream", method, url, **request)

    def events(self, *script, url=URL, take=None, client=None, **request):
        return self._play(script, client, take, "events", url, **request)

    def _play(self, script, options, take, name, *args, **request):
        outcome, script, responses = Outcome(), list(script), []

        def answer(request):
            outcome.requests.append(request)
            if request.method == "DELETE":
                return status(204)
            step = script[0]() if callable(script[0]) else script.pop(0)
            if isinstance(step, Exception):
                raise step
            responses.append(step.stream)
            return step

        client = (AsyncClient if self.asynchronous else Client)(
            transport=httpx2.MockTransport(answer),
            **{"on_reconnect": outcome.reconnects.append} | (options or {}),
        )
        opening = getattr(client, name)(*args, **request)
        try:
            if self.asynchronous:
                asyncio.run(self._aread(opening, outcome, take))
            else:
                self._read(opening, outcome, take)
        except Exception as error:
            outcome.error = error
        assert not isinstance(outcome.error, IndexError), "a request came after the script's end"
        assert all(stream.closed for stream in responses if isinstance(stream, Steps))
        return outcome

    @staticmethod
    def _read(opening, outcome, take):
        with opening as opened:
            outcome.response = opened
            for item in opened.iter_bytes() if isinstance(opened, httpx2.Response) else opened:
                outcome.items.append(item)
                if len(outcome.items) == take:
                    break

    @staticmethod
    async def _aread(opening, outcome, take):
        async with opening as opened:
            outcome.response = opened
            items = opened.aiter_bytes() if isinstance(opened, httpx2.Response) else opened
            async for item in items:
                outcome.items.append(item)
                if len(outcome.items) == take:
                    break
