"""What a request says about resuming: which stream, from where, and who is asking."""

import re
from dataclasses import dataclass
from urllib.parse import quote_from_bytes

from midstream.asgi._types import Scope
from midstream.sse import resume_from
from midstream.sse.wire import redact

# Looser than what the hub generates, so that a damaged id gets a 404 and does not rerun the route.
_LOOKS_GENERATED = re.compile(r"ms_[\w-]{16,}", re.ASCII)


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
    for key, value in scope["headers"]:
        if key.lower() == name:
            return str(value, "utf-8", "replace").strip()
    return None


def query_pairs(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The query's names and values, still percent-encoded."""
    pairs = (pair.partition(b"=") for pair in scope.get("query_string", b"").split(b"&"))
    return [(name, value) for name, _, value in pairs]


def find_target(scope: Scope) -> Target | None:
    """The stream that this request is about, if it is one for the middleware."""
    if scope["method"] == "OPTIONS":
        return None
    last_event_id = header(scope, b"last-event-id")
    stream_id = after = None
    for name, value in query_pairs(scope):
        if name == b"midstream":
            # An `after` ahead of the stream's id belongs to the app's own query.
            stream_id, after = value.decode("latin-1"), None
        elif name == b"after":
            after = value.decode("latin-1")
    if stream_id is not None:
        # The header wins: EventSource keeps its URL, `after` included, when it reconnects.
        if not last_event_id and after is not None:
            last_event_id = f"{stream_id}:{after}"
        return Target(stream_id, last_event_id, by_location=True)
    if not last_event_id:
        return None
    named = resume_from(last_event_id) or last_event_id.partition(":")
    target = Target(named[0], last_event_id, by_location=False)
    return target if target.looks_generated else None


def location(scope: Scope, stream_id: str) -> bytes:
    """A reference to the stream, relative to the request's URL."""
    query = quote_from_bytes(scope.get("query_string", b""), safe="%&=+/:;,?@!$'()*[]")
    return f"?{query}{'&' if query else ''}midstream={stream_id}".encode()


def hide_stream_id(scope: Scope) -> None:
    """Shorten the id in the scope's query, from which the server writes its access log."""
    query = scope.get("query_string", b"").decode("latin-1")
    scope["query_string"] = redact(query).encode("latin-1")


def is_browser(scope: Scope) -> bool:
    """Whether the sender may be an `EventSource`, which can only GET."""
    # Browsers send Sec-Fetch-Mode to secure origins only.
    return scope["method"] == "GET" and (
        header(scope, b"sec-fetch-mode") is not None
        or (header(scope, b"user-agent") or "").startswith("Mozilla/")
    )
