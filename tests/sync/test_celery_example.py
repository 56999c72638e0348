"""The Celery example: gunicorn, a prefork worker with one slot, Redis as the broker and PostgreSQL.

Jobs run in the order in which they were queued, so a later one shows that an earlier one is over.
"""

import os
import signal
import subprocess
from contextlib import contextmanager
from uuid import uuid4

import httpx2
import pytest
from playwright.async_api import expect

from midstream.client import Client
from tests.support.browser import chromium
from tests.support.environment import program
from tests.support.models import TEXT, WORDS
from tests.support.proxy import FaultyProxy
from tests.sync.support import gunicorn, python_module, read_answer

APP = "tests.sync.quick_celery_chat"
QUESTION = {"prompt": "Where do rivers go?"}


@pytest.fixture(scope="module")
def variables(served_model, redis_server, postgres_server):
    return {
        "OPENAI_BASE_URL": served_model[1],
        "BROKER_URL": redis_server.url,
        "STORE_URL": f"{postgres_server.url}?schema=celery_chat",
    }


@pytest.fixture(scope="module")
def worker(variables):
    flags = ["--pool=prefork", "--concurrency=1", "--without-mingle", "--without-gossip"]
    with python_module("celery", f"--app={APP}:celery", "worker", *flags, **variables) as process:
        yield process


@pytest.fixture(scope="module")
def site(variables, worker):
    with gunicorn(f"{APP}:web", **variables) as url:
        yield url


@pytest.fixture
def client(site):
    with Client(base_url=site, timeout=60) as client:
        yield client


def ask(client):
    with client.events(f"/chats/{uuid4()}", json=QUESTION) as events:
        return read_answer(events)


@contextmanager
def endless_job(client, model):
    """Takes the worker's one slot, and yields the job's chat and events."""
    model.words, model.delay, chat = WORDS * 1000, 0.01, f"/chats/{uuid4()}"
    with client.events(chat, json=QUESTION) as events:
        next(events)
        yield chat, events


def stop(client, model, chat):
    model.words = WORDS
    client.delete(chat)


def test_a_queued_job_has_heartbeats_and_then_its_answer_through_cuts(site, client, model, chat):
    with (
        endless_job(client, model) as (busy, stopped),
        FaultyProxy(site, after=(0, 600)) as proxy,
        Client(base_url=proxy.url) as cut_client,
        cut_client.events(chat, json=QUESTION) as events,
    ):
        with httpx2.stream("GET", site + chat) as waiting:
            assert next(waiting.iter_raw()).startswith(b": keep-alive")
        stop(client, model, busy)

        assert read_answer(stopped)[1] == "The stream was cancelled."
        assert read_answer(events) == (TEXT, None)
    assert proxy.counts.total() > 3
    assert (model.calls.total(), model.abandoned) == (2, 1)


async def test_a_page_waits_reloads_and_reads_through_cuts(site, client, model):
    async with chromium() as browser:
        page = await browser.new_page()
        with FaultyProxy(site, after=(0, 600)) as proxy, endless_job(client, model) as (busy, _):
            await page.goto(proxy.url)
            await page.get_by_label("Question").fill("Where do rivers go?")
            await page.get_by_text("Ask").click()
            await expect(page.get_by_role("status")).to_have_text("Queued", timeout=30_000)
            await page.reload()
            await expect(page.get_by_role("status")).to_have_text("Queued", timeout=30_000)
            stop(client, model, busy)

            await expect(page.get_by_role("status")).to_have_text("Done", timeout=30_000)
            assert await page.locator("#answer").text_content() == TEXT
    assert proxy.counts.total() > 3
    assert model.calls.total() == 2


def test_a_job_that_is_late_or_stopped_while_queued_gives_an_error_and_never_runs(
    client, model, chat
):
    with endless_job(client, model) as (busy, _):
        with client.events(f"/impatient/{uuid4()}", json=QUESTION) as events:
            assert read_answer(events) == ("", "The stream's writer did not start in time.")
        with client.events(chat, json=QUESTION) as events:
            client.delete(chat)
            assert read_answer(events) == ("", "The stream was cancelled.")
        stop(client, model, busy)

    assert ask(client) == (TEXT, None)
    assert model.calls.total() == 2


def test_a_task_that_is_delivered_twice_writes_once(client, model, chat):
    location = client.post(chat, json=QUESTION).headers["Midstream-Location"]

    client.post(f"/deliver/{location.partition('=')[2]}").raise_for_status()

    assert ask(client) == (TEXT, None)
    assert model.calls.total() == 2
    with client.events(chat + location) as events:
        assert read_answer(events) == (TEXT, None)


def test_a_killed_worker_gives_an_error_and_its_successor_works(worker, client, model):
    with endless_job(client, model) as (_, events):
        child = subprocess.check_output([program("pgrep"), "-P", str(worker.pid)])
        os.kill(int(child), signal.SIGKILL)

        assert "stopped responding" in read_answer(events)[1]

    model.words = WORDS
    assert ask(client) == (TEXT, None)
