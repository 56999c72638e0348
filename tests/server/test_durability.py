"""A stream outlives the server that began it."""

import json

from tests.server.scripted import Asking
from tests.server.streams import outcome
from tests.support.serve import Serve


def test_a_stream_resumes_on_another_server_live_ended_and_after_restarts(
    upstream, shared_store_url
):
    options = "--upstream", upstream.url, "--store", shared_store_url, "--lease", 3
    with Serve(*options) as one, Serve(*options) as other:
        with Asking(one) as first:
            call = upstream.call().stream(b"data: 0\n\n", b"data: 1\n\n")
            first.until(b"data: 0")
            resume = first.location, f"Last-Event-ID: {first.stream_id}:0"
        live = Asking(other, *resume)
        live.until(b"data: 1")
        call.send(b"data: 2\n\n")
        live.until(b"data: 2")
        call.end()
        assert outcome(live.body()) == (["1", "2"], None)
        assert Asking(other, *resume).body() == live.body()

        cancelled = Asking(one)
        call = upstream.call().stream()
        assert Asking(other, cancelled.location, method="DELETE").response.status == 204
        assert call.is_closed_within(1)

        orphan = Asking(one)
        upstream.call().stream(b"data: seen\n\n")
        seen = orphan.until(b":0\n\n")
        one.kill()
        assert other.stop() == 0
        for server in (one.start(), other.start()):
            assert Asking(server, *resume).body() == live.body()
        body = Asking(other, orphan.location).body()
        assert body.startswith(seen)
        assert "stopped responding" in json.dumps(outcome(body)[1])
