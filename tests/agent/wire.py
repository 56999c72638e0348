"""A client that speaks each A2A binding over plain HTTP, so that tests see ids and bytes."""

import json
import uuid
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx2

from midstream import MidstreamError, a2a
from midstream.sse import Decoder

METHODS = {
    "1.0": {"stream": "SendStreamingMessage", "send": "SendMessage", "sub": "SubscribeToTask"},
    "0.3": {"stream": "message/stream", "send": "message/send", "sub": "tasks/resubscribe"},
}


class Answer:
    """A response, as far as it has been read."""

    def __init__(self, response):
        self.response = response
        self.status = response.status_code
        self.body = b""
        self.events = []
        self._chunks = response.aiter_bytes()
        self._decoder = Decoder()

    async def read(self, count=None):
        """Reads to the end, or until `count` events have come."""
        while (count is None or len(self.events) < count) and await self._read_chunk():
            pass
        return self

    async def read_until(self, text):
        while text not in self.body:
            assert await self._read_chunk(), f"the body ended without {text}"

    async def _read_chunk(self):
        chunk = await anext(self._chunks, b"")
        self.body += chunk
        self.events += self._decoder.push(chunk)
        return chunk

    @property
    def location(self):
        return self.response.url.join(self.response.headers["midstream-location"])

    @property
    def ids(self):
        return [event.id for event in self.events]

    @property
    def seqs(self):
        return [int(event_id.rpartition(":")[2]) for event_id in self.ids]

    @property
    def payloads(self):
        return [json.loads(event.data) for event in self.events]

    @property
    def results(self):
        """Each event's id and content, without the JSON-RPC envelope."""
        contents = [
            payload.get("result", payload.get("error", payload)) for payload in self.payloads
        ]
        return list(zip(self.ids, contents, strict=True))

    @property
    def typed(self):
        reader = a2a.Reader()
        events = reader.push(self.body)
        try:
            return events + reader.finish()
        except MidstreamError as error:
            return events + error.events

    @property
    def task_id(self):
        first = self.typed[0]
        return first.id if isinstance(first, a2a.Task) else first.task_id

    @property
    def story(self):
        """One word for each event."""
        return " ".join(map(word, self.typed))


def word(event):
    match event:
        case a2a.Task():
            return f"task:{event.status.phase}"
        case a2a.StatusUpdate():
            return event.status.phase
        case a2a.ArtifactUpdate():
            return event.artifact.text.split()[0]
        case a2a.AgentError():
            return "error"
    return type(event).__name__.lower()


class Caller:
    def __init__(self, url, binding="1.0-jsonrpc", *, token=None, tenant=None):
        self.url = url
        self.version, _, transport = binding.partition("-")
        self.jsonrpc = transport == "jsonrpc"
        self.tenant = tenant
        self.headers = {"a2a-version": "1.0"} if self.version == "1.0" else {}
        if token:
            self.headers["authorization"] = f"Bearer {token}"

    def sending(self, script, task_id=None, *, verb="stream", context_id=None, **options):
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": script}]}
        if self.version == "0.3" and self.jsonrpc:
            message["role"] = "user"
        elif self.version == "0.3":
            message["content"] = message.pop("parts")
        ids = {"taskId": task_id, "contextId": context_id}
        message |= {name: value for name, value in ids.items() if value}
        return self._calling(verb, f"/message:{verb}", {"message": message}, **options)

    def subscribing(self, task_id, after=None, **options):
        """`after` is a seq, or a whole Last-Event-ID."""
        last_id = f"{task_id}:{after}" if isinstance(after, int) else after
        headers = {"last-event-id": last_id.encode()} if last_id else {}
        path = f"/tasks/{quote(task_id, safe='')}:subscribe"
        return self._calling("sub", path, {"id": task_id}, headers, **options)

    async def send(self, *args, **options):
        async with self.sending(*args, **options) as answer:
            return await answer.read()

    async def subscribe(self, *args, **options):
        async with self.subscribing(*args, **options) as answer:
            return await answer.read()

    async def request(self, method, url, last_id=None):
        headers = {"last-event-id": last_id.encode()} if last_id else {}
        async with self.opening(method, url, headers) as answer:
            return await answer.read()

    def _calling(self, verb, path, params, headers=None, request_id="first"):
        if self.jsonrpc:
            params |= {"tenant": self.tenant} if self.tenant else {}
            method = METHODS[self.version][verb]
            body = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            return self.opening("POST", f"{self.url}/rpc", headers, json=body)
        tenant = f"/{self.tenant}" if self.tenant else ""
        url = f"{self.url}{tenant}/rest{'/v1' if self.version == '0.3' else ''}{path}"
        if verb == "sub":
            return self.opening("GET" if self.version == "0.3" else "POST", url, headers)
        return self.opening("POST", url, headers, json=params)

    @asynccontextmanager
    async def opening(self, method, url, headers=None, **options):
        async with (
            # There is no TLS here, and loading certificates would take most of a test's time.
            httpx2.AsyncClient(timeout=30, verify=False) as http,
            http.stream(method, url, headers=self.headers | (headers or {}), **options) as response,
        ):
            yield Answer(response)
