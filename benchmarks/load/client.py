"""A load client that only collects bytes while the server is timed, and checks them afterwards."""

import asyncio
from collections.abc import Iterable
from types import SimpleNamespace

import httptools

from midstream.sse import decode

_CONNECTING_AT_ONCE = 200


class Call(asyncio.Protocol):
    """One request on a connection of its own, whose response ends when the server closes it."""

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.begun = asyncio.Event()
        self.ended = asyncio.Event()
        self._received: list[bytes] = []

    def connection_made(self, transport) -> None:
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        if not self._received:
            self.begun.set()
        self._received.append(data)

    def connection_lost(self, error) -> None:
        self.begun.set()
        self.ended.set()

    def body(self) -> bytes:
        """What a successful response held."""
        parts: list[bytes] = []
        parser = httptools.HttpResponseParser(SimpleNamespace(on_body=parts.append))
        parser.feed_data(b"".join(self._received))
        if not 200 <= parser.get_status_code() < 300:
            raise AssertionError(f"{self.request[:80]} got {b''.join(self._received)[:500]}")
        return b"".join(parts)

    def data(self) -> list[str]:
        """The data of its events, without rakaia's `control` events, which say where to resume."""
        return [event.data for event in decode([self.body()]) if event.event != "control"]


def request(line: str, body: str = "", *headers: str, close: bool = True) -> bytes:
    content = body.encode()
    lines = [f"{line} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {len(content)}", *headers]
    return "\r\n".join([*lines, *["Connection: close"] * close, "", ""]).encode() + content


def get_stream(path: str) -> bytes:
    return request(f"GET {path}", "", "Accept: text/event-stream")


async def begin(port: int, requests: Iterable[bytes]) -> list[Call]:
    """Send the requests, and wait until each response has begun."""
    loop = asyncio.get_running_loop()
    turns = asyncio.Semaphore(_CONNECTING_AT_ONCE)

    async def connect(call: Call) -> Call:
        async with turns:
            await loop.create_connection(lambda: call, "127.0.0.1", port)
            await call.begun.wait()
        return call

    return await asyncio.gather(*(connect(Call(request)) for request in requests))


async def finish(calls: list[Call]) -> list[Call]:
    for call in calls:
        await call.ended.wait()
    return calls


async def fetch(port: int, request: bytes) -> bytes:
    (call,) = await finish(await begin(port, [request]))
    return call.body()
