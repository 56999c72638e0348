"""A real model behind the relay. It runs only if asked to.

MIDSTREAM_TEST_MODEL_SERVER is the path of the `transformers` program, or the URL of a Chat
Completions server that has MODEL.
"""

import os

import openai
import pytest

from midstream.client import Client
from tests.server.streams import statuses
from tests.support.proxy import CLOSE, CUT, RESET, FaultyProxy
from tests.support.serve import Serve
from tests.support.servers import free_port, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_SERVER = os.environ.get("MIDSTREAM_TEST_MODEL_SERVER", "")

pytestmark = [
    pytest.mark.skipif(not MODEL_SERVER, reason="MIDSTREAM_TEST_MODEL_SERVER is not set"),
    pytest.mark.timeout(600),
]


@pytest.fixture
def model_url():
    if "://" in MODEL_SERVER:
        yield MODEL_SERVER
        return
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", port, "--device", "cpu"]
    with running([MODEL_SERVER, "serve", MODEL, *options], port):
        yield f"http://127.0.0.1:{port}"


def ask(url, http_client=None):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http_client)
    messages = [{"role": "user", "content": "Where do rivers go?"}]
    with sdk.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=40, stream=True
    ) as stream:
        return [choice.model_dump() for chunk in stream for choice in chunk.choices]


def test_an_answer_that_is_cut_equals_the_uncut_one(model_url):
    uncut = ask(model_url)
    assert len(uncut) > 10
    with (
        FaultyProxy(model_url, faults=()) as counter,
        Serve("--upstream", counter.url) as server,
        FaultyProxy(server.url, faults=[CUT, RESET, CLOSE], after=(300, 1200)) as proxy,
    ):
        assert ask(proxy.url, Client()) == uncut
        assert proxy.counts.total() >= 3
        assert counter.methods == {"POST": 1}
        assert [status.state for status in statuses(server.store).values()] == ["completed"]
