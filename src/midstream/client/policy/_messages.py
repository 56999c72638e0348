"""Requests and responses as the policy sees them, and what it reads from them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum
from http.client import responses
from typing import TypeAlias
from urllib.parse import parse_qs, urljoin, urlsplit

from midstream.sse import wire
from midstream.sse.payloads import error_message, json_or_none, quote

HeaderList: TypeAlias = Sequence[tuple[bytes, bytes]]

DEFAULT_HEARTBEAT = 15.0
# Longer waits overflow the system's timers, and nobody means them.
LONGEST_WAIT = 86_400.0

_BODY_HEADERS = (b"content-", b"transfer-encoding", b"expect", b"trailer")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def _header(headers: HeaderList, name: str) -> bytes:
    wanted = name.lower().encode()
    return next((value for key, value in headers if key.lower() == wanted), b"")


@dataclass(frozen=True, slots=True)
class RequestHead:
    """A request without its body. `url` is absolute."""

    method: str
    url: str
    headers: HeaderList

    def header(self, name: str) -> bytes:
        return _header(self.headers, name)

    def with_header(self, name: str, value: bytes) -> "RequestHead":
        """A copy in which the header has this value, or is absent if that is empty."""
        key = name.encode()
        others = [pair for pair in self.headers if pair[0].lower() != key.lower()]
        return RequestHead(self.method, self.url, [*others, (key, value)] if value else others)

    def follow_up(self, method: str, url: str) -> "RequestHead":
        """A request with the same credentials, and no body."""
        headers = [pair for pair in self.headers if not pair[0].lower().startswith(_BODY_HEADERS)]
        return RequestHead(method, url, headers)


@dataclass(frozen=True, slots=True)
class Attempt:
    """A request to send after `delay`.

    `timeout` limits the wait for its headers; `None` leaves that to the caller's own settings.
    `reauthenticate` asks for fresh credentials in place of those in its headers.
    `follow_redirects` allows redirects, if the first request did.
    """

    request: RequestHead
    delay: float = 0.0
    timeout: float | None = None
    reauthenticate: bool = False
    follow_redirects: bool = False


class Breakage(Enum):
    """How a connection failed."""

    UNREACHED = "the server could not be reached"  # Nothing was sent.
    BROKEN = "the connection broke"
    SILENT = "the connection went silent"
    INVALID = "the request could not be made"  # Trying again is of no use.


@dataclass(slots=True)
class Outcome:
    """What came of one request: a response, a failure, or a response whose body failed.

    `status` is `None` without a response. `body` is the body, or its start, if that is no stream.
    `detail` may say more about the failure.
    """

    status: int | None = None
    headers: HeaderList = ()
    body: bytes = b""
    failure: Breakage | None = None
    detail: str = ""

    def header(self, name: str) -> str:
        return _header(self.headers, name).decode("latin-1")

    @property
    def is_stream(self) -> bool:
        return self.status == 200 and self.has_stream_type

    @property
    def has_stream_type(self) -> bool:
        return self.header("content-type").partition(";")[0].strip().lower() == "text/event-stream"

    @property
    def error_type(self) -> object:
        """The `type` in a body that has the form of midstream's errors."""
        match self.body and json_or_none(self.body):
            case {"error": {"type": name}}:
                return name
        return None

    @property
    def heartbeat(self) -> float:
        """The longest silence of a healthy stream, in seconds."""
        return _seconds(self.header(wire.HEARTBEAT_HEADER)) or DEFAULT_HEARTBEAT

    @property
    def retry_after(self) -> float:
        value = self.header("retry-after")
        try:
            wait = parsedate_to_datetime(value).timestamp() - time.time()
        except (ValueError, OverflowError):
            return _seconds(value)
        return max(0.0, min(wait, LONGEST_WAIT))


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return min(seconds, LONGEST_WAIT) if seconds > 0 else 0.0


def describe(outcome: Outcome) -> str:
    """Why a request gave no stream, or why its stream stopped. It names no URL."""
    status, body = outcome.status, outcome.body
    if status is None or outcome.is_stream:
        failure = outcome.failure
        return outcome.detail or (failure.value if failure else "the server closed the stream")
    if status == 200:
        content_type = outcome.header("content-type") or "no content type"
        text = f"the server answered with {content_type!r}, not an event stream"
    else:
        text = f"the server answered {status} {responses.get(status, '')}".rstrip()
    if not body.strip():
        return text
    if status != 200 and b'"message"' in body:
        body = error_message(body).encode()
    return f"{text}: {quote(body)}"


def location(request: RequestHead, outcome: Outcome) -> str | None:
    """The URL at which a midstream server has this response's stream, if on the same origin."""
    if not outcome.is_stream:
        return None
    reference = outcome.header(wire.LOCATION_HEADER)
    if not reference:
        return request.url if request.method == "GET" and is_location(request.url) else None
    try:
        url = urljoin(request.url, reference)
        if not reference.isprintable() or origin(url) != origin(request.url):
            return None
    except ValueError:
        return None
    # The host is the request's own text, since HTTP libraries differ in how they parse odd ones.
    return urlsplit(url)._replace(netloc=urlsplit(request.url).netloc).geturl()


def is_location(url: str) -> bool:
    return wire.STREAM_PARAMETER in parse_qs(urlsplit(url).query)


def origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.hostname}:{parts.port or _DEFAULT_PORTS.get(parts.scheme)}"


def with_query(url: str, **parameters: object) -> str:
    """`url` with these parameters last, in place of any that it has by their names."""
    parts = urlsplit(url)
    own = [pair for pair in parts.query.split("&") if pair.partition("=")[0] not in parameters]
    added = [f"{name}={value}" for name, value in parameters.items()]
    return parts._replace(query="&".join(filter(None, own + added)), fragment="").geturl()
