"""Which requests get a key, how long it is looked up, and how it is stopped."""

import httpx2
import openai
import pytest

from midstream.client import Client
from midstream.client.policy import (
    Answered,
    Attempt,
    Breakage,
    Inquiry,
    KnownServers,
    Outcome,
    PolicyOptions,
    RequestHead,
)
from midstream.sse.wire import generate_key, is_client_key
from tests.client.scripted import CUT, END, URL, frames, resumable, status
from tests.support.models import MESSAGES

POST = RequestHead("POST", URL, [])
LOCATED = Outcome(200, [(b"midstream-location", b"?midstream=ms_1")])
PENDING = Outcome(202, body=b'{"error": {"type": "key_pending"}}')


def news(code, type):
    return httpx2.Response(code, json={"error": {"type": type, "message": ""}})


def scripted(answer, **options):
    """A client, and the list of the requests that it sends."""
    requests = []

    def handle(request):
        requests.append(request)
        if isinstance(result := answer(request), BaseException):
            raise result
        return result

    return Client(transport=httpx2.MockTransport(handle), **options), requests


def key_of(request):
    return request.headers.get("idempotency-key", "")


@pytest.mark.parametrize(
    ("options", "stream", "has_key"),
    [
        ({"json": {}}, True, True),
        ({"json": {"stream": True}}, False, True),
        ({"headers": {"Accept": "text/event-stream"}}, False, True),
        ({"json": {"text": '"stream": true'}}, False, False),
        ({"content": iter([b"{}"])}, True, False),
        ({"files": {"file": b"sound"}}, True, False),
        ({"headers": {"Last-Event-ID": "ms_1:0"}}, True, False),
    ],
)
def test_a_post_that_may_stream_and_can_be_repeated_gets_a_key(options, stream, has_key):
    client, requests = scripted(lambda request: status(200))
    client.send(client.build_request("POST", URL, **options), stream=stream)
    assert is_client_key(key_of(requests[0])) == has_key


def test_a_request_that_the_caller_sends_twice_is_two_requests():
    client, requests = scripted(lambda request: resumable(END))
    request = client.build_request("POST", URL, json={"stream": True})
    assert client.send(request).request.content == request.content
    client.send(request)
    assert key_of(requests[0]) != key_of(requests[1])


def test_a_callers_key_of_our_form_is_looked_up(drive):
    key = generate_key()
    outcome = drive.body(CUT, resumable(frames(0), END), headers={"Idempotency-Key": key})
    assert outcome.body == frames(0) + END
    assert [key_of(request) for request in outcome.requests] == [key, key]
    assert outcome.response.request.method == "POST"


@pytest.mark.parametrize("error", [httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout])
def test_a_request_that_never_left_is_not_looked_up(drive, error):
    outcome = drive.body(error("no"))
    assert (type(outcome.error), outcome.methods) == (error, ["POST"])


def test_a_key_is_looked_up_where_a_redirect_took_it(drive):
    script = status(307, location="/v2/chat"), CUT, resumable(END)
    outcome = drive.body(*script, follow_redirects=True)
    assert (outcome.error, outcome.requests[-1].url.path) == (None, "/v2/chat")


def test_a_post_that_was_answered_with_a_redirect_is_not_looked_up(drive):
    outcome = drive.body(status(303, location="/answers/1"), CUT, follow_redirects=True)
    assert (outcome.error, outcome.methods) == (CUT, ["POST", "GET"])


def test_the_original_response_is_still_unread():
    answers = iter([httpx2.Response(502, text="Gateway"), status(405)])
    client, _ = scripted(lambda request: next(answers))
    with client.stream("POST", URL) as response:
        assert (response.status_code, list(response.iter_raw())) == (502, [b"Gateway"])


def seconds_until_given_up(servers, outcome, *, read_timeout=None, taking=0.0):
    now = 0.0
    inquiry = Inquiry(POST, PolicyOptions(), servers, now, read_timeout)
    step = inquiry.heard(Outcome(failure=Breakage.BROKEN), now)
    while isinstance(step, Attempt):
        assert step.request.method == "GET"
        now += step.delay + min(taking, step.timeout)
        step = inquiry.heard(outcome, now)
    assert step is Answered.NEVER
    return now


@pytest.mark.parametrize("outage", [Outcome(502), Outcome(failure=Breakage.UNREACHED)])
def test_only_a_server_known_to_be_midstream_is_waited_for_and_only_once(outage):
    servers = KnownServers()
    assert seconds_until_given_up(servers, outage) == pytest.approx(2)
    servers.note(POST, LOCATED)
    assert seconds_until_given_up(servers, outage) == pytest.approx(120)
    assert seconds_until_given_up(servers, outage) == pytest.approx(2)


def test_a_stranger_that_is_silent_or_asks_for_time_is_not_waited_for():
    silence = Outcome(failure=Breakage.SILENT)
    assert seconds_until_given_up(KnownServers(), silence, taking=600) == 3
    assert seconds_until_given_up(KnownServers(), Outcome(503, [(b"retry-after", b"30")])) == 0


def test_a_pending_request_is_waited_for_until_the_callers_read_timeout():
    waited = seconds_until_given_up(KnownServers(), PENDING, read_timeout=600, taking=0.5)
    assert 600 <= waited < 601


@pytest.mark.parametrize("answer", [lambda: status(204), lambda: status(405), lambda: CUT])
def test_ctrl_c_stops_the_request_by_a_get_that_harms_no_other_server(answer, caplog):
    answers = {"POST": KeyboardInterrupt, "GET": answer}
    client, requests = scripted(lambda request: answers[request.method]())
    with pytest.raises(KeyboardInterrupt):
        client.post(URL, json={"stream": True})
    post, stop = requests
    assert (stop.url, key_of(stop)) == (f"{URL}?midstream=key&midstream_stop=1", key_of(post))
    assert "could not be cancelled" not in caplog.text


def test_giving_up_cancels(drive):
    outcome = drive.body(CUT, lambda: news(202, "key_pending"), timeout=0.01)
    assert outcome.error is CUT
    assert "midstream_stop=1" in str(outcome.requests[-1].url)


@pytest.mark.parametrize(
    ("look_up", "keys"), [(lambda: status(405), 1), (lambda: news(409, "key_answered"), 2)]
)
def test_an_sdks_retry_keeps_the_key_only_if_its_fate_is_unknown(look_up, keys):
    def answer(request):
        return status(503, retry_after_ms="1") if request.method == "POST" else look_up()

    client, requests = scripted(answer)
    sdk = openai.OpenAI(base_url=URL, api_key="k", http_client=client, max_retries=1)
    with sdk, pytest.raises(openai.InternalServerError):
        sdk.chat.completions.create(model="m", messages=MESSAGES, stream=True)
    assert [request.method for request in requests] == ["POST", "GET"] * 2
    assert len(set(map(key_of, requests))) == keys


@pytest.mark.parametrize(
    "change", [{"headers": {"X-User": "eve"}}, {"json": {"stream": True, "other": 1}}]
)
def test_a_retry_never_takes_the_key_of_another_request(change):
    client, requests = scripted(lambda request: status(503 if request.method == "POST" else 405))
    for count, options in enumerate([{}, change]):
        client.headers["x-stainless-retry-count"] = str(count)
        client.post(URL, **{"json": {"stream": True}} | options)
    assert len(set(map(key_of, requests))) == 2
