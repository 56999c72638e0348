"""Telling A2A's two streaming calls from every other request."""

from codecs import BOM_UTF8
from collections import deque
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from midstream.a2a.versions import Json, Spelling
from midstream.asgi.messages import Message, Receive, Scope, header
from midstream.formats.agents import AgentFormat, dump
from midstream.sse.payloads import json_or_none

# By JSON-RPC method: its version's spelling, and whether it subscribes.
_METHODS = {
    "SendStreamingMessage": (Spelling.V1, False),
    "SubscribeToTask": (Spelling.V1, True),
    "message/stream": (Spelling.V03_JSONRPC, False),
    "tasks/resubscribe": (Spelling.V03_JSONRPC, True),
}
_SEND_PATH = "/message:stream"
_SUBSCRIBE_PATH = ":subscribe"


def load_object(payload: bytes) -> Json | None:
    """The JSON object in `payload`, or `None` if it holds anything else."""
    value = json_or_none(payload)
    return value if isinstance(value, dict) else None


class Endpoint(msgspec.Struct, frozen=True):
    """Where a call went. Over HTTP+JSON, `path` is what precedes `/message:stream` or `/tasks`."""

    spelling: Spelling
    jsonrpc: bool
    path: str
    tenant: str
    version: str | None  # the A2A-Version header

    @property
    def place(self) -> tuple[bool, str, str]:
        """What is the same for each version of one interface."""
        path = self.path.removesuffix("/v1") if self.spelling is Spelling.V03_REST else self.path
        return self.jsonrpc, path.rstrip("/"), self.tenant

    def may_be_other_binding_of(self, other: "Endpoint") -> bool:
        """Whether these could be the JSON-RPC and HTTP+JSON interfaces of one agent and tenant."""
        if self.jsonrpc == other.jsonrpc:
            return False
        rpc, rest = (self, other) if self.jsonrpc else (other, self)
        return rpc.tenant == rest.tenant or f"/{rpc.tenant}/" in f"{rest.path}/"


class Call(msgspec.Struct, frozen=True):
    """A streaming send or a subscription. `task_id` is empty in a send that opens a task.

    Stores keep it in a stream's meta, so a new field needs a default.
    """

    endpoint: Endpoint
    envelope: AgentFormat
    subscribes: bool
    task_id: str
    message_id: str


class ReadAhead:
    """A request's body, read ahead of the app. `receive` then gives the app all of it."""

    def __init__(self, receive: Receive) -> None:
        self.too_large = False
        self._receive = receive
        self._read: deque[Message] = deque()

    async def read_object(self, limit: int) -> Json | None:
        """The body if it is a JSON object of at most `limit` bytes. Any other is not read on."""
        body = bytearray()
        more_body = True
        while more_body and not self.too_large and _may_open_object(body):
            message = await self._receive()
            if message["type"] != "http.request":
                self._read.append(message)
                break
            body += message.get("body", b"")
            more_body = bool(message.get("more_body"))
            self.too_large = len(body) > limit and _may_open_object(body)
        whole = bytes(body)
        self._read.appendleft({"type": "http.request", "body": whole, "more_body": more_body})
        return None if more_body or self.too_large else load_object(whole.removeprefix(BOM_UTF8))

    async def receive(self) -> Message:
        return self._read.popleft() if self._read else await self._receive()


def _may_open_object(start: bytearray) -> bool:
    return start[:64].lstrip(BOM_UTF8 + b" \t\r\n")[:1] in b"{"


def parse_call(scope: Scope, body: Json | None) -> Call | None:
    """The streaming call that a request makes, if it makes one."""
    path, method, body = scope["path"], scope["method"], body or {}
    if method == "POST" and path.endswith(_SEND_PATH):
        return _rest_call(scope, path.removesuffix(_SEND_PATH), None, body)
    if method in ("GET", "POST") and path.endswith(_SUBSCRIBE_PATH):
        prefix, found, task_id = path.removesuffix(_SUBSCRIBE_PATH).rpartition("/tasks/")
        return _rest_call(scope, prefix, task_id, body) if found else None
    if (known := _METHODS.get(text_field(body, "method"))) is None:
        return None
    spelling, subscribes = known
    params = body.get("params")
    version = header(scope, b"a2a-version")
    endpoint = Endpoint(spelling, True, path, text_field(params, "tenant"), version)
    envelope = AgentFormat(spelling, dump(body.get("id")).decode())
    return _call(endpoint, envelope, text_field(params, "id") if subscribes else None, params)


def _rest_call(scope: Scope, path: str, task_id: str | None, body: Json) -> Call:
    query = dict(parse_qsl(scope.get("query_string", b"").decode("latin-1")))
    version = header(scope, b"a2a-version")
    is_old = (version or query.get("A2A-Version") or "0.3").startswith("0.")
    spelling = Spelling.V03_REST if is_old and path.endswith("/v1") else Spelling.V1
    tenant = text_field(body, "tenant") or query.get("tenant", "")
    if f"/{tenant}/" in f"{path}/":
        tenant = ""  # The path says it, also in requests that have no body.
    endpoint = Endpoint(spelling, False, path, tenant, version)
    return _call(endpoint, AgentFormat(spelling), task_id, body)


def _call(endpoint: Endpoint, envelope: AgentFormat, subscribed: str | None, params: Any) -> Call:
    if subscribed is not None:
        return Call(endpoint, envelope, True, subscribed, "")
    message = params.get("message") if isinstance(params, dict) else None
    # Servers built on protobuf also take the fields' original names.
    task_id = text_field(message, "taskId") or text_field(message, "task_id")
    message_id = text_field(message, "messageId") or text_field(message, "message_id")
    return Call(endpoint, envelope, False, task_id, message_id)


def text_field(fields: object, name: str) -> str:
    """A string member of a JSON object, fit to be stored. Anything else is empty."""
    value = fields.get(name) if isinstance(fields, dict) else None
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
