"""Google's SDK, which takes nothing but `data:` lines, resumes exactly on our clients."""

import pytest
from google import genai

from midstream.asgi import Resumable
from midstream.client import AnswerTruncated, AsyncClient, Client
from midstream.hub import Hub
from tests.support.models import FRAMES, TEXT, WORDS, frame
from tests.support.proxy import CLOSE, CUT, FaultyProxy
from tests.support.servers import serving

PATH = "/v1/models/mock:streamGenerateContent"


def gemini_frames(words):
    parts = [{"content": {"role": "model", "parts": [{"text": word}]}} for word in words]
    parts[-1]["finishReason"] = "STOP"
    return [frame({"candidates": [part]}).replace(b"\n\n", b"\r\n\r\n") for part in parts]


@pytest.fixture(params=["sync", "async"])
async def ask(request, monkeypatch):
    monkeypatch.setitem(FRAMES, PATH, gemini_frames)

    async def ask(url):
        options = {"base_url": url, "httpx_client": client, "httpx_async_client": async_client}
        sdk = genai.Client(api_key="key", http_options=options | {"api_version": "v1"})
        question = {"model": "mock", "contents": "Where do rivers go?"}
        if request.param == "sync":
            return "".join(chunk.text for chunk in sdk.models.generate_content_stream(**question))
        chunks = await sdk.aio.models.generate_content_stream(**question)
        return "".join([chunk.text async for chunk in chunks])

    with Client() as client:
        async with AsyncClient() as async_client:
            yield ask


async def test_a_broken_answer_with_heartbeats_is_whole(ask, model):
    model.delay = 0.02
    with (
        serving(Resumable(model, Hub(heartbeat=0.01))) as url,
        FaultyProxy(url, faults=[CUT, CLOSE], after=(0, 1000)) as proxy,
    ):
        assert await ask(proxy.url) == TEXT
    assert proxy.counts.total() > 3
    assert model.calls == {PATH: 1}


async def test_a_failed_stream_raises(ask, model):
    model.fail_after = 5
    with (
        serving(Resumable(model, Hub())) as url,
        pytest.raises(genai.errors.APIError, match="stream_failed"),
    ):
        await ask(url)


async def test_a_cut_answer_raises_straight_at_the_provider(ask, model, monkeypatch):
    with serving(model) as url:
        assert await ask(url) == TEXT
        monkeypatch.setitem(FRAMES, PATH, lambda words: gemini_frames(WORDS)[:5])
        with pytest.raises(AnswerTruncated):
            await ask(url)
