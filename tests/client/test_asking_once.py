"""One request, one generation: the official SDKs against real servers on a shared store."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import httpx2
import openai
import pytest

from midstream.asgi import Resumable
from midstream.client import AsyncClient, Client
from midstream.hub import Hub
from tests.support.models import CALLERS, MESSAGES, WORDS, MockModel
from tests.support.nginx import running_nginx
from tests.support.proxy import BEFORE_HEADERS, CLOSE, CUT, EARLY, FaultyProxy
from tests.support.serve import Serve
from tests.support.servers import serving
from tests.support.waiting import eventually, wait_until

SHORT = WORDS[:4]
ANSWER = "".join(SHORT)
CHAT = CALLERS[0]
IMPATIENT = httpx2.Timeout(20, read=0.3)
# The step of a trace after which the read timeout starts, so that a test can put that off.
READING_HEADERS = "http11.receive_response_headers.started"


class Upstream:
    """A model that takes up only whole requests, and counts them by their `x-question`.

    It holds its headers for `hold` seconds, and first gives each of `statuses` as JSON.
    """

    def __init__(self):
        self.model = MockModel(SHORT)
        self.reset()

    def reset(self):
        self.asked = Counter()
        self.hold = 0
        self.statuses = []
        self.stopped = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.model(scope, receive, send)
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.disconnect":
            return None
        if scope["method"] != "POST":
            return await self.answer(405, send)
        self.asked[dict(scope["headers"]).get(b"x-question")] += 1
        if self.hold and await self.is_left_within(self.hold, receive):
            return None
        if self.statuses:
            return await self.answer(self.statuses.pop(0), send)
        first = [message]

        async def receive_again():
            return first.pop() if first else await receive()

        return await self.model(scope, receive_again, send)

    async def is_left_within(self, seconds, receive):
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(receive(), seconds)
                self.stopped += 1
                return True
        except asyncio.CancelledError:
            self.stopped += 1
            raise
        return False

    @staticmethod
    async def answer(status, send):
        headers = [(b"content-type", b"application/json"), (b"retry-after-ms", b"1")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps({"status": status}).encode()})


@contextmanager
def two_workers(kind, upstream, directory):
    store = f"sqlite:///{directory}/streams.db"
    with ExitStack() as stack:
        if kind == "middleware":
            yield [stack.enter_context(serving(Resumable(upstream, Hub(store)))) for _ in range(2)]
        else:
            url = stack.enter_context(serving(upstream))
            yield [stack.enter_context(Serve("--upstream", url, "--workers", 2)).url]


@pytest.fixture(scope="module", params=["middleware", "relay"])
def deployment(request, tmp_path_factory):
    upstream = Upstream()
    with two_workers(request.param, upstream, tmp_path_factory.mktemp("store")) as urls:
        yield upstream, urls


@pytest.fixture
def upstream(deployment):
    deployment[0].reset()
    return deployment[0]


@pytest.fixture
def urls(deployment):
    return deployment[1]


def ask(url, client, **options):
    """The text of a chat answer, through an SDK that retries as it does by default."""
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="k", http_client=client, **options)
    chunks = sdk.chat.completions.create(model="m", messages=MESSAGES, stream=True)
    return CHAT.text(chunk.model_dump() for chunk in chunks)


async def test_requests_cut_at_every_stage_are_whole_and_asked_once(upstream, urls):
    """500 for each kind of server. No SDK retries, and look-ups and resumes are cut too."""
    callers, each = 20, 25

    async def ask_all(number):
        caller = CALLERS[number % len(CALLERS)]
        with Client(timeout=60) as client:
            async with AsyncClient(timeout=60) as async_client:
                # The first two turns show each client a server that is worth waiting for.
                proxy = proxies[number]
                for turn in range(each + 2):
                    proxy.early = (*EARLY, None, None) if turn > 1 else ()
                    before = proxy.counts.total()
                    proxy.limit = before + 1 + turn % 3
                    question = {"x-question": f"{number}-{turn}"}
                    client.headers = async_client.headers = question
                    if turn % 2:
                        events = await caller.acall(proxy.url, async_client)
                    else:
                        events = await asyncio.to_thread(caller.call, proxy.url, client)
                    assert caller.text(events) == ANSWER
                    assert proxy.counts.total() > before

    with ExitStack() as stack:
        proxies = [
            stack.enter_context(FaultyProxy(*urls, faults=[CUT, CLOSE], after=(0, 900), seed=seed))
            for seed in range(callers)
        ]
        await asyncio.gather(*map(ask_all, range(callers)))

    assert Counter(upstream.asked.values()) == {1: callers * (each + 2)}
    counts = sum((proxy.counts for proxy in proxies), Counter())
    assert min(counts[fault] for fault in (*EARLY, CUT, CLOSE)) > 50


def test_an_upstream_slower_than_nginx_is_asked_once(upstream, urls, tmp_path):
    upstream.hold = 3
    location = f"location / {{ proxy_pass {urls[0]}; proxy_read_timeout 1s; }}"
    with running_nginx(tmp_path, location) as (port, _), Client() as client:
        assert ask(f"http://127.0.0.1:{port}", client) == ANSWER
    assert upstream.asked.total() == 1


def test_an_upstream_slower_than_the_sdks_timeout_is_asked_once(upstream, urls):
    upstream.hold = 1.5
    with FaultyProxy(*urls, faults=()) as proxy, Client() as client:
        assert ask(proxy.url, client, timeout=IMPATIENT, max_retries=5) == ANSWER
    assert upstream.asked.total() == 1
    assert "DELETE" not in proxy.methods


@pytest.mark.parametrize("fault", EARLY[1:])
def test_a_json_route_runs_once(upstream, urls, fault):
    upstream.statuses = [200, 200]
    with FaultyProxy(*urls, early=[fault], limit=1) as proxy, Client() as client:
        with suppress(httpx2.TransportError), client.stream("POST", proxy.url, json={}) as response:
            # A request that its look-up overtakes is barred, so it can be sent again.
            assert response.status_code == (200 if proxy.methods["POST"] > 1 else 502)
        wait_until(lambda: upstream.asked)
    assert upstream.asked.total() == 1


@pytest.mark.parametrize("status", [429, 503])
def test_the_sdk_can_still_retry_a_refusal(upstream, urls, status):
    upstream.statuses = [status, status]
    with Client() as client:
        assert ask(urls[0], client) == ANSWER
    assert upstream.asked.total() == 3


@pytest.mark.parametrize("fault", EARLY)
def test_another_server_never_gets_a_second_post_or_a_delete(fault):
    with (
        serving(Upstream()) as url,
        FaultyProxy(url, early=[fault], limit=1) as proxy,
        Client() as client,
        pytest.raises((openai.APIConnectionError, openai.InternalServerError)),
    ):
        CHAT.call(proxy.url, client)
    assert proxy.methods == {"POST": 1, "GET": 1}


class TestLeavingBeforeTheHeaders:
    @pytest.fixture(autouse=True)
    def _stops_the_model(self, upstream, monkeypatch):
        monkeypatch.setattr("midstream.client._sending.SDK_DELAY_MARGIN", 0)
        upstream.hold = 60
        yield
        wait_until(lambda: upstream.stopped)
        assert upstream.asked.total() == 1

    @pytest.mark.parametrize("early", [(), [BEFORE_HEADERS]], ids=["waiting", "looking up"])
    async def test_cancelling_the_task(self, upstream, urls, early):
        with FaultyProxy(*urls, early=early, limit=1) as proxy:
            async with AsyncClient() as client:
                task = asyncio.create_task(CHAT.acall(proxy.url, client))
                await eventually(lambda: upstream.asked and proxy.methods["GET"] >= len(early))
                task.cancel()
                await asyncio.wait([task])
                assert proxy.methods["DELETE"] == 0

    def test_closing_the_client(self, upstream, urls):
        def call():
            with suppress(openai.APIError):
                CHAT.call(urls[0], client)

        with Client() as client:
            threading.Thread(target=call, daemon=True).start()
            wait_until(lambda: upstream.asked)

    def test_an_sdk_that_times_out_and_does_not_retry(self, upstream, urls):
        def trace(step, info):
            if step == READING_HEADERS:
                wait_until(lambda: upstream.asked)

        def add_trace(request):
            request.extensions["trace"] = trace

        with Client(event_hooks={"request": [add_trace]}) as client:
            with pytest.raises(openai.APITimeoutError):
                ask(urls[0], client, timeout=IMPATIENT, max_retries=0)
            wait_until(lambda: upstream.stopped)

    async def test_an_async_sdk_that_does_so(self, upstream, urls):
        async def trace(step, info):
            if step == READING_HEADERS:
                await eventually(lambda: upstream.asked)

        async def add_trace(request):
            request.extensions["trace"] = trace

        async with AsyncClient(timeout=IMPATIENT, event_hooks={"request": [add_trace]}) as client:
            with pytest.raises(openai.APITimeoutError):
                await CHAT.acall(urls[0], client)
            await eventually(lambda: upstream.stopped)
