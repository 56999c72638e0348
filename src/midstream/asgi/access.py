"""Whose stream it is. Only hashes are stored, each salted with the stream's id.

A stream belongs to what the app's `owner` function returns, or else to the request's credentials.
A later request must show the same.

Without either, a request with cookies binds its stream to its client, and a later one needs any of
three passes: the same cookies; our own cookie, which outlasts changes to the others; or the key
that one of our clients made for the request, since a response that was cut brought no cookie.
"""

import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from urllib.parse import unquote_to_bytes

import msgspec

from midstream.asgi.messages import Headers, Scope, header, headers_of, query_pairs
from midstream.hub.interface import Meta, resolved
from midstream.sse import wire

Identity: TypeAlias = str | bytes | int | None
Owner: TypeAlias = Callable[[Scope], Identity | Awaitable[Identity]]

_CREDENTIAL_HEADERS = {b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"}
# The rest of the name is random, so that two first responses do not overwrite each other's.
_OWN_COOKIE = b"midstream_"

# These differ between two tries of one sender, and say nothing of who that is.
_INCIDENTAL_HEADERS = (
    *(b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"b3", b"x-b3-", b"x-datadog-"),
    *(b"x-amzn-trace-id", b"x-cloud-trace-context", b"uber-trace-id", b"newrelic", b"cf-ray"),
    *(b"request-id", b"x-request-id", b"x-correlation-id", b"x-request-start"),
    *(b"x-stainless-retry-count", b"x-retry-count", b"x-envoy-attempt-count", b"amz-sdk-request"),
    *(b"content-length", b"transfer-encoding", b"expect", b"connection", b"keep-alive"),
)


def credentials(scope: Scope) -> bytes | None:
    """All the credentials that the request carries."""
    found = [pair for pair in headers_of(scope) if pair[0] in _CREDENTIAL_HEADERS]
    found += [
        (name, unquote_to_bytes(value)) for name, value in query_pairs(scope) if name == b"key"
    ]
    return msgspec.json.encode(sorted(found)) if found else None


async def identify(owner: Owner | None, scope: Scope) -> bytes | None:
    """Who sent the request, as far as that is known."""
    identity = await resolved((owner or credentials)(scope))
    if identity is None or isinstance(identity, bytes):
        return identity
    return str(identity).encode(errors="replace")


async def claim(owner: Owner | None, scope: Scope, stream_id: str) -> tuple[Meta, Headers]:
    """What makes a new stream its sender's: members of its meta, and headers for its response."""
    if (identity := await identify(owner, scope)) is not None:
        return {"owner": _seal(stream_id, identity)}, []
    cookies = _cookies_in(headers_of(scope))
    if owner is not None or not cookies:
        return {}, []
    passes, headers = _passes(scope, cookies), []
    if not any(cookie.startswith(_OWN_COOKIE) for cookie in cookies):
        own = _OWN_COOKIE + f"{secrets.token_hex(4)}={secrets.token_hex(16)}".encode()
        passes.append(own)
        is_cross_site = header(scope, b"sec-fetch-site") == "cross-site"
        rules = b"None; Secure; Partitioned" if is_cross_site else b"Lax"
        if scope.get("scheme") == "https" and not is_cross_site:
            rules += b"; Secure"
        headers.append((b"set-cookie", b"%b; Path=/; HttpOnly; SameSite=%b" % (own, rules)))
    # A worker of version 0.1 knows no passes, and must find an owner that nobody is.
    return {"owner": "passes", "passes": [_seal(stream_id, each) for each in passes]}, headers


def key_pass(scope: Scope, stream_id: str) -> Meta:
    """What lets a client in by its key alone, if the request has one of our clients' keys."""
    return {"passes": [_seal(stream_id, each) for each in _passes(scope, [])]}


async def may_read(owner: Owner | None, scope: Scope, stream_id: str, meta: Meta) -> bool:
    if not meta.get("owner"):
        return True
    accepted = [meta["owner"], *meta.get("passes", ())]
    shown = _passes(scope, _cookies_in(headers_of(scope))) if "passes" in meta else []
    if (identity := await identify(owner, scope)) is not None:
        shown.append(identity)
    seals = [_seal(stream_id, each) for each in shown]
    return any(hmac.compare_digest(stored, seal) for stored in accepted for seal in seals)


def telling_headers(headers: Headers) -> Headers:
    """All that an app could know a request's sender by, in a fixed order."""
    told = [pair for pair in headers if not pair[0].startswith((*_INCIDENTAL_HEADERS, b"cookie"))]
    return sorted(told) + [(b"cookie", cookie) for cookie in _cookies_in(headers)]


def _cookies_in(headers: Headers) -> list[bytes]:
    """Each `name=value`, sorted. HTTP/2 may spread them over several headers."""
    lines = [value for name, value in headers if name == b"cookie"]
    return sorted(filter(None, (pair.strip() for line in lines for pair in line.split(b";"))))


def _passes(scope: Scope, cookies: list[bytes]) -> list[bytes]:
    passes = [cookie for cookie in cookies if cookie.startswith(_OWN_COOKIE)][:8]
    if others := [cookie for cookie in cookies if not cookie.startswith(_OWN_COOKIE)]:
        passes.append(b"cookies;" + b";".join(others))
    if wire.is_client_key(key := header(scope, b"idempotency-key") or ""):
        passes.append(key.encode())
    return passes


def _seal(stream_id: str, secret: bytes) -> str:
    return hmac.new(stream_id.encode(), secret, hashlib.sha256).hexdigest()
