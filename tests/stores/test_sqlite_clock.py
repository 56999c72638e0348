"""The SQLite store when the machine's clock is set, and when the machine restarts."""

import time

import pytest

from midstream.stores.contract import Binding, Write
from midstream.stores.sqlite import _clock
from tests.stores.connections import COMPLETED, TOKEN, Connections, fill, ids_of, record_of
from tests.support.waiting import eventually

HOUR = 3600


class Machine:
    """Its clocks run on, and can be moved."""

    def __init__(self, monkeypatch):
        self.boot = "first"
        self._wall = self._uptime = 0
        wall, uptime = _clock._wall, _clock._uptime
        monkeypatch.setattr(_clock, "_wall", lambda: wall() + self._wall * _clock.SECOND)
        monkeypatch.setattr(_clock, "_uptime", lambda: uptime() + self._uptime * _clock.SECOND)
        monkeypatch.setattr(_clock, "_boot", lambda: self.boot)

    def move(self, wall=0, uptime=0):
        self._wall += wall
        self._uptime += uptime

    def wait(self, seconds):
        self.move(seconds, seconds)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
async def connections(url, machine):
    async with Connections(url, lease=60, retention=600) as connections:
        yield connections


async def fill_with_one_of_each(store):
    await fill(store, "running")
    await fill(store, "ended", ending=COMPLETED)
    await store.bind([Binding("name", None, "value", 600)])


async def assert_each_runs_out_in_its_time(store, machine):
    machine.wait(30)
    assert not (await record_of(store, "running")).lapsed
    machine.wait(30)
    assert (await record_of(store, "running")).lapsed
    machine.wait(500)
    assert await record_of(store, "ended")
    assert await store.bound(["name"]) == ["value"]
    machine.wait(41)
    assert not await record_of(store, "ended")
    assert await store.bound(["name"]) == [None]


@pytest.mark.parametrize("step", [-HOUR, HOUR])
async def test_setting_the_clock_neither_hastens_nor_delays_anything(connections, machine, step):
    await fill_with_one_of_each(writer := await connections.open())
    machine.move(wall=step)
    assert await writer.write([Write("running", TOKEN, 0)]) == {}
    await assert_each_runs_out_in_its_time(await connections.open(), machine)


async def test_a_dead_writers_stream_lapses_with_no_commit_after_the_step(url, monkeypatch):
    async with Connections(url, lease=0.2) as connections:
        await fill(await connections.open(), "s")
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() - HOUR * 10**9)

    async def has_lapsed():
        await store.sweep()
        return (await record_of(store, "s")).lapsed

    async with Connections(url) as connections:
        store = await connections.open()
        await eventually(has_lapsed)


@pytest.mark.parametrize("boot", ["", "second"], ids=["boots have no names", "it restarted"])
async def test_a_step_back_is_also_survived_without_the_uptime(connections, machine, boot):
    await fill_with_one_of_each(store := await connections.open())
    machine.boot = boot
    machine.move(wall=-HOUR)
    await store.sweep()
    await assert_each_runs_out_in_its_time(store, machine)


@pytest.mark.parametrize("uptime", [-HOUR, 100 * HOUR])
async def test_time_passes_by_the_wall_clock_between_boots(connections, machine, uptime):
    await fill_with_one_of_each(store := await connections.open())
    machine.boot = "second"
    machine.move(uptime=uptime)
    await assert_each_runs_out_in_its_time(store, machine)


async def test_streams_keep_their_order_after_a_step_back(connections, machine):
    await fill(store := await connections.open(), "z")
    machine.move(wall=-HOUR)
    await fill(store, "a", ending=COMPLETED)
    assert await ids_of(store) == ["a", "z"]
    record = await record_of(store, "a")
    assert record.ended_at >= record.created_at


async def test_a_date_that_was_far_off_is_not_carried_on(connections, machine):
    store = await connections.open()
    machine.move(wall=10_000 * HOUR)
    await fill(store, "wrong")
    machine.move(wall=-10_000 * HOUR)
    await fill(store, "right")
    assert (await record_of(store, "right")).created_at == pytest.approx(time.time(), abs=30)
