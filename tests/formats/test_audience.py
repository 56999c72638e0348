import pytest

from midstream.formats import Audience, audience_of, strip_for_google

EVENT_SOURCE = {"accept": "text/event-stream", "cache-control": "no-cache"}
CHROME = {"sec-fetch-mode": "cors"}
GENAI = "google-genai-sdk/2.0 gl-node/22"


@pytest.mark.parametrize(
    ("method", "headers", "audience"),
    [
        ("GET", {}, Audience()),
        ("GET", EVENT_SOURCE, Audience()),
        ("GET", EVENT_SOURCE | CHROME, Audience(browser=True, event_source=True)),
        ("POST", EVENT_SOURCE | CHROME, Audience(browser=True)),
        ("GET", {"accept": "text/event-stream", "user-agent": "Mozilla/5"}, Audience(browser=True)),
        ("POST", {"x-goog-api-client": GENAI}, Audience(data_only=True, google=True)),
        ("POST", {"x-goog-api-client": GENAI + " midstream/1"}, Audience(google=True)),
        ("POST", {"x-goog-api-client": "gl-python/3.11 gapic/1"}, Audience()),
        ("GET", {"openai-beta": "agents=v1"}, Audience(agent_session=True)),
        ("GET", {"openai-beta": "assistants=v2"}, Audience()),
    ],
)
def test_a_reader_is_known_by_its_request(method, headers, audience):
    assert audience_of(method, headers) == audience


@pytest.mark.parametrize(
    ("frames", "stripped"),
    [
        (b"data: a\nid: s:0\n\ndata: b\nid: s:1\n\n: end\n", b"data: a\n\ndata: b\n\n"),
        (b"id: s:0\nevent: e\nretry: 5\ndata: a\n: c\ndata: id:\n\n", b"data: a\ndata: id:\n\n"),
        (b"id: s:start\n\ndata: a\n\nretry: 1\n\ndatum: x\ndata\n\n", b"data: a\n\ndata\n\n"),
        (b": keep-alive\n", b""),
    ],
)  # fmt: skip
def test_google_gets_data_lines_alone(frames, stripped):
    assert strip_for_google(frames) == stripped
