"""What Flask's adapter adds to a topic's routes, and a dropped reader under a WSGI server."""

from queue import Queue

import httpx2
import pytest
from flask import Flask, g, request

from midstream.flask import follow_topic, queue_topic, start_topic
from midstream.hub import SyncHub
from tests.sync.support import Ticking, serving_wsgi


@pytest.fixture
def app(hub):
    app = Flask(__name__)
    app.config["allowed"] = None

    @app.route("/", methods=["GET", "DELETE"])
    def follow():
        return follow_topic(request, hub.topic("chat"), allowed=app.config["allowed"])

    return app


def test_the_source_and_on_end_see_the_request_and_are_torn_down(app, hub):
    torn_down = Queue()
    app.teardown_appcontext(lambda _: "name" in g and torn_down.put(g.name))

    def source():
        g.name = "source"
        yield request.args["q"]

    def on_end(status):
        g.name = f"on_end {request.args['q']}"

    @app.post("/")
    def ask():
        return start_topic(request, hub.topic("chat"), source(), on_end=on_end)

    response = app.test_client().post("/?q=%C3%A9")

    assert response.text.startswith("data: é\n")
    assert response.headers["Midstream-Location"].startswith("?q=%C3%A9&midstream=ms_")
    assert [torn_down.get(timeout=20) for _ in range(2)] == ["source", "on_end é"]


def test_a_job_is_queued_once_in_its_request_and_a_failure_frees_the_topic(app, hub):
    queued = []

    @app.post("/")
    def ask():
        return queue_topic(request, hub.topic("chat"), lambda id: queued.append(request.json["n"]))

    def post(key, **body):
        with app.test_client().post("/", json=body, headers={"Idempotency-Key": key}) as response:
            return response.status_code

    assert [post("a"), post("b", n=1), post("b", n=2), post("c", n=3)] == [500, 200, 200, 409]
    assert queued == [1]
    assert [status.state for status in hub.streams()] == ["queued", "failed"]


def test_a_reader_that_is_no_longer_allowed_is_dropped(app, hub):
    answers = iter([True, False])
    app.config["allowed"] = lambda: request.args["user"] == "ada" and next(answers)
    hub.topic("chat").start(Ticking())

    body = app.test_client().get("/?user=ada").text

    assert body.startswith("data: tick\n")
    assert "reader_dropped" in body


def test_a_dropped_reader_does_not_pass_for_whole(tmp_path):
    app, url, received = Flask(__name__), f"sqlite:///{tmp_path}/s.db", []

    @app.get("/")
    def follow():
        return follow_topic(request, hub.topic("chat"))

    with SyncHub(url) as hub, SyncHub(url) as elsewhere, serving_wsgi(app) as site:
        elsewhere.topic("chat").start(Ticking())
        with httpx2.stream("GET", site) as response:
            lines = response.iter_lines()
            next(lines)
            hub.close()

            with pytest.raises(httpx2.RemoteProtocolError):
                received.extend(lines)

    assert "reader_dropped" in "".join(received)
    assert ": end" not in received
