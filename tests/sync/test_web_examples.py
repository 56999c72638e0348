"""The examples for Flask and Django under their real servers, read through cuts."""

from contextlib import contextmanager

import pytest

from midstream.client import Client
from tests.support.models import TEXT, WORDS
from tests.support.proxy import FaultyProxy
from tests.support.servers import free_port
from tests.support.waiting import wait_until
from tests.sync.support import gunicorn, python_module, read_answer

QUESTION = {"prompt": "Where do rivers go?"}


@contextmanager
def uvicorn(app, **options):
    port = free_port()
    with python_module("uvicorn", f"--port={port}", app, port=port, **options):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def django_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("django")
    with python_module("examples.django_chat.app", cwd=directory) as making_tables:
        assert making_tables.wait(60) == 0
    return directory


@pytest.fixture(
    scope="module",
    params=["flask_chat.app:app", "django_chat.app:wsgi", "django_chat.app:asgi"],
)
def example(request):
    return request.param


@pytest.fixture(scope="module")
def site(example, served_model, django_project):
    server = uvicorn if example.endswith("asgi") else gunicorn
    with server(f"examples.{example}", cwd=django_project, OPENAI_BASE_URL=served_model[1]) as url:
        yield url


def test_an_answer_is_asked_for_once_and_read_through_cuts(site, example, model, chat):
    model.delay = 0.005
    with FaultyProxy(site, after=(0, 600)) as proxy, Client(base_url=proxy.url) as client:
        with client.events(chat, json=QUESTION) as events:
            assert read_answer(events) == (TEXT, None)

        assert proxy.counts.total() > 3
        assert model.calls.total() == 1
        wait_until(lambda: client.get(chat).status_code == 204)
        if example.startswith("django"):
            messages = client.get(f"{chat}/history").json()["messages"]
            assert [message["content"] for message in messages] == [QUESTION["prompt"], TEXT]


def test_stop_reaches_the_model(site, model, chat):
    model.words, model.delay = WORDS * 1000, 0.01
    with Client(base_url=site) as client, client.events(chat, json=QUESTION) as events:
        next(events)
        assert client.post(chat, json=QUESTION).status_code == 409
        assert client.delete(chat).status_code == 204

        assert read_answer(events)[1] == "The stream was cancelled."
    wait_until(lambda: model.abandoned)
