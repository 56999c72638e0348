"""The ASGI interface, and what its requests and responses say about streams."""

import re
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import quote_from_bytes

from midstream.formats import Audience, audience_of
from midstream.sse import wire

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers: TypeAlias = list[tuple[bytes, bytes]]

# Looser than what the hub generates, so that a damaged id is refused and does not rerun the route.
_LOOKS_GENERATED = re.compile(r"ms_[\w-]{16,}(?![\w-])", re.ASCII)
_STREAM = wire.STREAM_PARAMETER.encode()
_AGE = wire.AGE_PARAMETER.encode()
_STOP = wire.STOP_PARAMETER.encode()


@dataclass(frozen=True, slots=True)
class Target:
    """The stream that a request names, and the id of the last event that its sender has."""

    stream_id: str
    last_event_id: str | None
    by_location: bool

    @property
    def looks_generated(self) -> bool:
        return _LOOKS_GENERATED.fullmatch(self.stream_id) is not None


def header(scope: Scope, name: bytes) -> str | None:
    """The first value of a request header; `name` is in lower case."""
    size = len(name)
    for key, value in scope["headers"]:
        if len(key) == size and key.lower() == name:
            return str(value, "utf-8", "replace").strip()
    return None


def headers_of(message: Message) -> Headers:
    """Those of a scope or of a response's start, named in lower case."""
    return [(bytes(name).lower(), bytes(value)) for name, value in message.get("headers", ())]


def as_text(headers: Headers) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}


def audience(scope: Scope) -> Audience:
    found = audience_of(scope["method"], as_text(headers_of(scope)))
    # Only an `EventSource` needs a browser's answers, and it can only GET.
    return replace(found, browser=False) if found.browser and scope["method"] != "GET" else found


def query_pairs(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The query's names and values, still percent-encoded."""
    pairs = (pair.partition(b"=") for pair in scope.get("query_string", b"").split(b"&"))
    return [(name, value) for name, _, value in pairs]


def own_query(query: bytes) -> bytes:
    """A query as the app's client wrote it, before ours added a stream or a look-up to its end."""
    parts = query.split(b"&")
    names = [part.partition(b"=")[0] for part in parts]
    ours = [index for index, name in enumerate(names) if name in (_STREAM, _AGE, _STOP)]
    return b"&".join(parts[: ours[0]]) if ours else query


def find_target(scope: Scope) -> Target | None:
    """The stream that this request is about, if it names one."""
    if scope["method"] == "OPTIONS":
        return None
    last_event_id = header(scope, b"last-event-id")
    if _STREAM in scope.get("query_string", b""):
        stream_id = after = None
        for name, value in query_pairs(scope):
            if name == _STREAM:
                # An `after` ahead of the stream's id belongs to the app's own query.
                stream_id, after = value.decode("latin-1"), None
            elif name == b"after":
                after = value.decode("latin-1")
        if stream_id is not None:
            # The header wins: EventSource keeps its URL, `after` included, when it reconnects.
            if not last_event_id and after is not None:
                last_event_id = f"{stream_id}:{after}"
            return Target(stream_id, last_event_id, by_location=True)
    if last_event_id and (named := _LOOKS_GENERATED.match(last_event_id)):
        return Target(named[0], last_event_id, by_location=False)
    return None


def stops_by_key(scope: Scope) -> bool:
    """Whether a client gives up on the request that its key names."""
    key = header(scope, b"idempotency-key") or ""
    return wire.is_client_key(key) and _STOP in dict(query_pairs(scope))


def sent_at(scope: Scope) -> float | None:
    """When, on the monotonic clock, the request was sent that this one looks up."""
    try:
        age = float(dict(query_pairs(scope)).get(_AGE, b""))
    except ValueError:
        return None
    return monotonic() - age if age >= 0 else None


def location(query: bytes, stream_id: str) -> str:
    """A reference to the stream, relative to the URL of a request with this query."""
    kept = quote_from_bytes(own_query(query), safe="%&=+/:;,?@!$'()*[]")
    return f"?{kept}{'&' if kept else ''}{wire.STREAM_PARAMETER}={stream_id}"


def hide_stream_id(scope: Scope) -> None:
    """Shorten the id in the scope's query, from which the server writes its access log."""
    query = scope.get("query_string", b"").decode("latin-1")
    scope["query_string"] = wire.redact(query).encode("latin-1")


def is_event_stream(start: Message, headers: Headers) -> bool:
    """Whether this is a `200 text/event-stream` whose body can be read as it is."""
    is_labelled = False
    for name, value in headers:
        name = name.lower()
        if name == b"content-type":
            is_labelled = value.partition(b";")[0].strip().lower() == b"text/event-stream"
        elif name == b"content-encoding" and value.lower() != b"identity":
            return False
    return is_labelled and start["status"] == 200 and not start.get("trailers")
