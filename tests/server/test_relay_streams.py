"""An upstream's event stream on its way through the relay."""

import gzip
import os
import sys
import zlib
from pathlib import Path

import pytest

from midstream.sse import Event, decode
from tests.server.scripted import CHUNKED, SSE, Asking
from tests.server.streams import data, outcome, statuses
from tests.support.serve import Serve
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def small_events(_shared_upstream):
    with Serve("--upstream", _shared_upstream.url, "--max-event-bytes", "1MiB") as server:
        yield server


def test_payloads_and_names_are_kept_and_ids_replaced(relay, upstream):
    sent = (
        "\ufeffid: a\r\nevent: one\r\ndata:  é\u2028 \r\ndata: 2\r\n\r\nid: b\rdata: last".encode()
    )
    asking = Asking(relay)
    call = upstream.call().start(SSE, CHUNKED, "X-Request-Id: r1")
    call.send(*(bytes([byte]) for byte in sent)).end()
    assert list(decode([asking.body()])) == [
        Event(" é\u2028 \n2", "one", f"{asking.stream_id}:0"),
        Event("last", None, f"{asking.stream_id}:1"),
    ]
    assert asking.response.getheader("x-request-id") == "r1"


def test_a_large_event_arrives_whole(relay, upstream):
    payload = os.urandom(4 * 2**20).hex()
    asking = Asking(relay)
    upstream.call().answer(f"data: {payload}\n\n".encode(), SSE)
    assert outcome(asking.body()) == ([payload], None)


@pytest.mark.parametrize(("encoding", "bits"), [("gzip", 31), ("Deflate", 15)])
def test_a_compressed_stream_arrives_event_by_event(relay, upstream, encoding, bits):
    deflater = zlib.compressobj(wbits=bits)
    asking = Asking(relay)
    call = upstream.call().start(SSE, CHUNKED, f"Content-Encoding: {encoding}")
    payloads = ["one", "x" * 1_000_000 + "two"]
    for payload in payloads:
        packed = deflater.compress(f"data: {payload}\n\n".encode())
        call.send(packed + deflater.flush(zlib.Z_SYNC_FLUSH))
        asking.until(f"{payload[-3:]}\nid: ".encode())
    call.send(deflater.flush()).end()
    assert outcome(asking.body()) == (payloads, None)
    assert asking.response.getheader("content-encoding") is None


def test_gzip_members_are_joined_and_broken_gzip_fails_the_stream(relay, upstream):
    members = gzip.compress(b"data: 1\n\n") + gzip.compress(b"data: 2\n\n")
    asking = Asking(relay)
    upstream.call().answer(members + b"not gzip", SSE, "Content-Encoding: gzip")
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (["1", "2"], "stream_failed")


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("ending", [zlib.Z_FINISH, zlib.Z_SYNC_FLUSH])
def test_gzip_is_cut_without_its_trailer(relay, upstream, ending, is_chunked):
    deflater = zlib.compressobj(wbits=31)
    packed = deflater.compress(b"data: 1\n\n") + deflater.flush(ending)
    asking = Asking(relay)
    if is_chunked:
        upstream.call().start(SSE, CHUNKED, "Content-Encoding: gzip").send(packed).end()
    else:
        upstream.call().start(SSE, "Content-Encoding: gzip").write(packed).drop()
    payloads, error = outcome(asking.body())
    assert (payloads, error is None) == (["1"], ending == zlib.Z_FINISH)


def test_an_empty_body_that_is_labelled_gzip_is_whole(relay, upstream):
    asking = Asking(relay)
    upstream.call().answer(b"", SSE, "Content-Encoding: gzip")
    assert outcome(asking.body()) == ([], None)


def test_pings_never_become_frames_without_data(relay, upstream):
    asking = Asking(relay)
    pings = b": ping\n\nevent: ping\n\nretry: 5\n\nid: 7\n\n"
    upstream.call().stream(pings, b"data: 1\n\n", pings, b"data: 2\n\n", pings).end()
    *frames, rest = asking.body().split(b"\n\n")
    assert [frame.split(b"\n")[-2] for frame in frames] == [b"data: 1", b"data: 2"]
    assert rest.endswith(b": end\n")


def test_an_error_line_fails_the_stream_in_the_upstreams_words(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().stream(b"data: 1\n\n", b'error: {"message": "context is full"}\n\n')
    assert outcome(asking.body()) == (
        ["1"],
        {"type": "upstream_error", "message": "context is full"},
    )
    assert call.is_closed_within(10)


@pytest.mark.parametrize(
    "break_off",
    [
        lambda call: call.drop(),
        lambda call: call.send(b'data: {"half').drop(),
        lambda call: call.write(b"ff\r\ndata: short").drop(),
        lambda call: call.write(b"no chunk size\r\n"),
    ],
    ids=["between events", "in an event", "in a chunk", "bad chunk"],
)
@pytest.mark.parametrize("count", [1, 5000])
def test_a_dropped_upstream_gives_all_its_events_and_then_an_error(
    relay, upstream, break_off, count
):
    sent = [f"{number:050}" for number in range(count)]
    asking = Asking(relay)
    call = upstream.call().stream()
    assert asking.response.status == 200
    break_off(call.send(*(f"data: {payload}\n\n".encode() for payload in sent)))
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (sent, "stream_failed")
    assert outcome(Asking(relay, asking.location).body()) == (payloads, error)


def test_the_operator_is_told_why_a_stream_broke_off(relay, upstream):
    asking = Asking(relay)
    upstream.call().stream(b"data: 1\n\n").drop()
    assert "upstream" not in outcome(asking.body())[1]["message"]
    assert statuses(relay.store)[asking.stream_id].cause == "the upstream closed the connection"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"error": {"message": "no such model"}}', "no such model"),
        (b"Please sign in to the network.\n", "Please sign in"),
        (b'{"object": "chat.completion", "choices": [{"message": {"content": "Hi"}}]}', '"Hi"'),
    ],
)
def test_a_body_that_is_only_labelled_a_stream_reaches_the_reader(relay, upstream, body, words):
    asking = Asking(relay)
    upstream.call().answer(body, SSE)
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == ([], "upstream_error")
    assert words in error["message"]


@pytest.mark.parametrize("comment", [b":\n", b": ping\n\n"])
def test_other_streams_go_on_while_a_gzip_bomb_is_inflated(relay, upstream, comment):
    other, other_call = Asking(relay), upstream.call().stream()
    bombed, bombed_call = Asking(relay), upstream.call()
    comments = comment * (30 * 2**20 // len(comment))
    bomb = gzip.compress(b"data: first\n\n%b\ndata: last\n\n" % comments, 3)
    bombed_call.answer(bomb, SSE, "Content-Encoding: gzip")
    bombed.until(b"first")
    other_call.send(b"data: meanwhile\n\n").end()
    assert outcome(other.body()) == (["meanwhile"], None)
    assert outcome(bombed.body()) == (["first", "last"], None)
    ended = statuses(relay.store)
    assert ended[other.stream_id].ended_at < ended[bombed.stream_id].ended_at


def test_events_that_come_with_the_headers_and_the_drop_are_kept(relay, upstream):
    asking = Asking(relay)
    upstream.call().stream(b"data: 1\n\n").drop()
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (["1"], "stream_failed")


@pytest.mark.parametrize("headers", [(SSE, CHUNKED), (SSE,)], ids=["chunked", "until close"])
def test_a_reset_fails_the_stream(relay, upstream, headers):
    asking = Asking(relay)
    call = upstream.call().start(*headers)
    (call.send if CHUNKED in headers else call.write)(b"data: 1\n\n")
    asking.until(b"data: 1")
    call.reset()
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (["1"], "stream_failed")


@pytest.mark.parametrize(
    ("tail", "last", "whole"),
    [
        (b"", [], True),
        (b"data: text\n", ["text"], True),
        (b"data: [DONE]", ["[DONE]"], True),
        (b'data: {"a": 1}', ['{"a": 1}'], True),
        (b'data: {"a": NaN}', ['{"a": NaN}'], True),
        (b"data: [1]", ["[1]"], True),
        (b"data: 12", [], False),
        (b'data: {"a": ', [], False),
        (b"dat", [], False),
    ],
)
def test_a_stream_that_ends_by_closing_is_cut_if_its_last_line_is(
    relay, upstream, tail, last, whole
):
    asking = Asking(relay)
    upstream.call().start(SSE).write(b"data: 1\n\n" + tail).drop()
    payloads, error = outcome(asking.body())
    assert (payloads, error is None) == (["1", *last], whole)


def test_the_answer_goes_on_without_its_client_and_is_asked_for_once(relay, upstream):
    with Asking(relay, "/v1/x?a=1", "Authorization: Bearer k", method="POST", body=b"{}") as first:
        call = upstream.call().stream(b"data: 1\n\n")
        first.until(b"data: 1")
        location, last = first.location, f"Last-Event-ID: {first.stream_id}:0"
    assert not call.is_closed_within(0.2)
    call.send(b"data: 2\n\n").end()
    assert outcome(Asking(relay, location, last, "Authorization: Bearer k").body()) == (["2"], None)
    assert Asking(relay, location, last, "Authorization: Bearer other").response.status == 404


def test_cancelling_stops_a_silent_upstream_within_a_second(relay, upstream):
    asking = Asking(relay)
    call = upstream.call().stream()
    assert Asking(relay, asking.location, method="DELETE").response.status == 204
    assert call.is_closed_within(1)
    assert outcome(asking.body())[1]["type"] == "stream_cancelled"


def test_leaving_before_the_headers_stops_the_upstream(relay, upstream):
    with Asking(relay, method="POST", body=b"{}"):
        call = upstream.call()
    assert call.is_closed_within(10)


def test_leaving_an_answer_that_is_no_stream_stops_the_upstream(relay, upstream):
    with Asking(relay) as asking:
        call = upstream.call().start(CHUNKED).send(b"{")
        asking.until(b"{")
    assert call.is_closed_within(10)


def test_there_is_no_cap_on_connections(relay, upstream):
    askings = [Asking(relay) for _ in range(150)]
    for call in [upstream.call() for _ in askings]:
        call.stream(b"data: 1\n\n").end()
    assert [data(asking.body()) for asking in askings] == [["1"]] * 150


def test_the_limits_reach_the_hub_and_the_middleware(upstream):
    limits = ["--abandon-after", 0.3, "--max-event-bytes", "1KiB", "--max-stream-bytes", "4KiB"]
    with Serve("--upstream", upstream.url, *limits) as server:
        with Asking(server) as asking:
            call = upstream.call().stream()
            stream_id = asking.stream_id
        assert call.is_closed_within(10)
        wait_until(lambda: statuses(server.store)[stream_id].state == "cancelled")

        asking = Asking(server)
        call = upstream.call().stream()
        for number in range(12):
            call.send(b"data: %0900d\n\n" % number)
            asking.until(b"%0900d" % number)
        call.send(b"data: %02000d\n\n" % 0)
        assert "larger than the server's limit" in outcome(asking.body())[1]["message"]
        assert Asking(server, asking.location).response.status == 410


@pytest.mark.skipif(sys.platform != "linux", reason="looks at another process's sockets")
def test_a_stalled_reader_loses_its_socket_and_can_resume(upstream):
    with Serve("--upstream", upstream.url, "--stall-timeout", 0.5) as server:

        def sockets():
            return sum(
                file.is_socket() for file in Path(f"/proc/{server.process.pid}/fd").iterdir()
            )

        idle = sockets()
        stalled = Asking(server)
        upstream.call().stream(b"data: %b\n\ndata: last\n\n" % (b"x" * 20_000_000)).end()
        location = stalled.location
        wait_until(lambda: sockets() == idle)
        assert outcome(Asking(server, f"{location}&after=0").body()) == (["last"], None)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("length", [0, 300, 200_000])
def test_comments_without_a_blank_line_are_not_gathered(upstream, small_events, newline, length):
    comment = b":" * (length + 1) + newline
    comments = comment * (3_000_000 // len(comment))
    lines = [comments, b"data: %b" % (b":" * 200_000), newline, comments, b"data: 2", newline * 2]
    asking = Asking(small_events)
    upstream.call().answer(gzip.compress(b"".join(lines), 1), SSE, "Content-Encoding: gzip")
    assert outcome(asking.body()) == ([":" * 200_000 + "\n2"], None)
