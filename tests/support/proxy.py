"""A loopback proxy that breaks event streams the way networks do."""

import asyncio
import itertools
import random
import socket
import struct
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

CUT = "cut"  # The connection closes at any byte, also inside the chunked encoding's own lines.
RESET = "reset"  # The same, by a TCP reset.
STALL = "stall"  # The connection stays open and nothing more comes.
CLOSE = "close"  # The body ends in a well-formed way at any byte.

IN_REQUEST = "in request"  # The backend gets the request's head and a part of its body.
BEFORE_HEADERS = "before headers"  # The backend gets the whole request, and loses its client.
IN_HEADERS = "in headers"  # The connection closes at any byte of the response's head.
BAD_GATEWAY = "bad gateway"  # The backend gets the whole request, and the client a 502.
EARLY = (IN_REQUEST, BEFORE_HEADERS, IN_HEADERS, BAD_GATEWAY)


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict


class FaultyProxy:
    """Forwards HTTP/1.1 to `backends` (URLs, taken in turn) and breaks their event streams.

        with FaultyProxy(url, faults=[CUT, CLOSE], after=(0, 2000)) as proxy:
            ...  # Send requests to proxy.url, from any thread or event loop.
            assert proxy.counts.total() > 10

    Each `200 text/event-stream` response suffers one of `faults` (repeat one to weigh it; none
    makes a plain proxy) once a random number of body bytes in the range `after` has passed. Its
    headers always arrive, and a shorter response arrives whole. `limit` caps the faults in all.
    These three and `backends` can be changed at any time. A backend that is down is skipped, and
    one that drops its connection has the client's dropped too.

    Before that, each request of any kind draws from `early`: one of `EARLY`, or `None` to pass.

    `counts` has the faults by kind, and `requests` a `Seen` for every request.
    """

    def __init__(self, *backends, faults=(CUT,), after=(0, 2000), early=(), limit=None, seed=0):
        self.backends = list(backends)
        self.faults = faults
        self.after = after
        self.early = early
        self.limit = limit
        self.counts = Counter()
        self.requests = []
        self._random = random.Random(seed)
        self._turns = itertools.count()
        self._handlers = set()  # or one whose client has left is collected while it waits
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(20), "the proxy did not start"
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(20)

    @property
    def methods(self):
        return Counter(request.method for request in self.requests)

    async def _run(self):
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.port = server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._ready.set()
        await self._stop.wait()
        server.close()

    async def _serve(self, reader, writer):
        client, handler = _Peer(h11.SERVER, reader, writer), asyncio.current_task()
        self._handlers.add(handler)
        handler.add_done_callback(self._handlers.discard)
        try:
            with suppress(OSError, h11.ProtocolError, asyncio.CancelledError):
                while await self._exchange(client):
                    client.http.start_next_cycle()
        finally:
            writer.close()

    async def _exchange(self, client):
        """Forwards one request and its response, and says whether the connection lives on."""
        request = await client.receive()
        if not isinstance(request, h11.Request):
            return False
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        self.requests.append(Seen(request.method.decode(), request.target.decode(), headers))
        early = self._random.choice(self.early) if self.early and self._may_break() else None
        if early:
            self.counts[early] += 1
        backend = await self._connect()
        try:
            if early == IN_REQUEST:
                wire = backend.http.send(request)
                if isinstance(body := await client.receive(), h11.Data):
                    part = body.data[: self._random.randrange(len(body.data))]
                    backend.writer.write(wire + backend.http.send(h11.Data(part)))
                return False
            await backend.send(request)
            while client.http.their_state is h11.SEND_BODY:
                await backend.send(await client.receive())
            if early:
                await self._break_early(early, backend, client)
                return False
            # A client sends nothing while it waits for a response, so a read ends when it leaves.
            left = asyncio.create_task(client.reader.read(1))
            answered = asyncio.create_task(self._answer(backend, client))
            try:
                await asyncio.wait([left, answered], return_when=asyncio.FIRST_COMPLETED)
            finally:
                left.cancel()
                answered.cancel()
                next_request, _ = await asyncio.gather(left, answered, return_exceptions=True)
            if isinstance(next_request, bytes):
                client.http.receive_data(next_request)
            return client.http.our_state is h11.DONE
        finally:
            backend.writer.close()

    async def _break_early(self, fault, backend, client):
        if fault == IN_HEADERS:
            head = client.http.send(await backend.receive())
            client.writer.write(head[: self._random.randrange(1, len(head))])
        elif fault == BAD_GATEWAY:
            headers = [("content-length", "11"), ("connection", "close")]
            await client.send(h11.Response(status_code=502, headers=headers))
            await client.send(h11.Data(b"Bad Gateway"))

    async def _connect(self):
        first = next(self._turns)
        for turn in range(first, first + len(self.backends)):
            url = urlsplit(self.backends[turn % len(self.backends)])
            with suppress(OSError):
                return _Peer(h11.CLIENT, *await asyncio.open_connection(url.hostname, url.port))
        raise ConnectionRefusedError

    async def _answer(self, backend, client):
        while isinstance(response := await backend.receive(), h11.InformationalResponse):
            pass
        await client.send(response)
        fault, remaining = self._draw(response)
        while isinstance(event := await backend.receive(), h11.Data):
            if fault and remaining < len(event.data) and self._may_break():
                self.counts[fault] += 1
                await self._break(client, fault, event.data, remaining)
                return
            remaining = max(0, remaining - len(event.data))
            await client.send(event)
        await client.send(event)

    def _draw(self, response):
        content_type = dict(response.headers).get(b"content-type", b"")
        if self.faults and response.status_code == 200 and b"text/event-stream" in content_type:
            return self._random.choice(self.faults), self._random.randint(*self.after)
        return None, 0

    def _may_break(self):
        return self.limit is None or self.counts.total() < self.limit

    async def _break(self, client, fault, data, count):
        if fault == CLOSE:
            await client.send(h11.Data(data[:count]))
            await client.send(h11.EndOfMessage())
            return
        wire = client.http.send(h11.Data(data))
        size_line = wire.index(b"\r\n") + 2 if len(wire) > len(data) else 0
        client.writer.write(wire[: size_line + count if count else size_line // 2])
        if fault == STALL:
            await asyncio.Event().wait()
        if fault == RESET:
            # The pause lets the client take the headers, which a reset could overtake.
            await asyncio.sleep(0.01)
            socket_ = client.writer.get_extra_info("socket")
            socket_.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.writer.transport.abort()


class _Peer:
    def __init__(self, role, reader, writer):
        self.http = h11.Connection(role)
        self.reader = reader
        self.writer = writer

    async def receive(self):
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(65536))
        return event

    async def send(self, event):
        self.writer.write(self.http.send(event))
        await self.writer.drain()
