import pytest
from hypothesis import given
from hypothesis import strategies as st

from midstream import InvalidEventId
from midstream.sse import event_id, parse_event_id, resume_from


def test_the_form_of_an_id():
    assert event_id("abc123", 7) == "abc123:7"
    assert parse_event_id("abc123:7") == ("abc123", 7)
    assert parse_event_id("urn:task:1:007") == ("urn:task:1", 7)


@given(st.text(min_size=1) | st.text(":1", min_size=1), st.integers(0, 10**100 - 1))
def test_ids_round_trip(task_id, seq):
    id = event_id(task_id, seq)
    assert parse_event_id(id) == resume_from(id) == resume_from(id.encode()) == (task_id, seq)


@pytest.mark.parametrize(
    "id",
    ["", "bogus", "7", ":7", "a:", "a:-1", "a:+1", "a: 1", "a:1\n", "a:1_0", "a:1.0", "a:٣", "a:²"],
)
def test_malformed_ids(id):
    assert resume_from(id) is None
    with pytest.raises(InvalidEventId):
        parse_event_id(id)


@pytest.mark.parametrize(
    "header", [None, b"\xff:1", "a:" + "9" * 5000], ids=["none", "bytes", "huge"]
)
def test_headers_that_name_no_position(header):
    assert resume_from(header) is None


def test_the_error_does_not_repeat_the_id():
    with pytest.raises(InvalidEventId) as raised:
        parse_event_id("ms_secret:x")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("task_id", "seq"),
    [("", 1), (None, 1), (5, 1), ("a", -1), ("a", True), ("a", "1"), ("a", 10**100)],
)
def test_no_id_is_made_that_could_not_be_parsed(task_id, seq):
    with pytest.raises(InvalidEventId):
        event_id(task_id, seq)
