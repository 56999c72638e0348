"""What the client reads from responses, and the requests it derives from the first one."""

import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from midstream.sse.payloads import error_message, quote

DEFAULT_HEARTBEAT = 15.0
# Longer waits overflow the system's timers, and nobody means them.
LONGEST_WAIT = 86_400.0

_BODY_HEADERS = ("content-", "transfer-encoding", "expect", "trailer")


def is_event_stream(response: httpx2.Response) -> bool:
    media_type = response.headers.get("content-type", "").partition(";")[0]
    return response.status_code == 200 and media_type.strip().lower() == "text/event-stream"


def is_location(url: httpx2.URL) -> bool:
    return "midstream" in url.params


def location(response: httpx2.Response) -> str | None:
    """The URL from which this response's stream can be read again, by any process.

    It is `None` if the stream is not resumable. Keep it as secret as the answer itself.
    """
    if not is_event_stream(response):
        return None
    request = response.request
    reference = response.headers.get("midstream-location")
    if not reference:
        return str(request.url) if request.method == "GET" and is_location(request.url) else None
    try:
        url = request.url.join(reference)
    except (httpx2.InvalidURL, ValueError):
        return None
    return str(url) if url.origin == request.url.origin else None


def heartbeat(response: httpx2.Response) -> float:
    """The longest silence of a healthy stream, in seconds."""
    return _seconds(response.headers.get("midstream-heartbeat", "")) or DEFAULT_HEARTBEAT


def retry_after(response: httpx2.Response) -> float:
    value = response.headers.get("retry-after", "")
    try:
        return max(0.0, min(parsedate_to_datetime(value).timestamp() - time.time(), LONGEST_WAIT))
    except (ValueError, OverflowError):
        return _seconds(value)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0.0
    return min(seconds, LONGEST_WAIT) if seconds > 0 else 0.0


def describe(response: httpx2.Response, body: bytes) -> str:
    """Why a response is no event stream, given the start of its body. It names no URL."""
    if response.status_code == 200:
        content_type = response.headers.get("content-type", "no content type")
        text = f"the server answered with {content_type!r}, not an event stream"
    else:
        phrase = httpx2.codes.get_reason_phrase(response.status_code)
        text = f"the server answered {response.status_code} {phrase}".rstrip()
    if not body.strip():
        return text
    if response.status_code != 200 and b'"message"' in body:
        body = error_message(body).encode()
    return f"{text}: {quote(body)}"


def follow_up(
    first: httpx2.Request,
    method: str,
    url: str,
    cookies: httpx2.Cookies,
    timeout: dict[str, float],
) -> httpx2.Request:
    """A request without a body that has the credentials and settings of the first."""
    headers = [
        (name, value)
        for name, value in first.headers.raw
        if not name.decode("latin-1").lower().startswith((*_BODY_HEADERS, "last-event-id"))
    ]
    extensions: dict[str, Any] = {**first.extensions, "timeout": timeout}
    extensions.pop("target", None)
    request = httpx2.Request(method, url, headers=headers, extensions=extensions)
    # Cookies set since then count too: load balancers use them to find the same worker again.
    if newer := httpx2.Request(method, url, cookies=cookies).headers.get("cookie"):
        pairs = [pair.strip() for pair in f"{first.headers.get('cookie', '')};{newer}".split(";")]
        by_name = {pair.partition("=")[0]: pair for pair in pairs if pair}
        request.headers["Cookie"] = "; ".join(by_name.values())
    return request
