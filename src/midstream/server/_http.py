"""What both of the server's sides know about HTTP/1.1, besides the parsing that httptools does."""

from collections.abc import Iterable

from starlette.responses import Response

from midstream.asgi.messages import Headers
from midstream.hub.interface import error_json
from midstream.stores.limits import KIB

# The longest first line and headers of a message, and likewise its trailers.
MAX_HEAD_BYTES = 64 * KIB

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


def encode_head(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    lines = [first_line, *(b"%b: %b" % (name, value) for name, value in headers), b"", b""]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
        raise ValueError("a header holds a line break")
    return head


def tokens(value: bytes) -> list[bytes]:
    """The members of a header that is a list."""
    return [token.strip() for token in value.lower().split(b",")]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name not in names]


def end_to_end(headers: Headers) -> Headers:
    """Headers that are named in lower case, without those that are about one connection."""
    dropped = _HOP_BY_HOP.union(
        *(tokens(value) for name, value in headers if name == b"connection")
    )
    return [(name, value) for name, value in headers if name not in dropped]


def error_response(status: int, type: str, message: str) -> Response:
    """An error in the form that the middleware's have, and that SDKs show to their users."""
    headers = {"Cache-Control": "no-store"}
    return Response(error_json(type, message), status, headers, "application/json")
