"""An OpenAI background response is resumed at the provider, for which a mock stands in."""

import httpx2
import openai
import pytest

from midstream.client import AnswerTruncated, AsyncClient, Client, ResumeFailed
from tests.client.scripted import CUT, SILENCE, sse, status
from tests.support.environment import shared
from tests.support.models import TEXT, WORDS, Caller, responses_frames

URL = "http://model.test/v1/responses"
FOREGROUND = responses_frames(WORDS)
EVENTS = [FOREGROUND[0].replace(b'"status"', b'"background": true, "status"'), *FOREGROUND[1:]]
WHOLE = b"".join(EVENTS)
AZURE = {"azure_endpoint": "http://model.test", "api_version": "2025-04-01-preview"}


class Provider:
    """Gives the events after a request's cursor, and breaks each connection at its 700th byte."""

    def __init__(self):
        self.requests = []
        self.transport = httpx2.MockTransport(self.answer)

    def answer(self, request):
        self.requests.append(request)
        rest = b"".join(EVENTS[int(request.url.params.get("starting_after", -1)) + 1 :])
        return sse(rest[:700], *([CUT] if len(self.requests) % 2 else []))


@pytest.mark.parametrize(
    ("sdk", "options"),
    [
        (openai.OpenAI, {"base_url": "http://model.test/v1", "project": "p"}),
        (openai.AzureOpenAI, AZURE),
        (openai.AzureOpenAI, AZURE | {"azure_deployment": "mine"}),
    ],
)
def test_a_resume_is_the_request_that_the_sdk_would_make(sdk, options):
    provider = Provider()
    responses = sdk(
        api_key="k", http_client=Client(transport=provider.transport), **options
    ).responses
    events = list(responses.create(model="m", input="?", background=True, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(EVENTS)))
    assert [request.method for request in provider.requests].count("POST") == 1

    ours = provider.requests[1]
    after = int(ours.url.params["starting_after"])
    provider.requests.clear()
    assert (
        list(responses.retrieve("resp_1", stream=True, starting_after=after)) == events[after + 1 :]
    )
    theirs = provider.requests[0]
    assert (ours.method, ours.url.path) == (theirs.method, theirs.url.path)
    assert dict(ours.url.params) == dict(theirs.url.params)
    for name in "authorization", "api-key", "openai-project", "last-event-id":
        assert ours.headers.get(name) == theirs.headers.get(name)


async def test_the_async_sdks_helper_gets_the_whole_answer():
    client = AsyncClient(transport=Provider().transport)
    caller = Caller("/v1/responses", helper=True)
    assert caller.text(await caller.acall("http://model.test", client)) == TEXT


def test_a_recording_is_resumed_after_any_of_its_events(drive):
    whole = shared("recordings/responses/openai-background-mode.sse").read_bytes()
    frames = [frame + b"\n\n" for frame in whole.strip().split(b"\n\n")]
    for count in range(1, len(frames)):
        outcome = drive.body(sse(*frames[:count], b"event: re"), sse(*frames[count:]), url=URL)
        assert (outcome.error, outcome.body) == (None, b"".join(frames))
        assert outcome.requests[1].url.params["starting_after"] == str(count - 1)


@pytest.mark.parametrize(
    "script",
    [
        lambda: (sse(*EVENTS[:5], CUT), sse(*EVENTS)),
        lambda: (sse(*EVENTS[:5], b"data: [DONE]\n\n"), sse(*EVENTS[5:])),
        lambda: (sse(*EVENTS[:5], SILENCE), status(502), sse(SILENCE), sse(*EVENTS[5:], CUT)),
    ],
    ids=["events that come again", "a gateway's end mark", "obstacles"],
)
def test_every_event_comes_once(drive, script):
    outcome = drive.body(*script(), url=URL)
    assert (outcome.error, outcome.body) == (None, WHOLE)


@pytest.mark.parametrize(
    ("resume", "error"),
    [
        (lambda: sse(*EVENTS[6:]), ResumeFailed),
        (lambda: status(404), ResumeFailed),
        (sse, AnswerTruncated),
    ],
    ids=["a gap", "not stored", "cancelled"],
)
def test_what_cannot_be_resumed_raises(drive, resume, error):
    outcome = drive.body(sse(*EVENTS[:5], CUT), resume, url=URL)
    assert (type(outcome.error), outcome.body) == (error, b"".join(EVENTS[:5]))


@pytest.mark.parametrize("start", [b"".join(FOREGROUND[:5]), EVENTS[0][:-1]])
def test_only_a_known_background_response_is_resumed(drive, start):
    outcome = drive.body(sse(start, CUT), url=URL)
    assert (outcome.error, outcome.methods) == (CUT, ["POST"])


def test_a_close_leaves_it_running_as_the_sdk_alone_would(drive):
    assert drive.body(sse(*EVENTS), url=URL, take=2).methods == ["POST"]


@pytest.mark.parametrize(("method", "url"), [("POST", URL), ("GET", f"{URL}/7")])
@pytest.mark.parametrize("body", [b"", b": hi\r\n\r\ndata: mine\r\n\r\ndata: [DONE]\r\n\r\n"])
def test_an_apps_own_stream_at_such_a_path_passes_unchanged(drive, method, url, body):
    outcome = drive.body(sse(body[:9], body[9:]), method=method, url=url)
    assert (outcome.error, outcome.body) == (None, body)
