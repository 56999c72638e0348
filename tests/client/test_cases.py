"""The table of scripted cases that the browser client passes too, over real sockets."""

import asyncio
import ssl
import threading
from contextlib import contextmanager, suppress

import httpx2
import pytest

from midstream import EventTooLarge, StreamTruncated
from midstream.client import AsyncClient, Client, ResumeFailed
from tests.support.scripts import CASES, Result, ScriptedServer

ERRORS = {
    ResumeFailed: "ResumeFailed",
    StreamTruncated: "StreamTruncated",
    EventTooLarge: "EventTooLarge",
    httpx2.TransportError: "network",
}
# Making one for each client would take longer than the cases do.
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@pytest.fixture(scope="module")
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def play(server, case):
    return server.play(case)


def request_of(client, play):
    """The request, and whether to stream it: the SDKs do unless they ask for JSON."""
    method, url, headers, body = map(play.request.get, ("method", "url", "headers", "body"))
    stream = headers.get("Accept") != "application/json"
    return {
        "request": client.build_request(method, url, headers=headers, content=body),
        "stream": stream,
    }


@contextmanager
def noting_errors(result):
    try:
        yield
    except tuple(ERRORS) as error:
        result.error = next(name for kind, name in ERRORS.items() if isinstance(error, kind))
        result.message = str(error)
        result.status_code = getattr(error, "status_code", None)
        result.last_event_id = getattr(error, "last_event_id", None)


def has_enough(play, body):
    return isinstance(play.stop, int) and body.count(b"\n\n") >= play.stop


@each_case
def test_client(play):
    result, body = Result(), b""
    with Client(verify=TLS, **play.options) as client, noting_errors(result):
        if play.stop == "before headers":
            sender = threading.Thread(target=send_in_vain, args=[client, play], daemon=True)
            sender.start()
            assert play.held.wait(20)
        else:
            response = client.send(**request_of(client, play))
            result.status = response.status_code
            for chunk in response.iter_bytes():
                body += chunk
                if has_enough(play, body):
                    break
            response.close()
    result.body = body.decode()
    play.check(result)


def send_in_vain(client, play):
    with suppress(httpx2.TransportError):
        client.send(**request_of(client, play))


@each_case
async def test_async_client(play):
    result, body = Result(), b""
    async with AsyncClient(verify=TLS, **play.options) as client:
        with noting_errors(result):
            sending = asyncio.create_task(client.send(**request_of(client, play)))
            if play.stop == "before headers":
                assert await asyncio.to_thread(play.held.wait, 20)
                sending.cancel()
                await asyncio.wait([sending])
            else:
                response = await sending
                result.status = response.status_code
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if has_enough(play, body):
                        break
                await response.aclose()
    result.body = body.decode()
    play.check(result)
