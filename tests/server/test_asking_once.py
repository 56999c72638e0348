"""One request makes one generation: across workers, through a chain, and at a provider."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google import genai

from midstream.client import Client
from midstream.sse import wire
from tests.server.scripted import CHUNKED, SSE, Asking, connections_to_worker
from tests.server.streams import error_of, outcome, statuses
from tests.support.models import CALLERS, TEXT, WORDS, chat_frames, frame
from tests.support.proxy import CLOSE, CUT, EARLY, RESET, FaultyProxy
from tests.support.serve import Serve
from tests.support.waiting import wait_until

LEASE = 3
# As an upstream that is midstream sends them.
THEIRS = "ms_" + "0" * 32
MIDSTREAM = SSE, CHUNKED, "Midstream-Heartbeat: 15", f"Midstream-Location: ?midstream={THEIRS}"


def post(server, key=None, *headers, path="/v1/chat", over=None):
    keyed = [f"Idempotency-Key: {key}"] if key else []
    return Asking(server, path, *keyed, *headers, method="POST", body=b"{}", over=over)


def numbered(seq):
    return f"data: {seq}\nid: {THEIRS}:{seq}\n\n".encode()


def test_fifty_racing_repeats_over_two_workers_start_one_stream(upstream):
    key = wire.generate_key()
    with Serve("--upstream", upstream.url, "--workers", 2) as server:
        each = [connections_to_worker(server, index, 25) for index in (0, 1)]
        repeats = [post(server, key, over=one) for pair in zip(*each, strict=True) for one in pair]
        upstream.call().stream(b"data: 1\n\n", b"data: 2\n\n").end()
        assert {asking.body() for asking in repeats} == {repeats[0].body()}
        assert outcome(repeats[0].body()) == (["1", "2"], None)
        assert list(statuses(server.store)) == [repeats[0].stream_id]


def test_those_who_wait_get_an_error_when_the_worker_that_reserved_the_key_dies(upstream):
    key = wire.generate_key()
    with Serve("--upstream", upstream.url, "--workers", 2, "--lease", LEASE) as server:
        (doomed,), (other,) = (connections_to_worker(server, index, 1) for index in (0, 1))
        first, _ = post(server, key, over=doomed), upstream.call()
        waiting = post(server, key, over=other)
        assert waiting.response.status == 200
        os.kill(server.worker_pids[0], signal.SIGKILL)
        killed_at = time.time()
        payloads, error = outcome(waiting.body())
        assert (payloads, error["type"]) == ([], "stream_failed")
        # With room for a busy machine, but not for the default lease.
        assert statuses(server.store)[waiting.stream_id].ended_at < killed_at + 3 * LEASE
        with pytest.raises(ConnectionError):
            first.body()


def test_only_a_key_of_our_clients_is_replaced(relay, upstream):
    for key in (wire.generate_key(), "order-7"):
        asking = post(relay, key)
        call = upstream.call()
        call.answer()
        asking.body()
        (forwarded,) = call.headers.get_all("idempotency-key")
        assert wire.is_client_key(forwarded) == wire.is_client_key(key)
        assert (forwarded == key) != wire.is_client_key(key)


@pytest.mark.parametrize("status", [None, 503], ids=["cut", "503"])
def test_an_upstream_that_is_not_midstream_never_gets_a_second_post(relay, upstream, status):
    asking = post(relay, wire.generate_key())
    call = upstream.call()
    call.answer(b"busy", "Retry-After: 7", status=status) if status else call.drop()
    look_up = upstream.call()
    look_up.answer(status=405)
    assert (look_up.command, look_up.target[:22]) == ("GET", "/v1/chat?midstream=key")
    if status:
        assert (asking.body(), asking.response.getheader("retry-after")) == (b"busy", "7")
    else:
        assert error_of(asking) == (502, "upstream_unreachable")


def test_a_midstream_upstream_is_resumed_and_its_own_words_stay_behind(relay, upstream):
    asking = post(relay, None, "Authorization: Bearer k")
    dropped = b'event: error\ndata: {"error":{"type":"reader_dropped","message":"Resume."}}\n\n'
    upstream.call().start(*MIDSTREAM).send(numbered(0), dropped).drop()
    resume = upstream.call().start(*MIDSTREAM).send(numbered(1), b"data: ha")
    resume.end()
    assert (resume.command, resume.target) == ("GET", f"/v1/chat?midstream={THEIRS}")
    assert resume.headers["last-event-id"] == f"{THEIRS}:0"
    assert resume.headers["authorization"] == "Bearer k"
    upstream.call().start(*MIDSTREAM).send(numbered(2), wire.END).end()
    assert outcome(asking.body()) == (["0", "1", "2"], None)
    assert THEIRS not in f"{asking.body()} {asking.response.getheaders()}"


def test_a_midstream_upstream_that_misses_its_heartbeats_is_resumed(relay, upstream):
    asking = post(relay)
    quick = [header.replace(": 15", ": 0.1") for header in MIDSTREAM]
    silent = upstream.call().start(*quick).send(numbered(0))
    upstream.call().start(*quick).send(numbered(1), wire.END).end()
    assert outcome(asking.body()) == (["0", "1"], None)
    assert silent.is_closed_within(10)


def test_a_refused_resume_fails_the_stream(relay, upstream):
    asking = post(relay)
    upstream.call().start(*MIDSTREAM).send(numbered(0)).drop()
    upstream.call().answer(b"private words", status=404)
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (["0"], "stream_failed")
    assert statuses(relay.store)[asking.stream_id].cause.endswith("resuming it got status 404")
    assert "private" not in relay.log


@pytest.fixture(scope="module")
def _chain(relay):
    with FaultyProxy(relay.url) as between:
        options = "--store", relay.store, "--heartbeat", 0.2
        with Serve("--upstream", between.url, *options) as front:
            front.between = between
            yield front


@pytest.fixture
def front(_chain):
    """A relay before `relay`, on the same store, with a proxy `between` that breaks nothing yet."""
    _chain.between.faults = _chain.between.early = ()
    _chain.between.limit = None
    return _chain


@pytest.mark.parametrize("early", [None, *EARLY])
def test_a_chain_on_one_store_asks_once_wherever_its_link_is_cut(front, upstream, early):
    between, cuts = front.between, front.between.counts.total()
    between.early, between.limit = [early], cuts + 1
    with Client() as client, ThreadPoolExecutor() as pool:
        answer = pool.submit(CALLERS[0].call, front.url, client)
        call = upstream.call()
        wait_until(lambda: early is None or between.counts.total() > cuts)
        between.early, between.faults, between.limit = (), [CUT, CLOSE, RESET], None
        call.stream(*chat_frames(WORDS)).end()
        assert CALLERS[0].text(answer.result()) == TEXT


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_cancellation_passes_down_a_chain(front, upstream, has_begun):
    key = wire.generate_key()
    asking, call = post(front, key, path="/v1/other"), upstream.call()
    if has_begun:
        call.stream(b"data: 1\n\n")
        asking.until(b"data: 1")
    cancel = Asking(front, "/v1/other?midstream=key", f"Idempotency-Key: {key}", method="DELETE")
    assert cancel.response.status == 204
    assert call.is_closed_within(10)
    assert outcome(asking.body())[1]["type"] == "stream_cancelled"
    if not has_begun:  # `relay` asks whether the model is midstream too, and sends it no DELETE
        probe = upstream.call()
        probe.answer(status=405)
        assert probe.command == "GET"


def test_a_failure_passes_up_a_chain_once(front, relay, upstream):
    asking = post(front)
    upstream.call().stream(b"data: 1\n\n").drop()
    payloads, error = outcome(asking.body())
    assert (payloads, error["type"]) == (["1"], "stream_failed")
    assert statuses(relay.store)[asking.stream_id].state == "failed"


def test_googles_sdk_reads_through_a_chain_whose_link_is_cut(front, upstream):
    front.between.faults, cuts = [CUT], front.between.counts.total()
    parts = [{"content": {"role": "model", "parts": [{"text": word}]}} for word in WORDS]
    parts[-1]["finishReason"] = "STOP"
    sdk = genai.Client(api_key="k", http_options={"base_url": front.url})
    with sdk, ThreadPoolExecutor() as pool:
        chunks = pool.submit(list, sdk.models.generate_content_stream(model="m", contents="Hi"))
        events = [f"data: {json.dumps({'candidates': [part]})}\r\n\r\n" for part in parts]
        upstream.call().stream(*map(str.encode, events)).end()
        assert "".join(chunk.text for chunk in chunks.result()) == TEXT
    assert front.between.counts.total() > cuts


def background(name, number, **response):
    response = {"id": "resp_1", "object": "response", "background": True, "output": [], **response}
    event = {"type": f"response.{name}", "sequence_number": number, "response": response}
    return frame(event, named=True)


def test_a_background_response_is_resumed_at_the_provider_for_all_readers(relay, upstream):
    first = post(relay, None, "Authorization: Bearer k", path="/v1/responses")
    call = upstream.call().stream(background("created", 0), background("in_progress", 1))
    second = Asking(relay, first.location, "Authorization: Bearer k")
    second.until(b"in_progress")
    call.drop()
    resume = upstream.call().stream(background("completed", 2, status="completed"))
    resume.end()
    assert resume.requestline.startswith("GET /v1/responses/resp_1?stream=true&starting_after=1 ")
    assert resume.headers["authorization"] == "Bearer k"
    for reader in (first, second):
        payloads, error = outcome(reader.body())
        assert ([json.loads(each)["sequence_number"] for each in payloads], error) == (
            [0, 1, 2],
            None,
        )


def test_a_cancelled_background_response_runs_on_as_it_does_under_the_sdk_alone(relay, upstream):
    asking = post(relay, path="/v1/responses")
    call = upstream.call().stream(background("created", 0))
    asking.until(b"created")
    assert Asking(relay, asking.location, method="DELETE").response.status == 204
    assert call.is_closed_within(10)
    # Any cancellation would have been sent before this request.
    later = Asking(relay, "/later")
    call = upstream.call()
    call.answer()
    assert (call.target, later.response.status) == ("/later", 200)
