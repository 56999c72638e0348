"""Each form of error, as bytes and as the official Python SDKs take it."""

import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from midstream.a2a import Reader
from midstream.a2a.versions import Spelling
from midstream.errors import InvalidField, StreamFailed
from midstream.formats import (
    PLAIN,
    Audience,
    a2a_format,
    announced_format,
    audience_of,
    format_of,
    strip_for_google,
)
from midstream.sse import Decoder, wire
from tests.formats.streams import WHOLE, body

KINDS = ["", "chat", "responses", "anthropic", "gemini", "interactions", "ai-sdk", "ag-ui"]
KINDS.append("agent-session")
AGENTS = [a2a_format(spelling, id) for spelling in Spelling for id in (None, "7", '"a:b"')]
FORMATS = [*map(format_of, KINDS), *AGENTS]
AUDIENCES = [Audience(), Audience(data_only=True), Audience(google=True)]
AUDIENCES.append(Audience(agent_session=True))
CAUSE = "It broke."
URL = "http://127.0.0.1"

each_type = pytest.mark.parametrize("type", ["stream_failed", "stream_cancelled", "reader_dropped"])


def failing(kind, type, *, through_our_client=False):
    """An HTTP client whose every answer is the start of a stream, and then an error."""

    def answer(request):
        headers = dict(request.headers)
        if through_our_client:
            headers[wire.GOOGLE_HEADER] += " " + wire.CLIENT_TOKEN
        audience = audience_of(request.method, headers)
        content = body(WHOLE.get(kind, [])[:1])
        content += format_of(kind).error_event(type, CAUSE, "s:1", audience)
        if through_our_client:
            content = strip_for_google(content + wire.END)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=content)

    return httpx2.Client(transport=httpx2.MockTransport(answer))


def google(http):
    return genai.Client(api_key="k", http_options={"base_url": URL, "httpx_client": http})


def test_a_plain_stream_keeps_the_documented_bytes():
    assert PLAIN.error_event("stream_failed", "No.", "s:2", Audience()) == (
        b'event: error\ndata: {"error":{"type":"stream_failed","message":"No."}}\nid: s:2\n\n'
    )


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.kind)
def test_every_form_is_sound_for_every_reader(format):
    assert format_of(format.kind) == format
    for audience in AUDIENCES:
        event = format.error_event("stream_failed", "a\n\nid: x\r\ud800", "s:2", audience)
        first, *_ = Decoder().push(event)
        assert "id: x" in str(json.loads(first.data))
        if audience.data_only:
            assert strip_for_google(event) == event
        else:
            assert event.endswith(b"\nid: s:2\n\n")
            assert event.count(b"\nid:") == 1
        dropped = format.error_event("reader_dropped", CAUSE, None, audience)
        assert b"\nid:" not in dropped
        assert all("reader_dropped" in each.data.lower() for each in Decoder().push(dropped))


def test_an_id_cannot_add_a_line():
    with pytest.raises(InvalidField):
        PLAIN.error_event("stream_failed", CAUSE, "s\ndata: x", Audience())


@pytest.mark.parametrize("kind", ["openai", "a2a:", "a2a:9:1", "1.0"])
def test_an_unknown_kind_is_refused_with_the_known_ones(kind):
    with pytest.raises(ValueError, match=r"chat, responses, .*ai-sdk, ag-ui"):
        format_of(kind)


def test_the_ai_sdk_is_announced_by_its_header():
    assert announced_format(format_of("ai-sdk").headers) is format_of("ai-sdk")
    assert announced_format({"X-Vercel-AI-UI-Message-Stream": "v1"}) is format_of("ai-sdk")
    assert announced_format({"content-type": "text/event-stream"}) is None


@pytest.mark.parametrize(
    ("kind", "type", "data"),
    [
        ("ai-sdk", "stream_failed", b'{"type":"error","errorText":"No."}'),
        ("ai-sdk", "stream_cancelled", b'{"type":"abort"}'),
        ("ag-ui", "stream_failed", b'{"type":"RUN_ERROR","message":"No.","code":"stream_failed"}'),
    ],
)
def test_user_interfaces_get_their_own_events(kind, type, data):
    assert format_of(kind).error_event(type, "No.", None, Audience()) == b"data: %b\n\n" % data


@pytest.mark.parametrize("format", AGENTS, ids=lambda format: format.kind)
def test_an_agents_error_is_in_its_requests_envelope(format):
    event = format.error_event("stream_failed", CAUSE, "t:3", Audience())
    assert event.startswith(b"event: error") is (format.spelling is not Spelling.V03_JSONRPC)
    payload = json.loads(Decoder().push(event)[0].data)
    assert payload.get("id") == json.loads(format.request_id or "null")
    assert payload["error"]["code"] == (-32603 if format.jsonrpc else 500)
    reader = Reader()
    reader.push(event)
    with pytest.raises(StreamFailed, match=CAUSE):
        reader.finish()


@each_type
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_openai_raises(api, known, type):
    http = failing(api if known else "", type)
    client = openai.OpenAI(api_key="k", base_url=URL, http_client=http)
    if api == "chat":
        stream = client.chat.completions.create(model="m", messages=[], stream=True)
    else:
        stream = client.responses.create(model="m", input="", stream=True)
    with pytest.raises(openai.APIError, match=CAUSE) as caught:
        list(stream)
    assert caught.value.type == type


@each_type
def test_an_openai_agent_session_gets_the_cause_and_then_raises(type):
    client = openai.OpenAI(api_key="k", base_url=URL, http_client=failing("", type))
    stream = client.beta.agents.sessions.events.stream("s")
    event = next(stream)
    assert (event.type, event.error.type, event.error.message) == ("error", type, CAUSE)
    with pytest.raises(json.JSONDecodeError):
        next(stream)


@each_type
@pytest.mark.parametrize("kind", ["anthropic", ""])
def test_anthropic_raises(kind, type):
    client = anthropic.Anthropic(api_key="k", base_url=URL, http_client=failing(kind, type))
    with pytest.raises(anthropic.APIStatusError, match=CAUSE) as caught:
        list(client.messages.create(model="m", max_tokens=1, messages=[], stream=True))
    assert caught.value.body["error"]["type"] == type


@each_type
@pytest.mark.parametrize("through_our_client", [True, False])
@pytest.mark.parametrize("kind", ["gemini", "", "ai-sdk"])
def test_google_raises(kind, through_our_client, type):
    client = google(failing(kind, type, through_our_client=through_our_client))
    with pytest.raises(genai.errors.APIError, match=CAUSE) as caught:
        list(client.models.generate_content_stream(model="m", contents="x"))
    assert caught.value.details["error"]["type"] == type
    assert 400 <= caught.value.code < 600  # or the JavaScript SDK would not raise


@pytest.mark.parametrize("through_our_client", [True, False])
@pytest.mark.parametrize("kind", ["interactions", ""])
def test_googles_interactions_report_an_error_event(kind, through_our_client):
    client = google(failing(kind, "stream_failed", through_our_client=through_our_client))
    *_, event = client.interactions.create(model="m", input="x", stream=True)
    assert (event.event_type, event.error.message) == ("error", CAUSE)
