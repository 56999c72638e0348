"""What the upstream gets of a request, and the client of an answer that is no stream."""

import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from urllib.parse import urljoin

import openai
import pytest

from tests.server.scripted import CHUNKED, SSE, Asking, refusing_port
from tests.server.streams import error_of
from tests.support.models import CALLERS, chat_frames
from tests.support.serve import Serve

MIB = 2**20


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
def test_the_method_target_and_body_are_forwarded(relay, upstream, method):
    target, body = "/v1/a%2Fb/%7e/../c//?x=%20&x=a+b&y&z=%zz", os.urandom(2 * MIB)
    asking = Asking(relay, target, method=method, body=body)
    call = upstream.call()
    call.answer(b"fine")
    assert (call.command, call.target, call.body) == (method, target, body)
    assert asking.body() == b"fine"


def test_only_end_to_end_headers_are_forwarded_and_none_is_added(relay, upstream):
    kept = ["authorization: Bearer k", "cookie: a=b; c", "x-twice: 1", "x-twice: 2", "x-name: café"]
    dropped = ["Connection: X-Hop", "X-Hop: 1", "Keep-Alive: 5", "TE: trailers"]
    dropped += ["Proxy-Authorization: Basic a", "Expect: 100-continue"]
    asking = Asking(
        relay, "/", *kept, *dropped, CHUNKED, method="POST", body=b"1\r\nx\r\n0\r\n\r\n"
    )
    call = upstream.call()
    call.answer()
    seen = [f"{name.lower()}: {value}".encode("latin-1") for name, value in call.headers.items()]
    own = [f"host: 127.0.0.1:{upstream.server_port}", "content-length: 1"]
    assert sorted(line.decode() for line in seen) == sorted(kept + own)
    assert (call.body, asking.response.status) == (b"x", 200)


@pytest.mark.parametrize(
    ("accepted", "offered"),
    [("br, GZIP, zstd", "gzip"), ("br", "identity"), ("gzip;q=0", "identity")],
)
def test_the_upstream_is_offered_only_compression_that_both_can_read(
    relay, upstream, accepted, offered
):
    with Asking(relay, "/", f"Accept-Encoding: {accepted}"):
        call = upstream.call()
        call.answer()
    assert call.headers["accept-encoding"] == offered


@pytest.mark.parametrize("status", [200, 201, 302, 307, 401, 429, 500, 529])
def test_another_answer_passes_unchanged(relay, upstream, status):
    body = gzip.compress(b'{"error": {"message": "slow down"}}')
    headers = ["content-encoding: gzip", "retry-after: 7", "x-ratelimit-remaining: 0"]
    headers += ["set-cookie: a=1", "set-cookie: b=2", "location: https://a.test/elsewhere"]
    headers += ["date: Sat, 01 Jan 2000 00:00:00 GMT", "server: model", f"x-long: {'x' * 20_000}"]
    asking = Asking(relay)
    call = upstream.call()
    call.answer(body, *headers, "Keep-Alive: timeout=5", status=status)
    assert (asking.response.status, asking.body()) == (status, body)
    received = [f"{name}: {value}" for name, value in asking.response.getheaders()]
    assert received == [f"content-length: {len(body)}", *headers]
    assert "cookie" not in call.headers  # also after the earlier cases' Set-Cookie


def test_an_error_in_the_form_of_a_stream_passes_unchanged(relay, upstream):
    asking = Asking(relay)
    upstream.call().answer(b"data: no\r\n\r\n", SSE, status=429)
    assert (asking.response.status, asking.body()) == (429, b"data: no\r\n\r\n")


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("GET", 204)])
def test_an_answer_without_a_body_passes(relay, upstream, method, status):
    logged = len(relay.log)
    asking = Asking(relay, method=method)
    upstream.call().start("Content-Length: 5", status=status).drop()
    assert (asking.response.status, asking.body()) == (status, b"")
    assert "Traceback" not in relay.log[logged:]


def test_another_answer_is_streamed_and_a_cut_stays_a_cut(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().start("Content-Type: application/x-ndjson", CHUNKED).send(b"{}\n")
    assert asking.until(b"\n") == b"{}\n"
    call.drop()
    with pytest.raises(IncompleteRead):
        asking.body()


@pytest.mark.parametrize(
    ("target", "forwarded"),
    [
        ("//{other}/x", "//{other}/x"),
        ("/@{other}/x", "/@{other}/x"),
        ("/\\{other}/x", "/\\{other}/x"),
        ("/http://{other}/x", "/http://{other}/x"),
        ("http://{other}/x", "/x"),
        ("/x%0d%0aHost:%20{other}", "/x%0d%0aHost:%20{other}"),
    ],
)
def test_no_target_or_header_leads_to_another_host(relay, upstream, target, forwarded):
    with refusing_port() as port:
        other = f"127.0.0.1:{port}"
        asking = Asking(relay, target.format(other=other), f"Host: {other}")
        call = upstream.call()
        call.answer(b"ours")
        assert asking.body() == b"ours"
    assert call.target == forwarded.format(other=other)
    assert call.headers.get_all("host") == [upstream.url.removeprefix("http://")]


def test_a_target_that_is_no_path_is_refused(relay, upstream):
    assert error_of(Asking(relay, "*", method="OPTIONS")) == (400, "invalid_target")


def test_a_body_past_64_mib_is_refused_before_it_is_sent(relay, upstream):
    asking = Asking(relay, "/", f"Content-Length: {64 * MIB + 1}", method="POST")
    assert error_of(asking) == (413, "request_too_large")


def test_a_request_is_never_forwarded_without_its_whole_body(relay, upstream):
    Asking(relay, "/", "Content-Length: 10", method="POST").close()
    broken = Asking(relay, "/", CHUNKED, method="POST", body=b"2\r\n{}\r\nno size\r\n")
    assert error_of(broken) == (400, "invalid_request")


@pytest.fixture(scope="module")
def narrow(_shared_upstream):
    url = f"{_shared_upstream.url}/api/v1/?version=2"
    with Serve("--upstream", url, "--max-body-bytes", "1KiB") as server:
        yield server


def test_the_path_and_query_are_appended(narrow, upstream):
    with Asking(narrow, "/chat/a..b?x=1", method="POST", body=b"x" * 1024):
        call = upstream.call()
        call.answer()
    assert call.target == "/api/v1/chat/a..b?version=2&x=1"


@pytest.mark.parametrize("target", ["/..", "/../admin", "/a/%2e%2E/%2e./b", "/..%2fb", "/..\\b"])
def test_a_path_cannot_climb_out(narrow, upstream, target):
    assert error_of(Asking(narrow, target)) == (400, "invalid_target")


def test_a_chunked_body_past_the_limit_is_refused(narrow, upstream):
    body = b"401\r\n%b\r\n0\r\n\r\n" % (b"x" * 1025)
    asking = Asking(narrow, "/", CHUNKED, method="POST", body=body)
    assert error_of(asking) == (413, "request_too_large")


def test_an_unreachable_upstream_is_a_502_that_says_so():
    with refusing_port() as port, Serve("--upstream", f"http://127.0.0.1:{port}") as server:
        asking = Asking(server, "/v1?key=secret")
        assert error_of(asking) == (502, "upstream_unreachable")
        assert "unreachable: connection refused" in json.loads(asking.body())["error"]["message"]
        assert "secret" not in server.log


@pytest.mark.parametrize("reply", [b"", b"private words\r\n\r\n", b"HTTP/1.1 999 X\r\n\r\n"])
def test_an_upstream_that_gives_no_answer_is_a_502_and_is_asked_once(relay, upstream, reply):
    asking = Asking(relay, method="POST", body=b"{}")
    upstream.call().write(reply).drop()
    assert error_of(asking) == (502, "upstream_unreachable")
    assert "private" not in relay.log + asking.body().decode()


def test_odd_bytes_in_a_header_break_neither_request_nor_answer(relay, upstream):
    asking = Asking(relay, "/", "X-Name: caf\udce9")
    upstream.call().answer(b"fine", "X-Name: a\x01b")
    assert (asking.body(), asking.response.getheader("x-name")) == (b"fine", "a b")


def test_an_upstreams_headers_are_bounded(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().write(b"HTTP/1.1 200 OK\r\nX-Long: " + b"x" * 70_000)
    assert error_of(asking) == (502, "upstream_unreachable")
    assert b"more than 65536 bytes of headers" in asking.body()
    assert call.is_closed_within(10)


def test_interim_responses_and_trailers_are_passed_over(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
    call.start(CHUNKED).send(b"fine").write(b"0\r\nX-Late: 1\r\n\r\n").drop()
    assert asking.body() == b"fine"
    assert asking.response.getheaders() == [("transfer-encoding", "chunked")]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_connection_is_used_again_and_only_a_safe_request_survives_its_closing(
    relay, upstream, method
):
    first = Asking(relay)
    call = upstream.call().write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1")
    assert first.body() == b"1"
    second = Asking(relay, "/second", method=method)
    assert call.rfile.readline() == f"{method} /second HTTP/1.1\r\n".encode()
    call.drop()
    if method == "GET":
        upstream.call().answer(b"2")
        assert second.body() == b"2"
    else:
        assert error_of(second) == (502, "upstream_unreachable")


def test_a_redirect_keeps_the_sdk_on_the_relay_with_its_key(relay, upstream):
    with ThreadPoolExecutor() as pool, openai.OpenAI(base_url=relay.url, api_key="k") as sdk:
        answer = pool.submit(sdk.chat.completions.create, model="m", messages=[], stream=True)
        upstream.call().answer(b"", f"Location: {upstream.url}/v2/chat?a=1", status=307)
        call = upstream.call().stream(*chat_frames(["Hi"]))
        call.end()
        assert "midstream-location" in answer.result().response.headers
        assert CALLERS[0].text(chunk.model_dump() for chunk in answer.result()) == "Hi"
    assert (call.target, call.headers["authorization"]) == ("/v2/chat?a=1", "Bearer k")


@pytest.mark.parametrize(
    ("location", "followed"),
    [
        ("{upstream}/api/v1/b/?version=2&x=1#part", "https://front.test/llm/b/?x=1#part"),
        ("/api/v1/b", "https://front.test/llm/b"),
        ("/api/v1", "https://front.test/llm/"),
        ("b", "https://front.test/llm/chat/b"),
        ("{upstream}/api/v11", "{upstream}/api/v11"),
        ("https://a.test/api/v1/b", "https://a.test/api/v1/b"),
    ],
)
def test_a_redirect_holds_behind_a_prefix_on_either_side(narrow, upstream, location, followed):
    asking = Asking(narrow, "/chat/a")
    upstream.call().answer(b"", f"Location: {location.format(upstream=upstream.url)}", status=308)
    given = asking.response.getheader("location")
    assert urljoin("https://front.test/llm/chat/a", given) == followed.format(upstream=upstream.url)
