"""Real processes that share a hub and a task store."""

import signal
import sys
from contextlib import contextmanager

import pytest

from tests.agent.wire import Caller
from tests.support.agents import BINDINGS
from tests.support.environment import ROOT
from tests.support.servers import free_port, running


@contextmanager
def worker(desk, hub_url):
    port = free_port()
    command = [sys.executable, "-m", "tests.support.agents", desk.folder, port, hub_url]
    with running(command, port, cwd=ROOT) as process:
        yield process, f"http://127.0.0.1:{port}"


async def test_a_task_is_replayed_on_a_second_worker_and_after_a_restart(desk, shared_store_url):
    turns = {}
    with worker(desk, shared_store_url) as (_, one), worker(desk, shared_store_url) as (_, other):
        for binding in BINDINGS:
            gate, here, there = desk.new_gate(), Caller(one, binding), Caller(other, binding)
            async with here.sending(f"2 {gate} note 1 ask") as first:
                task_id = (await first.read(4)).task_id
            async with there.subscribing(task_id, 3) as live:
                gate.open()
                await live.read()
            assert live.story == "working 2 input-required"
            second = await there.send("1", task_id)
            turns[binding] = events = first.events + live.events + second.events
            assert [event.id for event in events] == [f"{task_id}:{seq}" for seq in range(10)]
    with worker(desk, shared_store_url) as (_, restarted):
        for binding, events in turns.items():
            task_id = events[0].id.removesuffix(":0")
            assert (await Caller(restarted, binding).subscribe(task_id, 0)).events == events[1:]
    assert len(desk.runs) == 2 * len(BINDINGS)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["shut down", "killed"])
async def test_a_worker_that_goes_away_leaves_an_error(desk, tmp_path, ending):
    hub_url = f"sqlite:///{tmp_path}/hub.db"
    with worker(desk, hub_url) as (process, one), worker(desk, hub_url) as (_, other):
        tasks = {}
        for binding in BINDINGS:
            async with Caller(one, binding).sending(f"2 {desk.new_gate()}") as first:
                tasks[binding] = (await first.read(4)).task_id
        async with Caller(one).sending(f"{desk.new_gate()}") as attached:
            await attached.read(2)
            process.send_signal(ending)
            if ending is signal.SIGTERM:
                assert (await attached.read()).story == "task:submitted working error"
        for binding, task_id in tasks.items():
            replay = await Caller(other, binding).subscribe(task_id, 2)
            assert (replay.story, replay.seqs) == ("1 error", [3, 4])
        follow_up = await Caller(other).send("1", task_id)
        assert follow_up.seqs == [5, 6, 7]
