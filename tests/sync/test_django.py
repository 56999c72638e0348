"""Django's adapter under WSGI and ASGI, with sync and async views, sources and callbacks."""

import asyncio
import json
import socket
import threading
from queue import Queue
from types import SimpleNamespace

import httpx2
import pytest
from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.db.backends.signals import connection_created
from django.test import RequestFactory
from django.urls import path
from django.utils import translation

from midstream.client import Client
from midstream.django import follow_topic, queue_topic, start_topic
from midstream.hub import Hub, SyncHub
from midstream.hub.interface import Caller
from tests.support.django_site import django_settings
from tests.support.servers import serving
from tests.support.waiting import wait_until
from tests.sync.support import Ticking, serving_wsgi

MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware", "django.middleware.locale.LocaleMiddleware"]

# What the views do with a POST, and their options for any other request.
chat = SimpleNamespace()


def respond(request):
    topic = chat.hub.topic("chat")
    if request.method == "POST":
        return chat.post(request, topic)
    return follow_topic(request, topic, allowed=chat.allowed)


def sync_view(request):
    query()
    return respond(request)


async def async_view(request):
    await sync_to_async(query)()
    return await respond(request)


urlpatterns = [path("sync", sync_view), path("async", async_view)]


def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    return translation.get_language()


def either(sort, function):
    """A plain function, or an async one that does the same as Django's async queries would."""

    async def awaited(*arguments):
        return await sync_to_async(function)(*arguments)

    return function if sort == "plain" else awaited


@pytest.fixture(scope="module", params=["wsgi", "asgi"])
def site(request):
    with django_settings(ROOT_URLCONF=__name__, MIDDLEWARE=MIDDLEWARE):
        is_wsgi = request.param == "wsgi"
        server = serving_wsgi(WSGIHandler()) if is_wsgi else serving(ASGIHandler(), lifespan="off")
        with server as url:
            yield url


@pytest.fixture(params=["sync", "async"])
def url(request, site, store):
    chat.hub = store if request.param == "sync" else Hub(store.url, heartbeat=0.1)
    chat.allowed = None
    yield f"{site}/{request.param}"
    if request.param == "async":
        Caller().run(chat.hub.close())  # under WSGI it is open on the background loop


@pytest.fixture
def store(tmp_path):
    """The sync views' hub, which also sees the async views' streams."""
    url = f"sqlite:///{tmp_path}/streams.db"
    with SyncHub(url, heartbeat=0.1) as hub:
        hub.url = url
        yield hub


@pytest.fixture
def open_connections():
    made = []

    def note(connection, **_):
        made.append(connection)

    connection_created.connect(note)
    yield lambda: len({each for each in made if each.connection is not None})
    connection_created.disconnect(note)


@pytest.mark.parametrize("sort", ["plain", "async"])
def test_an_answer_is_live_and_its_code_may_query(url, sort, open_connections):
    words, calls = Queue(), Queue()

    def plain():
        for word in iter(words.get, None):
            yield f"{word} {query()}"

    async def awaited():
        while word := await asyncio.to_thread(words.get):
            yield f"{word} {await sync_to_async(query)()}"

    callback = either(sort, lambda _: calls.put(query()))
    source = plain() if sort == "plain" else awaited()
    chat.post = lambda *route: start_topic(*route, source, on_start=callback, on_end=callback)
    headers = {"Accept-Language": "de", "Accept-Encoding": "gzip"}

    with Client() as client, client.events(url, method="POST", headers=headers) as events:
        wait_until(lambda: open_connections() == 0)  # the view's, though the stream is open
        for word in "eins", "zwei":
            words.put(word)
            assert next(events).data == f"{word} de"
        assert open_connections() == 1
        words.put(None)
        assert list(events) == []

    assert [calls.get(timeout=20) for _ in range(2)] == ["de", "de"]
    wait_until(lambda: open_connections() == 0)


def test_a_reader_that_leaves_is_released_and_stop_closes_the_source(url, store):
    source = Ticking()
    chat.post = lambda *route: start_topic(*route, source)

    with httpx2.stream("POST", f"{url}?q=%C3%A9") as response:
        lines = response.iter_lines()
        next(lines)
        wait_until(lambda: store.streams()[0].readers == 1)
    wait_until(lambda: store.streams()[0].readers == 0)

    location = response.headers["Midstream-Location"]
    assert location == f"?q=%C3%A9&midstream={store.topic('chat').current()}"
    assert httpx2.post(url).json()["error"]["type"] == "stream_exists"
    assert httpx2.delete(url + location).status_code == 204
    assert source.closed.wait(20)
    assert "stream_cancelled" in httpx2.get(url + location).text
    assert httpx2.get(url).status_code == 204


@pytest.mark.parametrize("sort", ["plain", "async"])
def test_a_job_is_queued_once_and_a_failure_frees_the_topic(url, store, sort):
    queued = []

    def post(request, topic):
        def enqueue(stream_id):
            queued.append((json.loads(request.body)["n"], query()))

        return queue_topic(request, topic, either(sort, enqueue))

    def status(key, **body):
        with client.stream("POST", url, json=body, headers={"Idempotency-Key": key}) as response:
            return response.status_code

    chat.post = post
    with httpx2.Client(headers={"Accept-Language": "de"}) as client:
        statuses = [status("a"), status("b", n=1), status("b", n=2), status("c", n=3)]

    assert statuses == [500, 200, 200, 409]
    assert queued == [(1, "de")]
    assert [status.state for status in store.streams()] == ["queued", "failed"]


@pytest.mark.parametrize("sort", ["plain", "async"])
def test_a_reader_that_is_no_longer_allowed_is_dropped(url, store, sort, open_connections):
    answers = iter([True, False])
    chat.allowed = either(sort, lambda: query() and next(answers))
    store.topic("chat").start(Ticking())

    assert "reader_dropped" in httpx2.get(url).text
    assert list(answers) == []
    wait_until(lambda: open_connections() == 0)


def test_a_client_that_is_cut_during_the_view_finds_its_job(url, store):
    entered, left = threading.Event(), threading.Event()
    chat.post = lambda *route: queue_topic(*route, lambda _: entered.set() or left.wait(20))
    address = httpx2.URL(url)

    with socket.create_connection((address.host, address.port)) as cut:
        cut.sendall(b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n" % address.raw_path)
        assert entered.wait(20)
    with httpx2.stream("GET", url) as response:
        chunks = response.iter_raw()
        next(chunks)
        left.set()

        assert [next(chunks), next(chunks)] == [b": keep-alive\n"] * 2
    assert store.streams()[0].state == "queued"


async def test_a_blocking_topic_in_an_async_view_is_refused(hub):
    with django_settings(), pytest.raises(SynchronousOnlyOperation, match="await a Hub's topic"):
        follow_topic(RequestFactory().get("/"), hub.topic("chat"))
