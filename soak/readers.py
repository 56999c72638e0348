"""The clients: they start streams, read them with `midstream.client`, and note what they get."""

import asyncio
import json
import math
import random
import ssl
from contextlib import suppress
from time import monotonic

import httpx2

from midstream.client import AsyncClient, NotAnEventStream, ResumeFailed
from soak import records
from soak.records import Reading, digest

PROXIED_SHARE = 0.75
_LONGER_THAN_ANY_HANG = 3600
_PASSING = (408, 502, 503)  # statuses that say nothing of the stream
_UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client loads the certificates


class Balancer(httpx2.AsyncHTTPTransport):
    """Sends each request to either server, up or not, and most through its faulty proxy."""

    def __init__(self, run, servers, draw):
        super().__init__(verify=_UNUSED_TLS, trust_env=False)
        self._streams = run.streams
        self._servers = servers
        self._draw = draw

    async def handle_async_request(self, request):
        stream, server = self._streams[int(request.url.path[1:])], self._draw.choice(self._servers)
        # A proxy lets no bulky event through, and its buffers would hide a stall from the server.
        proxied = not stream.script.padding and self._draw.random() < PROXIED_SHARE
        url = request.url.copy_with(port=(server.proxy if proxied else server.serve).port)
        routed = httpx2.Request(request.method, url, headers=request.headers, stream=request.stream)
        routed.extensions = request.extensions  # in which the client later sets the read timeout
        if request.method == "POST":
            stream.posts += 1
            stream.server, stream.has_key = server.name, "idempotency-key" in request.headers
        elif request.method == "DELETE":
            stream.cancel_sent_at = stream.cancel_sent_at or monotonic()
        response = await super().handle_async_request(routed)
        if request.method == "DELETE" and response.status_code == 204:
            stream.cancel_confirmed_at = stream.cancel_confirmed_at or monotonic()
        return response


class Reader:
    """A client that reads one stream after another, inside an `async with` block."""

    def __init__(self, run, servers, name):
        self._run = run
        self._origin = servers[0].serve.url
        self._knows_server = False

        def count(reconnect):
            self._reading.reconnections += 1
            run.reasons[reconnect.reason.partition(":")[0]] += 1

        self._client = AsyncClient(
            transport=Balancer(run, servers, random.Random(f"{run.settings.seed} routes {name}")),
            timeout=_LONGER_THAN_ANY_HANG,
            resume_for=_LONGER_THAN_ANY_HANG,
            on_reconnect=count,
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self._client.aclose()

    async def start(self, stream, on_location):
        """Asks for the stream, and reads it as its script says."""
        stream.asked_at, stream.is_first = monotonic(), not self._knows_server
        await self._note(stream, self._start(on_location))

    async def join(self, stream, location):
        """Reads all of a stream that another reader started."""
        await self._note(stream, self._join(location))

    async def _note(self, stream, work):
        self._stream, self._reading = stream, Reading()
        self._client.headers["Authorization"] = f"Bearer key-{stream.number}"
        stream.readings.append(self._reading)
        self._waits_since = self._run.calm_seconds
        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(self._notice_hang(deadline))
                ending = await work
        except TimeoutError:
            ending = records.HUNG
        except Exception as error:
            ending = _describe(error)
        finally:
            watching.cancel()
        self._reading.ending, self._reading.ended_at = ending, monotonic()

    async def _notice_hang(self, deadline):
        run = self._run
        while (left := self._waits_since + run.settings.patience - run.calm_seconds) > 0:
            await asyncio.sleep(min(left, run.settings.patience) + 0.1)
        deadline.reschedule(0)

    async def _start(self, on_location):
        stream = self._stream
        request = {"prompt": "?" * stream.script.prompt_bytes}
        events = self._client.events(f"{self._origin}/{stream.number}", json=request)
        try:
            await events.__aenter__()
        except httpx2.ConnectError:
            return records.UNREACHED
        except httpx2.TransportError:
            return records.NO_ANSWER
        except NotAnEventStream as refusal:
            if refusal.response.status_code not in _PASSING:
                raise
            return records.NO_ANSWER
        finally:
            stream.answered_at = monotonic()
        async with events:
            if events.location is None:
                return records.NOT_RESUMABLE
            self._knows_server = True
            stream.id = httpx2.URL(events.location).params["midstream"]
            on_location(events.location)
            return await self._read(events, self._play)

    async def _join(self, location):
        # A GET has no key, so its guarantee starts with a response and it is ours to repeat.
        while True:
            try:
                events = await self._client.events(location).__aenter__()
            except httpx2.TransportError:
                pass
            except NotAnEventStream as refusal:
                if refusal.response.status_code not in _PASSING:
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
            self._waits_since = math.inf
            if play and not await play(events.location, len(reading.ids)):
                return records.LEFT
            waiting_since, reconnections = monotonic(), reading.reconnections
            self._waits_since = self._run.calm_seconds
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
