from itertools import islice

import httpx2
import pytest

from midstream import InvalidUtf8
from midstream.client import Client, NotAnEventStream, ResumeFailed
from midstream.sse import Event
from tests.client.scripted import CUT, END, LOCATION, SILENCE, URL, frames, resumable, sse, status


def test_a_clean_close_ends_another_servers_stream(drive):
    outcome = drive.events(sse(b"\xef\xbb\xbfevent: e\r\nid: 1\r\ndata: a\r\n\r\n: hi\n\ndata: b"))
    assert outcome.items == [Event("a", "e", "1"), Event("b")]
    assert outcome.requests[0].headers["accept"] == "text/event-stream"
    assert (outcome.response.location, outcome.response.last_event_id) == (None, "1")


@pytest.mark.parametrize("fault", [CUT, SILENCE])
def test_a_cut_get_reconnects_with_the_last_whole_id(drive, fault):
    first = sse("id: é\ndata: a\n\ndata: b\n\nid: 3\ndata: c".encode(), fault)
    outcome = drive.events(first, sse(b"\xef\xbb\xbfid: 3\ndata: cc\n\n"))
    assert outcome.data == ["a", "b", "cc"]
    assert outcome.last_ids == [None, "é"]
    assert outcome.requests[1].url == URL
    assert outcome.delays == [0]


def test_follow_reconnects_after_retry_until_204(drive):
    script = (
        sse(b"retry: 10\nid: 1\ndata: a\n\nid: 2\n\ndata: half"),
        sse(b"id\ndata: b\n\nretry: 30\n"),
        status(204),
    )
    outcome = drive.events(*script, follow=True, last_event_id="0")
    assert (outcome.error, outcome.data) == (None, ["a", "b"])
    assert outcome.last_ids == ["0", "2", None]
    assert outcome.delays == [0.01, 0.03]


@pytest.mark.parametrize(
    ("first", "delay"), [(b"data: a\n\n", 1), (b"retry: " + b"9" * 90 + b"\n\n", 86_400)]
)
def test_the_wait_of_a_follower_is_bounded_on_both_sides(drive, first, delay):
    def stop(reconnect):
        raise TimeoutError(reconnect.delay)

    outcome = drive.events(sse(first), follow=True, client={"on_reconnect": stop})
    assert outcome.error.args == (delay,)


def test_a_quiet_feed_is_not_given_up(drive):
    script = sse(b"retry: 1\n\n", SILENCE), sse(SILENCE), sse(SILENCE), sse(b"data: a\n\n")
    assert drive.events(*script, client={"resume_for": 1e-6}).data == ["a"]


def test_a_refused_reconnection_raises(drive):
    outcome = drive.events(sse(b"id: 1\ndata: a\n\n", CUT), status(404))
    assert outcome.data == ["a"]
    assert isinstance(outcome.error, ResumeFailed)


def test_a_cut_post_raises_and_its_fragment_is_no_event(drive):
    outcome = drive.events(sse(b"id: 1\ndata: a\n\ndata: b", CUT), json={}, follow=True)
    assert (outcome.data, outcome.error, outcome.methods) == (["a"], CUT, ["POST"])


def test_a_first_204_is_an_empty_stream(drive):
    outcome = drive.events(status(204), last_event_id="7")
    assert (outcome.error, outcome.items, outcome.response.last_event_id) == (None, [], "7")


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (lambda: status(401, "bad key"), "the server answered 401 Unauthorized: 'bad key'"),
        (lambda: sse(b"<html>\x1b", content_type="text/html"), r"'text/html', not an event stream"),
    ],
)
def test_any_other_answer_says_what_it_was(drive, response, message):
    error = drive.events(response()).error
    assert isinstance(error, NotAnEventStream)
    assert isinstance(error, httpx2.HTTPStatusError)
    assert message in str(error)
    assert "\x1b" not in str(error)


def test_events_before_invalid_text_are_kept(drive):
    outcome = drive.events(sse(b"data: a\n\ndata: \xff\n\n"))
    assert outcome.data == ["a"]
    assert isinstance(outcome.error, InvalidUtf8)


def test_the_position_is_that_of_the_last_event_yielded(drive):
    stream = drive.events(resumable(frames(0, 1, 2)), json={}, take=2).response
    assert (stream.location, stream.last_event_id) == (LOCATION, "ms_1:1")


def test_a_location_is_resumed_exactly_and_never_followed_past_its_end(drive):
    script = sse(b"id: ms_1:2\nda"), sse(frames(2), END)
    outcome = drive.events(*script, url=LOCATION, last_event_id="ms_1:1", follow=True)
    assert outcome.data == ["é2"]
    assert outcome.last_ids == ["ms_1:1", "ms_1:1"]


@pytest.mark.parametrize(("client", "read"), [({}, 300), ({"timeout": 7}, 7)])
def test_only_the_stock_read_timeout_is_raised(drive, client, read):
    assert drive.events(sse(), client=client).requests[0].extensions["timeout"]["read"] == read


def test_a_second_loop_goes_on_where_the_first_stopped():
    transport = httpx2.MockTransport(lambda request: resumable(frames(0, 1), frames(2), END))
    with Client(transport=transport) as client:
        events = client.events(URL)
        assert [event.data for event in islice(events, 1)] == ["é0"]
        assert [event.data for event in events] == ["é1", "é2"]
        assert list(events) == []
