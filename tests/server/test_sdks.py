"""The official SDKs through the relay, with midstream's client and without."""

import asyncio
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest

from midstream.client import AsyncClient, Client
from tests.server.scripted import Asking
from tests.server.streams import statuses
from tests.support.models import CALLERS, FRAMES, TEXT, WORDS, MockModel
from tests.support.proxy import CLOSE, CUT, RESET, STALL, FaultyProxy
from tests.support.serve import Serve
from tests.support.servers import serving
from tests.support.waiting import wait_until

HEARTBEAT = 0.2
# A stall costs three heartbeats, so it is rare.
FAULTS = [CUT] * 40 + [CLOSE] * 30 + [RESET] * 9 + [STALL]

each_caller = pytest.mark.parametrize("caller", CALLERS, ids=repr)


@pytest.fixture(scope="module")
def served_model():
    model = MockModel()
    with serving(model) as model.url:
        yield model


@pytest.fixture
def model(served_model):
    served_model.__init__()
    return served_model


@pytest.fixture(scope="module")
def server(served_model):
    with Serve("--upstream", served_model.url, "--heartbeat", HEARTBEAT) as server:
        yield server


def call_until(done, url, expected):
    """Calls each SDK, sync and async, in rounds until `done()`. Returns how many calls it made."""

    async def acall(caller):
        async with AsyncClient() as client:
            return await caller.acall(url, client)

    def call(caller):
        with Client() as client:
            return caller.call(url, client)

    calls = 0
    with ThreadPoolExecutor(2 * len(CALLERS)) as pool:
        while not done():
            answers = [(caller, pool.submit(call, caller)) for caller in CALLERS]
            answers += [(caller, pool.submit(asyncio.run, acall(caller))) for caller in CALLERS]
            for caller, answer in answers:
                assert answer.result() == expected[caller]
            calls += len(answers)
    return calls


@pytest.fixture
def uncut(model):
    """What each SDK yields when it calls the model directly."""
    answers = {caller: caller.call(model.url) for caller in CALLERS}
    assert {caller.text(events) for caller, events in answers.items()} == {TEXT}
    model.calls.clear()
    return answers


def test_a_thousand_cuts_change_no_answer_and_repeat_no_request(server, model, uncut):
    model.delay = 0.002
    with FaultyProxy(server.url, faults=FAULTS, after=(0, 700)) as proxy:
        calls = call_until(lambda: proxy.counts.total() >= 1000, proxy.url, uncut)
    assert set(proxy.counts) == set(FAULTS)
    assert model.calls.total() == proxy.methods["POST"] == calls
    assert "DELETE" not in proxy.methods


class WriterThenReaders(FaultyProxy):
    """Sends POSTs to the first backend, and resumes to the second for as long as it is up."""

    async def _connect(self):
        self._turns = iter([0 if self.requests[-1].method == "POST" else 1])
        return await super()._connect()


def test_the_same_while_the_worker_that_only_serves_readers_is_killed(server, model, uncut):
    model.delay = 0.03
    options = "--upstream", model.url, "--heartbeat", HEARTBEAT, "--store", server.store
    with ExitStack() as stack:
        reader = stack.enter_context(Serve(*options))
        proxy = stack.enter_context(
            WriterThenReaders(server.url, reader.url, faults=FAULTS, after=(0, 700))
        )

        def kill_twice():
            for _ in range(2):
                wait_until(lambda: reader.metrics()["midstream_readers"] > 0)
                assert reader.metrics()["midstream_events_total"] == 0
                reader.kill()
                reader.start()

        killing = stack.enter_context(ThreadPoolExecutor()).submit(kill_twice)
        calls = call_until(
            lambda: killing.done() and proxy.counts.total() >= 1000, proxy.url, uncut
        )
        killing.result()
    assert model.calls.total() == calls


def test_a_reader_outlives_one_of_two_workers(model):
    model.delay = 0.05
    with Serve("--upstream", model.url, "--workers", 2, "--heartbeat", HEARTBEAT) as server:
        with FaultyProxy(server.url, after=(600, 600), limit=1) as proxy, Client() as client:
            with server.only_worker(0):
                stream = CALLERS[0].open(proxy.url, client)
            with ThreadPoolExecutor() as pool:
                with server.only_worker(1) as reader:
                    answer = pool.submit(lambda: [event.model_dump() for event in stream])
                    wait_until(lambda: re.search(rf'\[{reader}\] .*"GET', server.log))
                    os.kill(reader, signal.SIGKILL)
                assert CALLERS[0].text(answer.result()) == TEXT
        assert model.calls.total() == 1


def test_stock_sdks_read_through_heartbeats(server, model):
    model.words = ["one"]
    direct = [caller.call(model.url) for caller in CALLERS]
    model.delay = 1.5 * HEARTBEAT
    with ThreadPoolExecutor(2 * len(CALLERS)) as pool:
        answers = [pool.submit(caller.call, server.url) for caller in CALLERS]
        answers += [pool.submit(asyncio.run, caller.acall(server.url)) for caller in CALLERS]
        assert b"\n\n: keep-alive\n" in Asking(server, "/v1/chat/completions").body()
        assert [answer.result() for answer in answers] == direct * 2


@each_caller
def test_a_stock_sdk_raises_on_a_failed_stream(server, model, caller):
    model.fail_after = 5
    with pytest.raises((openai.APIError, anthropic.APIError), match="failed before it finished"):
        caller.call(server.url)
    with pytest.raises((openai.APIError, anthropic.APIError), match="failed before it finished"):
        asyncio.run(caller.acall(server.url))


@each_caller
@pytest.mark.parametrize("rest", [b"", b'data: {"choi'], ids=["between events", "in an event"])
def test_an_sdk_raises_when_the_upstream_ends_cleanly_in_mid_answer(relay, upstream, caller, rest):
    with ThreadPoolExecutor() as pool, Client() as resuming:
        answers = [pool.submit(caller.call, relay.url, client) for client in (None, resuming)]
        for _ in answers:
            upstream.call().stream(b"".join(FRAMES[caller.path](WORDS)[:6]) + rest).end()
        for answer in answers:
            with pytest.raises((openai.APIError, anthropic.APIError), match="before the answer"):
                answer.result()


@each_caller
def test_closing_early_stops_the_upstream_within_a_second(server, model, caller):
    model.delay = 30
    with Client() as client:
        with caller.open(server.url, client) as stream:
            next(iter(stream))
        closed_at = time.monotonic()
        wait_until(lambda: model.abandoned == 1)
        assert time.monotonic() - closed_at < 1


@pytest.mark.parametrize("make_client", [Client, lambda: None], ids=["resuming", "stock"])
def test_a_normal_end_is_never_recorded_as_cancelled(server, model, make_client):
    model.linger = 0.1  # OpenAI's SDK leaves at [DONE], before the body's end
    earlier = statuses(server.store)
    with FaultyProxy(server.url, faults=()) as proxy:
        for caller in CALLERS:
            assert caller.text(caller.call(proxy.url, make_client())) == TEXT

    def states():
        return [status.state for id, status in statuses(server.store).items() if id not in earlier]

    wait_until(lambda: "running" not in states())
    assert states() == ["completed"] * len(CALLERS)
    assert proxy.methods == {"POST": len(CALLERS)}
    assert model.abandoned == 0
