"""`read` and `aread` on the byte iterators of real HTTP clients and SDKs."""

import aiohttp
import anthropic
import httpx2
import openai
import pytest
import requests

from midstream import InvalidPayload, InvalidUtf8, StreamTruncated, llm
from tests.llm.streams import answer, body, chat, frame
from tests.support.models import FRAMES, MESSAGES, TEXT, MockModel
from tests.support.servers import serving

each_path = pytest.mark.parametrize("path", FRAMES)


@pytest.fixture(scope="module")
def url():
    with serving(MockModel()) as url:
        yield url


def check(stream, events):
    deltas = [event.delta for event in events if isinstance(event, llm.OutputTextDelta)]
    assert "".join(deltas) == stream.message.text == TEXT
    assert isinstance(events[-1], llm.ResponseCompleted)


def check_read(chunks):
    stream = llm.read(chunks)
    check(stream, list(stream))


async def check_aread(chunks):
    stream = llm.aread(chunks)
    check(stream, [event async for event in stream])


async def from_list(chunks):
    for chunk in chunks:
        yield chunk


@each_path
def test_httpx2_and_requests(url, path):
    with httpx2.stream("POST", url + path) as response:
        check_read(response.iter_bytes())
    with requests.post(url + path, stream=True, timeout=60) as response:
        check_read(response.iter_content(None))


@each_path
async def test_async_httpx2_and_aiohttp(url, path):
    async with httpx2.AsyncClient() as client, client.stream("POST", url + path) as response:
        await check_aread(response.aiter_bytes())
    async with aiohttp.ClientSession() as session, session.post(url + path) as response:
        await check_aread(response.content.iter_any())


def test_a_raw_response_of_the_openai_sdk(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key") as sdk:
        create = sdk.chat.completions.with_streaming_response.create
        with create(model="m", messages=MESSAGES, stream=True) as response:
            check_read(response.iter_bytes())


async def test_a_raw_response_of_the_anthropic_sdk(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key") as sdk:
        create = sdk.messages.with_streaming_response.create
        async with create(model="m", messages=MESSAGES, max_tokens=9, stream=True) as response:
            await check_aread(response.iter_bytes())


async def collect(kind, chunks, error):
    stream = llm.read(chunks) if kind == "read" else llm.aread(from_list(chunks))
    events = []
    with pytest.raises(error):  # noqa: PT012
        while True:
            events.append(next(stream) if kind == "read" else await anext(stream))
    return stream, events


@pytest.mark.parametrize("kind", ["read", "aread"])
@pytest.mark.parametrize(
    ("rest", "error"), [(b"\n\ndata: {\n\n", InvalidPayload), (b"", StreamTruncated)]
)
async def test_the_events_before_an_error_are_yielded_first(kind, rest, error):
    stream, events = await collect(kind, [frame(chat(content="a")).rstrip() + rest], error)
    assert events == [llm.ResponseCreated("c1"), llm.OutputTextDelta("a")]
    assert (stream.message.text, stream.dialect) == ("a", "chat")


@pytest.mark.parametrize("kind", ["read", "aread"])
@pytest.mark.parametrize("error", [ConnectionResetError, InvalidUtf8])
async def test_an_error_of_the_source_passes_through_and_completes_nothing(kind, error):
    def chunks():
        yield body(*answer("chat", "a"))
        raised = error("the source failed")
        raised.events = ["of another reader"]
        raise raised

    stream, events = await collect(kind, chunks(), error)
    assert events == [llm.ResponseCreated("c1"), llm.OutputTextDelta("a")]
    assert stream.message.text == "a"


async def test_aread_can_be_closed_early():
    stream = llm.aread(from_list([body(*answer("chat", "a"))]))
    assert await anext(stream) == llm.ResponseCreated("c1")
    await stream.aclose()
    assert [event async for event in stream] == []
