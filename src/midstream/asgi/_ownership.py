"""Whose stream it is. Only a salted hash is stored."""

import hashlib
import hmac
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from urllib.parse import unquote_to_bytes

import msgspec

from midstream.asgi._request import query_pairs
from midstream.asgi._types import Scope

Identity: TypeAlias = str | bytes | int | None
Owner: TypeAlias = Callable[[Scope], Identity | Awaitable[Identity]]

_CREDENTIAL_HEADERS = {b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"}


class Meta(msgspec.Struct, omit_defaults=True):
    """What the middleware stores with a stream."""

    owner: str = ""


def credentials(scope: Scope) -> bytes | None:
    """The default owner: all the credentials that the request carries."""
    found = [
        (name.lower(), value)
        for name, value in scope["headers"]
        if name.lower() in _CREDENTIAL_HEADERS
    ]
    found += [
        (name, unquote_to_bytes(value)) for name, value in query_pairs(scope) if name == b"key"
    ]
    return msgspec.json.encode(sorted(found)) if found else None


async def owner_hash(owner: Owner, scope: Scope, stream_id: str) -> str:
    """The requester's mark on this stream; empty for nobody in particular."""
    identity = owner(scope)
    if inspect.isawaitable(identity):
        identity = await identity
    if identity is None:
        return ""
    secret = identity if isinstance(identity, bytes) else str(identity).encode(errors="replace")
    return hmac.new(stream_id.encode(), secret, hashlib.sha256).hexdigest()


async def may_read(owner: Owner, scope: Scope, stream_id: str, meta: str) -> bool:
    stored = msgspec.json.decode(meta or "{}", type=Meta).owner
    return not stored or hmac.compare_digest(stored, await owner_hash(owner, scope, stream_id))
