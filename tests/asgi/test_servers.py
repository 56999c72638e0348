"""The middleware under each ASGI server, as a real process."""

import asyncio
import os
import sys
from contextlib import contextmanager

import httpx2
import pytest

from midstream.hub import Hub
from midstream.sse import decode
from tests.support.environment import ROOT
from tests.support.pieces import read_in_pieces
from tests.support.servers import free_port, running
from tests.support.waiting import wait_until

OPTIONS = {
    "uvicorn": "--host 127.0.0.1 --port {port}",
    "hypercorn": "--bind 127.0.0.1:{port}",
    "granian": "--interface asgi --host 127.0.0.1 --port {port}",
}


@contextmanager
def served_by(server, store="memory://"):
    port = free_port()
    options = OPTIONS[server].format(port=port).split()
    command = [sys.executable, "-m", server, *options, "tests.asgi.apps:app"]
    with running(command, port, cwd=ROOT, env=os.environ | {"STORE": store}) as process:
        yield f"http://127.0.0.1:{port}", process


@pytest.mark.parametrize("server", OPTIONS)
def test_resuming_failing_and_cancelling(server):
    with served_by(server) as (url, _):
        for path in "/plain", "/sse-starlette":
            events = read_in_pieces("POST", f"{url}{path}?to=50", [0, 70, 1, 200, 333, 90])
            assert [event.data for event in events] == [f"{n} é" for n in range(50)]

        # It ends while the server is still handing over the request.
        with httpx2.Client() as client:
            assert all(client.get(f"{url}/quick").text.endswith(": end\n") for _ in range(50))

        events = read_in_pieces("POST", f"{url}/plain?to=5&fail=1", [100])
        assert [event.event for event in events] == [None] * 5 + ["error"]

        with httpx2.stream("POST", f"{url}/sse-starlette?to=100000") as response:
            location = response.url.join(response.headers["midstream-location"])
        assert httpx2.delete(location).status_code == 204
        wait_until(lambda: httpx2.get(f"{url}/runs").json() == {"started": 4, "closed": 4})


def test_sigterm_fails_what_it_breaks_off_and_completes_what_finishes(tmp_path):
    store = f"sqlite:///{tmp_path}/streams.db"
    with served_by("uvicorn", store) as (url, process), httpx2.Client(base_url=url) as client:
        with client.stream("POST", "/plain?to=100000") as left:
            pass
        with (
            client.stream("POST", "/sse-starlette?to=100000") as broken_off,
            client.stream("POST", "/plain?to=100") as finishing,
        ):
            process.terminate()
            last_events = [list(decode(r.iter_raw()))[-1] for r in (broken_off, finishing)]
        process.wait(20)

    assert last_events[0].event == "error"
    assert "shut down" in last_events[0].data
    assert last_events[1].data == "99 é"
    stream_id = left.headers["midstream-location"].rpartition("=")[2]
    assert "shut down" in asyncio.run(Hub(store).status(stream_id)).error
