"""The policy's plain requests and outcomes in httpx2's terms, and back."""

import logging
from contextlib import aclosing, closing, suppress
from traceback import walk_tb
from typing import Any

import anyio
import httpx2

from midstream.client import policy
from midstream.client.policy import Attempt, Breakage, Cancellation, Outcome, RequestHead
from midstream.sse.wire import redact

# Response hooks often raise for a status, which is then judged like any other.
BREAKS = (httpx2.RequestError, httpx2.HTTPStatusError)

_BREAKAGES = (
    (httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout, Breakage.UNREACHED),
    (httpx2.ProxyError, Breakage.UNREACHED),
    (httpx2.LocalProtocolError | httpx2.UnsupportedProtocol, Breakage.INVALID),
    (httpx2.TooManyRedirects, Breakage.INVALID),
    (httpx2.TimeoutException, Breakage.SILENT),
    (httpx2.RequestError, Breakage.BROKEN),
)


def head_of(request: httpx2.Request) -> RequestHead:
    return RequestHead(request.method, str(request.url), request.headers.raw)


def outcome_of(
    response: httpx2.Response | None, error: Exception | None = None, body: bytes = b""
) -> Outcome:
    if isinstance(error, httpx2.HTTPStatusError):
        response, error = error.response, None
        with suppress(httpx2.ResponseNotRead):
            body = response.content
    outcome = Outcome(response.status_code, response.headers.raw, body) if response else Outcome()
    if error:
        kinds = (breakage for kind, breakage in _BREAKAGES if isinstance(error, kind))
        outcome.failure = next(kinds, Breakage.INVALID)
        if outcome.failure is Breakage.UNREACHED:
            outcome.detail = str(error) or type(error).__name__
        elif outcome.failure is Breakage.INVALID:
            outcome.detail = type(error).__name__  # Its text may quote a header or the location.
    return outcome


def location(response: httpx2.Response) -> str | None:
    """The URL from which this response's stream can be read again, by any process.

    It is `None` if the stream is not resumable. Keep it as secret as the answer itself.
    """
    return policy.location(head_of(response.request), outcome_of(response))


class NewerCookies:
    """The cookies that follow-ups add to a request's. Load balancers find its worker by them.

    They are the client's, unless the request came with cookies of its own. The client may then be
    asking for many users and hold another's, so only the answers to this request count.
    """

    def __init__(self, clients: httpx2.Cookies, request: httpx2.Request) -> None:
        sent = request.headers.get("cookie")
        self._is_apart = sent is not None and sent != _cookie_header(clients, request)
        self._jar = httpx2.Cookies() if self._is_apart else clients

    def note(self, response: httpx2.Response) -> None:
        if self._is_apart:
            self._jar.extract_cookies(response)

    def add_to(self, request: httpx2.Request) -> None:
        if newer := _cookie_header(self._jar, request):
            pairs = map(str.strip, f"{request.headers.get('cookie', '')};{newer}".split(";"))
            by_name = {pair.partition("=")[0]: pair for pair in pairs if pair}
            request.headers["Cookie"] = "; ".join(by_name.values())


def _cookie_header(jar: httpx2.Cookies, request: httpx2.Request) -> str:
    return httpx2.Request(request.method, request.url, cookies=jar).headers.get("cookie") or ""


class FollowUps:
    """Builds the requests that follow a first one, with its settings.

    `options` are those that `send` was given for `asked`, which auth and redirects made `sent`.
    """

    def __init__(
        self,
        cookies: NewerCookies,
        asked: httpx2.Request,
        sent: httpx2.Request,
        options: dict[str, Any],
    ) -> None:
        self.cookies = cookies
        self._extensions = {k: v for k, v in sent.extensions.items() if k != "target"}
        self._options = options
        if sent is not asked and sent.url.origin != asked.url.origin:
            # A redirect led here, and credentials do not follow.
            self._options = options | {"auth": httpx2.Auth()}

    def build(self, attempt: Attempt) -> dict[str, Any]:
        """The arguments of `send`."""
        head, limit = attempt.request, attempt.timeout or policy.LONGEST_WAIT
        own = self._extensions.get("timeout", {})
        timeout = {key: min(own.get(key) or limit, limit) for key in ("pool", "connect", "write")}
        extensions = self._extensions | {"timeout": timeout | {"read": limit}}
        request = httpx2.Request(head.method, head.url, headers=head.headers, extensions=extensions)
        self.cookies.add_to(request)

        arguments = self._options | {"request": request}
        if not attempt.follow_redirects:
            arguments["follow_redirects"] = False
        if not attempt.reauthenticate:
            # The server wants the first request's credentials, which an auth flow might replace.
            arguments["auth"] = httpx2.Auth()
        return arguments


def send(client: httpx2.Client, arguments: dict[str, Any]) -> httpx2.Response:
    """Send as httpx2 alone does, leaving the body unread."""
    return httpx2.Client.send(client, stream=True, **arguments)


async def asend(client: httpx2.AsyncClient, arguments: dict[str, Any]) -> httpx2.Response:
    try:
        return await httpx2.AsyncClient.send(client, stream=True, **arguments)
    except Exception as error:
        # Under uvloop, a connection that is reset as it opens gives an `AttributeError` in anyio.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(module.startswith("httpcore2._backends.") for module in modules):
            request = arguments["request"]
            raise httpx2.NetworkError("the connection broke", request=request) from error
        raise


def cancel(client: httpx2.Client, follow_ups: FollowUps, cancellation: Cancellation) -> None:
    while attempt := cancellation.attempt:
        try:
            with closing(send(client, follow_ups.build(attempt))) as response:
                body = response.read() if response.is_error else b""
            cancellation.heard(outcome_of(response, body=body))
        except Exception as error:
            cancellation.heard(outcome_of(None, error))


async def acancel(
    client: httpx2.AsyncClient, follow_ups: FollowUps, cancellation: Cancellation
) -> None:
    # A cancelled task gives its streams up too, and their producers must hear of it.
    with anyio.CancelScope(shield=True):
        while attempt := cancellation.attempt:
            try:
                async with aclosing(await asend(client, follow_ups.build(attempt))) as response:
                    body = await response.aread() if response.is_error else b""
                cancellation.heard(outcome_of(response, body=body))
            except Exception as error:
                cancellation.heard(outcome_of(None, error))


def with_body(
    response: httpx2.Response,
    body: httpx2.SyncByteStream | httpx2.AsyncByteStream,
    request: httpx2.Request,
) -> httpx2.Response:
    """A response to `request` like this one, but for its body, which is already decompressed."""
    headers = [
        (name, value)
        for name, value in response.headers.raw
        if name.lower() not in (b"content-encoding", b"content-length")
    ]
    return httpx2.Response(
        response.status_code,
        headers=headers,
        stream=body,
        request=request,
        extensions=response.extensions,
        history=response.history,
        default_encoding=response.default_encoding,
    )


def hide_stream_ids() -> None:
    """Keep stream ids out of the line that httpx2 logs for each request. Safe to call again."""
    logging.getLogger("httpx2").addFilter(_shorten_ids)


def _shorten_ids(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            redact(str(value)) if isinstance(value, httpx2.URL) else value for value in record.args
        )
    return True
