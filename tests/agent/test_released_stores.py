"""What version 0.1 stored through its middleware is served by this one."""

import io
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest

from tests.agent.wire import Caller
from tests.support.agents import BINDINGS
from tests.support.environment import ROOT, program, unavailable
from tests.support.servers import free_port, running

RELEASE = "53b5031"


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    command = [program("git"), "archive", RELEASE, "src"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        unavailable(f"the commit {RELEASE} is not in this copy's history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


@contextmanager
def worker(desk, hub_url, port, source=None):
    command = [sys.executable, "-m", "tests.support.agents", desk.folder, port, hub_url]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with running(command, port, cwd=ROOT, env=environment):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(params=["sqlite", "redis"])
def hub_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/hub.db"
    return f"{request.getfixturevalue('redis_server').url}?prefix=released"


async def test_logs_locations_and_owners_are_kept(desk, hub_url, released_source):
    port, stored = free_port(), {}
    with worker(desk, hub_url, port, released_source) as url:
        for binding in BINDINGS:
            caller = Caller(url, binding, token="alice.1")
            first = await caller.send("2 ask")
            second = await caller.send("1 ask", first.task_id)
            replay = await caller.subscribe(first.task_id, 1)
            stored[binding] = first, second, replay.location
        failed = await caller.send("1 stop")
        spent = await caller.request("GET", first.location, first.ids[-1])
        assert "content-type" not in spent.response.headers, "the old code did not run"

    with worker(desk, hub_url, port) as url:
        for binding, (first, second, ticket) in stored.items():
            caller, task_id = Caller(url, binding, token="alice.1"), first.task_id
            events = first.events + second.events
            assert (await caller.request("GET", first.location)).body == first.body
            resumed = await caller.request("GET", second.location, second.ids[0])
            assert resumed.events == second.events[1:]
            assert (await caller.request("GET", ticket)).events == events[2:]
            for stranger in Caller(url, binding, token="mallory"), Caller(url, binding):
                assert (await stranger.request("GET", first.location)).status == 404
                assert (await stranger.subscribe(task_id, 0)).story == "error"

            renewed = Caller(url, binding, token="alice.2")
            assert (await renewed.subscribe(task_id, 0)).events == events[1:]
            third = await renewed.send("1", task_id)
            assert third.seqs[0] == len(events)
            assert (await renewed.subscribe(task_id, 0)).events == events[1:] + third.events
        assert (await caller.subscribe(failed.task_id, 0)).events == failed.events[1:]
        assert (await caller.request("GET", failed.location)).body == failed.body
