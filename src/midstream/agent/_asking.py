"""Requests that the middleware itself makes of the agent, within the process."""

import asyncio
import logging
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from midstream.a2a.versions import Json, Spelling, unwrap
from midstream.agent._calls import Endpoint, load_object
from midstream.asgi.messages import (
    App,
    Headers,
    Message,
    Scope,
    headers_of,
    is_event_stream,
    own_query,
)
from midstream.formats.agents import AgentFormat

logger = logging.getLogger("midstream.asgi")

_PATIENCE = 30.0
_CARD_PATH = "/.well-known/agent-card.json"
_TASK_NOT_FOUND = -32001
# They describe the caller's own request, or would change the form of the answer.
_OWN_HEADERS = {
    *(b"content-length", b"content-type", b"content-encoding", b"transfer-encoding", b"expect"),
    *(b"accept", b"accept-encoding", b"if-none-match", b"if-modified-since", b"range"),
    *(b"last-event-id", b"a2a-version", b"idempotency-key"),
}


@dataclass
class AgentResponse:
    """The agent's response. `status` is 0 if it broke off, and an event stream has no body."""

    status: int = 0
    headers: Headers = field(default_factory=list)
    body: bytes = b""


@dataclass(frozen=True)
class NoTask:
    """An answer to GetTask that does not hold the task."""

    answer: AgentResponse
    error: object

    @property
    def is_explicit(self) -> bool:
        """Whether it can be passed on: whatever else came may not be meant for the caller."""
        return self.answer.status >= 400 or self.error is not None

    @property
    def is_not_found(self) -> bool:
        code = self.error.get("code") if isinstance(self.error, dict) else None
        return self.answer.status == 404 or code == _TASK_NOT_FOUND


def caller_of(scope: Scope) -> tuple[bytes, Headers]:
    """The query and headers with which a request's sender would make another."""
    headers = [pair for pair in headers_of(scope) if pair[0] not in _OWN_HEADERS]
    return own_query(scope.get("query_string", b"")), headers


class Agent:
    """The wrapped app, as something that can be asked."""

    def __init__(self, app: App, name: str | None) -> None:
        self._app = app
        self._name = name

    async def name(self, scope: Scope) -> str:
        """The name given, or else that on the public agent card, or else nothing."""
        if self._name is not None:
            return self._name
        root = scope.get("root_path", "")
        path = root + _CARD_PATH if scope["path"].startswith(root) else _CARD_PATH
        # Without the caller's credentials, so that every worker gets the same answer.
        headers = [pair for pair in scope["headers"] if pair[0].lower() == b"host"]
        answer = await self._ask(scope, path, b"", headers)
        card = load_object(answer.body) if answer.status == 200 else None
        name = str((card or {}).get("name", ""))
        if 0 < answer.status < 500:
            self._name = name
        return name

    async def get_task(
        self, scope: Scope, endpoint: Endpoint, envelope: AgentFormat, task_id: str
    ) -> Json | NoTask:
        """The task, if the agent shows it at `endpoint` to the sender of this request."""
        query, headers = caller_of(scope)
        headers.append((b"accept", b"application/json, application/a2a+json"))
        if endpoint.version is not None:
            headers.append((b"a2a-version", endpoint.version.encode()))
        tenant = {"tenant": endpoint.tenant} if endpoint.tenant else {}
        if endpoint.jsonrpc:
            method = "GetTask" if endpoint.spelling is Spelling.V1 else "tasks/get"
            envelope = AgentFormat(endpoint.spelling, envelope.request_id or "0")
            body = envelope.seal({"method": method, "params": {"id": task_id, **tenant}})
            answer = await self._ask(scope, endpoint.path, query, headers, body)
        else:
            if b"tenant=" not in query:
                query = b"&".join(filter(None, [query, urlencode(tenant).encode()]))
            answer = await self._ask(scope, f"{endpoint.path}/tasks/{task_id}", query, headers)
        response = load_object(answer.body) or {}
        found = unwrap(response.get("result") if endpoint.jsonrpc else response)
        if answer.status == 200 and found and found[0] == "task" and found[1].get("id") == task_id:
            return found[1]
        return NoTask(answer, response.get("error"))

    async def _ask(
        self, scope: Scope, path: str, query: bytes, headers: Headers, body: bytes = b""
    ) -> AgentResponse:
        """A GET, or with a body a POST, from the client of `scope`."""
        if body:
            length = b"%d" % len(body)
            headers = [
                *headers,
                (b"content-type", b"application/json"),
                (b"content-length", length),
            ]
        request = {
            **scope,
            "method": "POST" if body else "GET",
            "path": path,
            "raw_path": quote(path, safe="/:@", errors="replace").encode(),
            "query_string": query,
            "headers": headers,
        }
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body, "more_body": False})
        start, answer = AgentResponse(), AgentResponse()
        chunks: list[bytes] = []

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.status, start.headers = message["status"], headers_of(message)
                if is_event_stream(message, start.headers):
                    answer.status = start.status
                    call.cancel()  # It is no answer to this request, and may never end.
                return
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                answer.status, answer.headers = start.status, start.headers
                answer.body = b"".join(chunks)
                messages.put_nowait({"type": "http.disconnect"})

        # In a task of its own, so that the agent's context variables do not mix with the caller's.
        call = asyncio.ensure_future(self._app(request, messages.get, send))
        try:
            await asyncio.wait([call], timeout=_PATIENCE)
        finally:
            unfinished = call.cancel()
        if not unfinished and not call.cancelled() and (error := call.exception()):
            logger.warning("The agent raised when asked for a task or its card", exc_info=error)
        return answer
