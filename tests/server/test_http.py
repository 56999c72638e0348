"""The server's side of HTTP: what clients may send, and how they can tell a cut."""

import asyncio
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from midstream.server._inbound import HttpServer
from tests.server.scripted import CHUNKED, Asking
from tests.server.streams import error_of, outcome
from tests.support.environment import program
from tests.support.serve import Serve
from tests.support.waiting import eventually

LIMIT = 65536
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
HEALTH = b"GET /_midstream/health HTTP/1.1\r\nHost: localhost\r\n"


@contextmanager
def connection_to(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        yield connection


def rest_of(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.fixture(scope="module")
def impatient(_shared_upstream):
    with Serve("--upstream", _shared_upstream.url, "--stall-timeout", 0.3) as server:
        yield server


@pytest.mark.parametrize(("size", "status"), [(LIMIT, b"200"), (LIMIT + 1, b"431")])
def test_a_head_may_have_64_kib(relay, size, status):
    with connection_to(relay) as connection:
        connection.sendall((HEALTH + b"X: ").ljust(size - 4, b"x") + b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        HEALTH + b"X: ",
        b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Trailer: ",
    ],
    ids=["target", "header", "trailer"],
)
def test_a_head_without_end_is_refused_and_not_read(relay, upstream, start):
    with connection_to(relay) as connection:
        connection.sendall(start)
        connection.settimeout(0.2)
        with pytest.raises((TimeoutError, ConnectionError)):
            connection.sendall(b"x" * 50_000_000)
        connection.settimeout(30)
        assert connection.recv(12) == b"HTTP/1.1 431"


@pytest.mark.parametrize(
    "start", [HEALTH, b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf"], ids=["head", "body"]
)
def test_a_request_that_stops_coming_gets_408(impatient, upstream, start):
    with connection_to(impatient) as connection:
        connection.sendall(start)
        assert rest_of(connection).startswith(b"HTTP/1.1 408")


def test_a_head_that_keeps_dripping_gets_408(impatient):
    with connection_to(impatient) as connection:
        connection.sendall(HEALTH + b"X: ")
        connection.settimeout(0.05)
        answer = b""
        while not answer:
            connection.sendall(b"x")
            with suppress(TimeoutError):
                answer = connection.recv(12)
        assert answer == b"HTTP/1.1 408"


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01 a TLS handshake",
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\n\r\n",
    ],
)
def test_a_malformed_request_gets_400_after_those_before_it(relay, upstream, sent):
    with connection_to(relay) as connection:
        connection.sendall(HEALTH + b"\r\n" + sent)
        first, second = rest_of(connection).split(b"HTTP/1.1 ")[1:3]
    assert (first[:3], second[:3]) == (b"200", b"400")


def test_pipelined_requests_are_answered_in_order(relay, upstream):
    post = b"POST /%d HTTP/1.1\r\nContent-Length: 1\r\n%b\r\n%d"
    with connection_to(relay) as connection:
        connection.sendall(post % (1, b"", 1) + post % (2, b"Connection: close\r\n", 2))
        for _ in range(2):
            call = upstream.call()
            call.answer(b"<%b %b>" % (call.target.encode(), call.body))
        answers = rest_of(connection)
    assert answers.index(b"</1 1>") < answers.index(b"</2 2>")


def test_a_client_that_expects_it_is_told_to_continue(relay, upstream):
    with connection_to(relay) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        upstream.call().answer()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_an_answer_that_needs_no_body_outlasts_the_wait_for_one(impatient, upstream):
    asking = Asking(impatient)
    call = upstream.call().stream(b"data: 1\n\n")
    asking.until(b"data: 1")
    headers = f"Last-Event-ID: {asking.stream_id}:0", "Expect: 100-continue", "Content-Length: 2"
    resuming = Asking(impatient, "/v1/stream", *headers, method="POST")
    assert resuming.response.status == 200
    later = Asking(impatient, "/", "Content-Length: 2", method="POST")
    assert error_of(later) == (408, "request_timeout")
    call.send(b"data: 2\n\n").end()
    assert outcome(resuming.body()) == (["2"], None)


def test_a_refusal_reaches_a_client_that_is_still_sending(relay, upstream):
    asking = Asking(relay, "/", "Origin: https://a.test", method="POST", body=b"x" * 20_000_000)
    assert error_of(asking) == (403, "forbidden_origin")


@pytest.mark.parametrize(
    ("framing", "body"),
    [((), b"x" * 200_000), ((CHUNKED,), b"30d40\r\n%b\r\n0\r\n\r\n" % (b"x" * 200_000))],
    ids=["length", "chunks"],
)
def test_an_offer_of_http_2_is_declined_and_the_body_kept(relay, upstream, framing, body):
    asking = Asking(relay, "/v1", *H2C, *framing, method="POST", body=body)
    call = upstream.call()
    call.answer(b"fine")
    assert (call.body, asking.body()) == (b"x" * 200_000, b"fine")
    assert sorted(call.headers) == ["content-length", "host"]


def test_curl_can_post_with_http2(relay, upstream):
    command = [program("curl"), "--silent", "--noproxy", "*", "--http2", "--data", "{}", relay.url]
    with ThreadPoolExecutor() as pool:
        output = pool.submit(subprocess.check_output, command, timeout=30)
        call = upstream.call().stream(b"data: 1\n\n")
        call.end()
        assert (call.body, outcome(output.result())) == (b"{}", (["1"], None))


def test_an_http_1_0_client_gets_no_chunks(relay, upstream):
    asking = Asking(relay, http="1.0")
    call = upstream.call().stream()
    for token in (b"data: 1", b"data: 2"):
        call.send(token + b"\n\n")
        asking.until(token)
    call.end()
    assert asking.response.getheader("transfer-encoding") is None
    assert outcome(asking.body()) == (["1", "2"], None)


def test_an_http_1_0_client_is_reset_where_its_answer_is_cut(upstream):
    with Serve("--upstream", upstream.url) as server:
        for cut in (lambda call: call.drop(), lambda _: server.kill()):
            asking = Asking(server, http="1.0")
            call = upstream.call().start(CHUNKED).send(b"half")
            asking.until(b"half")
            cut(call)
            with pytest.raises(ConnectionResetError):
                asking.body()


@pytest.mark.parametrize("is_cut", [False, True])
async def test_an_http_1_0_answer_is_whole_only_once_its_last_bytes_have_left(is_cut):
    body = b"x" * 20_000_000  # more than sockets hold

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    server, listener = HttpServer(app, 60, lambda *_: None), socket.create_server(("127.0.0.1", 0))
    await server.start(listener)
    with socket.create_connection(listener.getsockname(), timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        await asyncio.to_thread(connection.recv, 1)
        server.close()
        if is_cut:
            server.abort()
            with pytest.raises(ConnectionResetError):
                await asyncio.to_thread(rest_of, connection)
        else:
            assert (await asyncio.to_thread(rest_of, connection)).endswith(body)
    await eventually(lambda: not server.tasks)


def test_a_reader_that_falls_behind_delays_nobody_and_misses_nothing(relay, upstream):
    quick = Asking(relay)
    call = upstream.call().stream()
    behind = Asking(relay, quick.location)
    assert behind.response.status == 200
    sent = [f"{number:030000}" for number in range(400)]  # more than sockets hold
    for payload in sent:
        call.send(f"data: {payload}\n\n".encode())
        quick.received = b""
        quick.until(payload[-8:].encode() + b"\nid: ")
    call.end()
    assert outcome(behind.body()) == (sent, None)


def test_a_head_request_for_a_running_stream_gets_no_events(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().stream(b"data: 1\n\n")
    asking.until(b"data: 1")
    with connection_to(relay) as connection:
        lines = f"HEAD / HTTP/1.1\r\nLast-Event-ID: {asking.stream_id}:0\r\nConnection: close"
        connection.sendall(lines.encode() + b"\r\n\r\n")
        head = connection.recv(4096)
        call.send(b"data: 2\n\n").end()
        assert (head[:12], rest_of(connection)) == (b"HTTP/1.1 200", b"")
