"""The clients: they start streams, read them with `midstream.client`, and note what they get."""

import asyncio
import json
import random
import ssl
from contextlib import suppress
from time import monotonic

import httpx2

from midstream.client import AsyncClient, NotAnEventStream, ResumeFailed
from soak import records
from soak.records import Reading, digest

PROXIED_SHARE = 0.75
_UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client loads the certificates


class Balancer(httpx2.AsyncHTTPTransport):
    """Sends each request to either server, up or not, and most through its faulty proxy."""

    def __init__(self, servers, stream, draw):
        super().__init__(verify=_UNUSED_TLS, trust_env=False)
        self._servers = servers
        self._stream = stream
        self._draw = draw

    async def handle_async_request(self, request):
        stream, server = self._stream, self._draw.choice(self._servers)
        # A proxy lets no bulky event through, and its buffers would hide a stall from the server.
        proxied = not stream.script.padding and self._draw.random() < PROXIED_SHARE
        url = request.url.copy_with(port=(server.proxy if proxied else server.serve).port)
        routed = httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
        routed.extensions = request.extensions  # in which the client later sets the read timeout
        if request.method == "POST":
            stream.server = server.name
        elif request.method == "DELETE":
            stream.cancel_sent_at = stream.cancel_sent_at or monotonic()
        response = await super().handle_async_request(routed)
        if request.method == "DELETE" and response.status_code == 204:
            stream.cancel_confirmed_at = stream.cancel_confirmed_at or monotonic()
        return response


class Reader:
    """One reader of `stream`, with a client of its own."""

    def __init__(self, settings, servers, stream):
        self._patience = settings.patience
        self._stream = stream
        self._reading = reading = Reading()
        self._origin = servers[0].serve.url
        draw = random.Random(f"{settings.seed} routes {stream.number} {len(stream.readings)}")
        stream.readings.append(reading)

        def count(_):
            reading.reconnections += 1

        self._client = AsyncClient(
            transport=Balancer(servers, stream, draw),
            headers={"Authorization": f"Bearer key-{stream.number}"},
            timeout=settings.patience * 2,
            on_reconnect=count,
        )

    async def start(self, on_location):
        """Asks for the stream, and reads it as its script says."""
        self._stream.asked_at = monotonic()
        await self._note(self._start(on_location))

    async def join(self, location):
        """Reads all of a stream that another reader started."""
        await self._note(self._join(location))

    async def _note(self, reading):
        async with self._client:
            try:
                async with asyncio.timeout(self._patience) as self._deadline:
                    ending = await reading
            except TimeoutError:
                ending = records.HUNG
            except Exception as error:
                ending = _describe(error)
            self._reading.ending, self._reading.ended_at = ending, monotonic()

    async def _start(self, on_location):
        events = self._client.events(f"{self._origin}/{self._stream.number}", json={})
        try:
            await events.__aenter__()
        except (httpx2.TransportError, NotAnEventStream):
            return records.NO_ANSWER
        async with events:
            if events.location is None:
                return records.NOT_RESUMABLE
            self._stream.id = httpx2.URL(events.location).params["midstream"]
            on_location(events.location)
            return await self._read(events, self._play)

    async def _join(self, location):
        # The client's guarantee starts with a response, so the first request is ours to repeat.
        while True:
            try:
                events = await self._client.events(location).__aenter__()
            except httpx2.TransportError:
                pass
            except NotAnEventStream as refusal:
                if refusal.response.status_code != 503:
                    raise
            else:
                async with events:
                    return await self._read(events)
            await asyncio.sleep(0.5)

    async def _read(self, events, play=None):
        reading, ending = self._reading, records.COMPLETED
        waiting_since, reconnections = monotonic(), 0
        async for event in events:
            if ending != records.COMPLETED:
                return "an event came after the error"
            if event.event == "error":
                ending, reading.error_id = json.loads(event.data)["error"]["message"], event.id
                continue
            if reading.reconnections == reconnections:
                reading.waits.append((len(reading.ids), waiting_since, monotonic()))
            reading.ids.append(event.id)
            reading.digests.append(digest(event.event, event.data))
            self._deadline.reschedule(None)
            if play and not await play(events.location, len(reading.ids)):
                return records.LEFT
            waiting_since, reconnections = monotonic(), reading.reconnections
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._patience)
        return ending

    async def _play(self, location, count):
        """Does what the script has after `count` events, and says whether to read on."""
        script = self._stream.script
        if count == script.stall_after:
            self._reading.stalled = True
            await asyncio.sleep(script.stall)
        if count == script.cancel_after:
            with suppress(httpx2.TransportError):
                await self._client.delete(location)
        return count != script.leave_after


def _describe(error):
    if isinstance(error, NotAnEventStream):
        return records.refused(error.response.status_code)
    if isinstance(error, ResumeFailed) and error.status_code:
        return records.refused(error.status_code)
    return f"{type(error).__name__}: {error}"
