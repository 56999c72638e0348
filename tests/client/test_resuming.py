import gzip
import pickle
import zlib

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream import MidstreamError
from midstream.client import Client, ResumeFailed, location
from midstream.sse.wire import generate_id
from tests.client.scripted import (
    CUT,
    END,
    LOCATION,
    SILENCE,
    URL,
    frames,
    resumable,
    sse,
    status,
)

ERROR = b'event: error\ndata: {"error":{"message":"gone"}}\n\n'
FINISHED_TASK = b'data: {"task":{"id":"t","status":{"state":"TASK_STATE_COMPLETED"}}}\n\n'


@pytest.mark.parametrize("fault", [[CUT], [SILENCE], []], ids=["cut", "silence", "clean"])
def test_a_break_at_any_byte_gives_the_unbroken_body(drive, fault):
    whole = frames(0, 1, 2) + END
    for offset in range(len(whole)):
        seen = whole[:offset].count(b"\n\n")
        rest = sse(frames(*range(seen, 3)), END) if seen < 3 else status(204)
        outcome = drive.body(resumable(whole[:offset], *fault), rest)
        assert (outcome.error, outcome.body) == (None, whole)
        assert outcome.methods == ["POST", "GET"]
        assert outcome.requests[1].url == LOCATION
        assert outcome.last_ids[1] == (f"ms_1:{seen - 1}" if seen else None)
        assert outcome.delays == [0]


@settings(max_examples=40)
@given(st.lists(st.integers(40, 120), max_size=8), st.integers(1, 50), st.booleans())
def test_any_cuts_and_chunks_give_whole_frames_once(drive, cuts, size, crlf):
    script, seen = [], 0
    for cut in [*cuts, None]:
        wire = frames(*range(seen, 50)) + END
        wire = (wire.replace(b"\n", b"\r\n") if crlf else wire)[:cut]
        seen += wire.replace(b"\r\n", b"\n").replace(b"\r", b"\n").count(b"\n\n")
        script.append(resumable(*(wire[at : at + size] for at in range(0, len(wire), size)), CUT))
    outcome = drive.body(*script)
    assert (outcome.error, outcome.body) == (None, frames(*range(50)) + END)
    assert all(chunk.endswith(b"\n\n") for chunk in outcome.items[:-1])


@pytest.mark.parametrize("last", [ERROR, FINISHED_TASK])
def test_a_last_event_without_an_id_ends_the_stream(drive, last):
    outcome = drive.body(resumable(frames(0), last, CUT))
    assert (outcome.error, outcome.body) == (None, frames(0) + last + END)


@pytest.mark.parametrize("code", [302, 405])
def test_a_refusal_raises_after_what_came_before(drive, code):
    refusal = status(code, "it is gone", location="http://elsewhere.test/")
    script = resumable(frames(0) + b"id: ms", CUT), refusal
    outcome = drive.body(*script, follow_redirects=True)
    assert outcome.body == frames(0)
    assert outcome.methods == ["POST", "GET"]
    error = outcome.error
    assert isinstance(error, ResumeFailed)
    assert isinstance(error, httpx2.TransportError)
    assert isinstance(error, MidstreamError)
    assert (error.status_code, error.last_event_id, error.events) == (code, "ms_1:0", [])
    assert "it is gone" in str(error)
    assert "ms_1" not in str(error)
    assert pickle.loads(pickle.dumps(error)).status_code == code


def test_retry_after_is_honoured(drive):
    outcome = drive.body(resumable(CUT), status(503, retry_after="0.2"), sse(END))
    assert 0.2 <= outcome.delays[1] <= 0.25


def test_progress_makes_the_next_retry_immediate(drive):
    script = resumable(CUT), CUT, CUT, sse(frames(0), CUT), CUT, sse(b"id: ms", CUT), sse(END)
    waited = [delay > 0 for delay in drive.body(*script).delays]
    assert waited == [False, True, True, False, True, False]


@pytest.mark.parametrize(
    "obstacle",
    [lambda: httpx2.ConnectError("refused"), lambda: sse(b"id: ms_1:1\ndata: too lo", CUT), sse],
    ids=["unreachable", "an event that never gets through", "empty answers"],
)
def test_it_gives_up_without_progress(drive, obstacle):
    outcome = drive.body(resumable(frames(0), CUT), obstacle, client={"resume_for": 0.15})
    assert outcome.body == frames(0)
    assert isinstance(outcome.error, ResumeFailed)
    assert "no progress for 0.15 s" in str(outcome.error)
    assert len(outcome.requests) < 12


@pytest.mark.parametrize(
    ("heartbeat", "timeout", "silence"),
    [("2", 600, 6), ("2", None, 6), ("2", 1, 1), ("soon", 600, 45), ("nan", 600, 45)],
)
def test_three_missed_heartbeats_are_a_cut(drive, heartbeat, timeout, silence):
    outcome = drive.body(resumable(END, midstream_heartbeat=heartbeat), timeout=timeout)
    assert outcome.requests[0].extensions["timeout"]["read"] == silence


def test_a_timeout_shorter_than_a_heartbeat_grows_and_fails_no_quiet_stream(drive):
    script = resumable(SILENCE), *(sse(SILENCE) for _ in range(3)), sse(frames(0), END)
    outcome = drive.body(*script, timeout=5, client={"resume_for": 1e-6})
    assert (outcome.error, outcome.body) == (None, frames(0) + END)
    timeouts = [request.extensions["timeout"]["read"] for request in outcome.requests]
    assert timeouts == [5, 10, 20, 40, 45]


@pytest.mark.parametrize(
    "response",
    [
        lambda: sse(b"data: a\r\n\r\ndata: b", CUT),
        *(
            lambda url=url: sse(b"data: a\r\n\r\ndata: b", CUT, midstream_location=url)
            for url in (
                "http://elsewhere.test/?midstream=ms_1",
                "//elsewhere.test/?midstream=ms_1",
                "https://model.test/?midstream=ms_1",
                "http://model.test:81/?midstream=ms_1",
                "http://[",
            )
        ),
        lambda: resumable(b"data: a\r\n\r\ndata: b", CUT, content_type="text/plain"),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_other_responses_pass_through(drive, response, method):
    outcome = drive.body(response(), method=method)
    assert (outcome.body, outcome.error) == (b"data: a\r\n\r\ndata: b", CUT)
    assert outcome.methods == [method]
    assert location(outcome.response) is None


def test_the_empty_answer_to_a_head_request_is_no_cut(drive):
    outcome = drive.body(resumable(), method="HEAD")
    assert (outcome.body, outcome.error, outcome.methods) == (b"", None, ["HEAD"])


def test_a_resume_has_the_credentials_and_no_body(drive):
    first = resumable(CUT, midstream_location="?key=k&midstream=ms_1", set_cookie="worker=2")
    headers = {"X-Api-Key": "secret", "Cookie": "session=s; worker=1", "Last-Event-ID": "own"}
    outcome = drive.body(first, sse(END), url=f"{URL}?key=k", headers=headers, json={"a": 1})
    resume = outcome.requests[1]
    assert resume.url == f"{URL}?key=k&midstream=ms_1"
    assert resume.headers["x-api-key"] == "secret"
    assert resume.headers["cookie"] == "session=s; worker=2"
    assert resume.content == b""
    assert not {"content-type", "content-length", "last-event-id"} & set(resume.headers)


def test_a_request_with_its_own_cookies_never_gets_the_clients(drive):
    unavailable = status(503, set_cookie="worker=2")
    script = CUT, resumable(CUT, set_cookie="worker=1"), unavailable, sse(frames(0), frames(1))
    bobs = {"cookies": {"session": "bob", "role": "admin"}}
    outcome = drive.body(*script, headers={"Cookie": "session=alice"}, client=bobs, take=1)
    assert outcome.methods == ["POST", "GET", "GET", "GET", "DELETE"]
    assert [request.headers["cookie"] for request in outcome.requests] == [
        *["session=alice"] * 2,
        "session=alice; worker=1",
        *["session=alice; worker=2"] * 2,
    ]


def test_a_resume_follows_the_clients_own_session():
    script, sent = [resumable(CUT), sse(END)], []

    def answer(request):
        sent.append(request.headers["cookie"])
        return script.pop(0)

    with (
        Client(transport=httpx2.MockTransport(answer), cookies={"session": "1"}) as client,
        client.stream("POST", URL) as response,
    ):
        client.cookies.set("session", "2")
        response.read()
    assert sent == ["session=1", "session=2"]


class RotatingToken(httpx2.Auth):
    count = 0

    def auth_flow(self, request):
        self.count += 1
        request.headers["Authorization"] = f"Bearer {self.count}"
        yield request


def test_the_auth_flow_runs_again_only_when_the_first_credentials_are_refused(drive):
    script = resumable(CUT), sse(frames(0), CUT), status(401), sse(frames(1), END)
    outcome = drive.body(*script, auth=RotatingToken())
    assert outcome.body == frames(0, 1) + END
    tokens = [request.headers["authorization"] for request in outcome.requests]
    assert tokens == ["Bearer 1", "Bearer 1", "Bearer 1", "Bearer 2"]


def test_credentials_do_not_follow_a_redirect_to_another_origin(drive):
    redirect = status(307, location="http://other.test/chat")
    script = redirect, resumable(CUT), status(401), status(401)
    outcome = drive.body(*script, follow_redirects=True, client={"auth": RotatingToken()})
    assert outcome.error.status_code == 401
    assert outcome.requests[-1].url == "http://other.test/chat?midstream=ms_1"
    assert not any("authorization" in request.headers for request in outcome.requests[1:])
    assert len(outcome.response.history) == 1


def test_each_connection_is_decompressed_on_its_own(drive):
    packer = zlib.compressobj(wbits=31)
    cut_short = packer.compress(frames(0) + b"id: ms") + packer.flush(zlib.Z_SYNC_FLUSH)
    outcome = drive.body(
        resumable(cut_short, content_encoding="gzip"),
        sse(frames(1), CUT),
        sse(gzip.compress(frames(2) + END), content_encoding="gzip"),
    )
    assert (outcome.error, outcome.body) == (None, frames(0, 1, 2) + END)


@pytest.mark.parametrize("hook", ["raise_for_status", "read"])
def test_response_hooks_do_not_get_in_the_way(drive, hook):
    async def async_hook(response):
        await response.aread() if hook == "read" else response.raise_for_status()

    hooks = {"response": [async_hook if drive.asynchronous else getattr(httpx2.Response, hook)]}
    script = resumable(frames(0) + b"id:"), status(503), sse(frames(1), END)
    outcome = drive.body(*script, client={"event_hooks": hooks})
    assert (outcome.error, outcome.body) == (None, frames(0, 1) + END)


def test_a_response_that_is_read_whole_is_resumed_too():
    script = iter([resumable(frames(0), CUT), sse(frames(1), END), status(500)])
    with Client(transport=httpx2.MockTransport(lambda request: next(script))) as client:
        response = client.post(URL)
        assert response.content == frames(0, 1) + END
        assert response.elapsed.total_seconds() >= 0
        assert location(response) == LOCATION
        assert client.post(URL).json()["error"]["message"] == "no"


def test_a_location_may_be_an_absolute_path(drive):
    first = resumable(frames(0), CUT, midstream_location="/chats/7/stream?midstream=ms_1")
    outcome = drive.body(first, sse(frames(1), frames(2), END), take=2)
    assert outcome.methods == ["POST", "GET", "DELETE"]
    assert {str(request.url) for request in outcome.requests[1:]} == {
        "http://model.test/chats/7/stream?midstream=ms_1"
    }


def test_a_route_that_starts_again_is_not_taken_for_the_rest(drive):
    first, second = (frames(0, stream_id=generate_id()) for _ in range(2))
    outcome = drive.body(sse(first, CUT, midstream_heartbeat="15"), sse(second, END), method="GET")
    assert (outcome.body, type(outcome.error)) == (first, ResumeFailed)
