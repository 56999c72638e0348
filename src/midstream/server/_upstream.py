"""The upstream's address, and the headers that cross the relay."""

import re
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from yarl import URL

from midstream.asgi.messages import Headers, Scope
from midstream.server.settings import CannotServe

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
# These are about the request to the relay; aiohttp writes its own.
_REWRITTEN = {b"host", b"content-length", b"expect"}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_PARENT_SEGMENT = re.compile(rb"[/\\]\.\.(?:[/\\;]|$)")


class Upstream:
    """The one server that requests go to. Its `str` is safe to print."""

    def __init__(self, url: str) -> None:
        # No message quotes the URL, which may hold a key.
        try:
            self._base = base = URL(url.strip())
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.raw_host:
            raise CannotServe("the upstream must be a URL such as http://127.0.0.1:8000")
        if base.raw_user or base.raw_password:
            raise CannotServe("the upstream's URL cannot hold credentials: clients send their own")
        self._prefix = base.raw_path.rstrip("/")

    def __str__(self) -> str:
        return f"{self._base.origin()}{self._prefix}"

    def url_for(self, scope: Scope) -> URL | None:
        """The request's path and query as sent, appended; `None` if they would lead outside."""
        path: bytes = scope["raw_path"]
        if not path.startswith(b"/"):
            return None
        if self._prefix and _PARENT_SEGMENT.search(unquote_to_bytes(path)):
            return None
        queries = self._base.raw_query_string, _text(scope["query_string"])
        # Built from parts and never parsed, so that nothing in the request can become the host.
        return URL.build(
            scheme=self._base.scheme,
            authority=self._base.raw_authority,
            path=self._prefix + _text(path),
            query_string="&".join(filter(None, queries)),
            encoded=True,
        )


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The headers, named in lower case, without those that are about one connection."""
    # aiohttp reads control characters in a value, which uvicorn refuses to write.
    lowered = [(name.lower(), _CONTROL.sub(b" ", value)) for name, value in headers]
    dropped = _HOP_BY_HOP.union(
        *(_tokens(value) for name, value in lowered if name == b"connection")
    )
    return [(name, value) for name, value in lowered if name not in dropped]


def request_headers(scope: Scope) -> list[tuple[str, str]]:
    """What the upstream gets of a request's headers."""
    headers = []
    for name, value in end_to_end(scope["headers"]):
        if name == b"accept-encoding":
            # The answer may be a stream, which the relay must be able to read.
            value = b"gzip" if b"gzip" in _tokens(value) else b"identity"
        if name not in _REWRITTEN:
            headers.append((_text(name), _text(value)))
    return headers


def _tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.lower().split(b",")]


def _text(raw: bytes) -> str:
    """aiohttp takes text, and sends it as UTF-8."""
    return raw.decode(errors="replace")
