"""One soak from start to end: the load, the faults and the samples."""

import asyncio
import itertools
import os
import random
import resource
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from time import monotonic

import httpx2
import uvloop

from soak.levels import leaks_at_rest, trends
from soak.processes import Server, open_store
from soak.readers import Reader
from soak.records import Fault, Run, Stream
from soak.settings import SERVER_FAULTS, WORKER_FAULTS, Kind, script_for
from soak.upstream import Upstream
from tests.support.proxy import CLOSE, CUT, EARLY, RESET, STALL, FaultyProxy

STORES = ("sqlite", "redis", "postgres")

cutting_proxy = partial(
    FaultyProxy,
    faults=[CUT, RESET, CLOSE] * 3 + [STALL],
    after=(0, 8000),
    early=[*EARLY, *[None] * 2 * len(EARLY)],
)

# For this share of the time the first server is the one that is stopped. It then lives to the end.
_FIRST_PHASE = 0.2
_SAMPLES = 300
# The machine is starved when a tick and a synced write take longer than this.
_STARVED_AFTER = 1.0
_TICK = 0.2


def soak(store, settings, make_proxy=cutting_proxy):
    """Runs the soak on one of `STORES`, and returns its `Run` for the checker."""
    return uvloop.run(_set_up_and_go(store, settings, make_proxy))


async def _set_up_and_go(store, settings, make_proxy):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    run, before = Run(store, settings), os.times()
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="midstream-soak-")))
        shared = stack.enter_context(open_store(run, directory))
        upstream = await stack.enter_async_context(Upstream(run).serving())
        servers = [
            Server(name, workers, run, upstream.url, shared)
            for name, workers in [("a", 1), ("b", 2)]
        ]
        for server in servers:
            stack.enter_context(server.serve)
            proxy = make_proxy(server.serve.url, seed=f"{settings.seed} {server.name}")
            server.proxy = stack.enter_context(proxy)
        await _Soak(run, shared, upstream, servers).go()
        for server in servers:
            await asyncio.to_thread(server.stop, Kind.TERM)
            run.cuts += server.proxy.counts
    *cpu, elapsed = (now - then for now, then in zip(os.times(), before, strict=True))
    run.cores = sum(cpu) / elapsed
    return run


class _Soak:
    def __init__(self, run, store, upstream, servers):
        self._run = run
        self._settings = run.settings
        self._store = store
        self._upstream = upstream
        self._servers = servers
        self._survivor = servers[0]
        self._loading = True
        self._disturbing = asyncio.Lock()  # no sample is taken during a fault

    async def go(self):
        run = self._run
        run.fresh = await asyncio.to_thread(self._survivor.sample)
        timing = asyncio.create_task(self._keep_time())
        async with asyncio.TaskGroup() as self._tasks:
            for slot in range(self._settings.streams):
                self._tasks.create_task(self._keep_streaming(slot))
            await self._inject_faults()
            self._loading = False
        await self._come_to_rest()
        timing.cancel()

    async def _keep_time(self):
        """Also notes when this loop or the disk stood still, which is much like a frozen store."""
        with TemporaryFile(buffering=0) as probe:
            while True:
                began = monotonic()
                await asyncio.sleep(_TICK)
                probe.write(b".")
                await asyncio.to_thread(os.fsync, probe)
                if monotonic() - began > _STARVED_AFTER:
                    self._run.faults.append(Fault(Kind.STARVED, None, began, monotonic()))
                if not self._disturbing.locked():
                    self._run.calm_seconds += _TICK

    async def _come_to_rest(self):
        run = self._run
        while self._upstream.answering:  # a stream runs on if its client could not cancel it
            await asyncio.sleep(0.25)
        run.entries = await asyncio.to_thread(self._store.entries)
        self._upstream.close_idle_connections()
        deadline = run.calm_seconds + self._settings.patience
        while run.at_rest is None or (leaks_at_rest(run) and run.calm_seconds < deadline):
            await asyncio.sleep(0.25)
            run.at_rest = await asyncio.to_thread(self._survivor.sample)
        if trends(run):  # A short run does not wait for the retention.
            deadline += self._settings.retention
            while run.unexpired != 0 and run.calm_seconds < deadline:
                await asyncio.sleep(1)
                run.unexpired = await asyncio.to_thread(self._store.entries)
            run.at_rest = await asyncio.to_thread(self._survivor.sample)

    async def _keep_streaming(self, slot):
        settings, streams = self._settings, self._run.streams
        await asyncio.sleep(settings.stream_seconds[0] * slot / settings.streams)
        async with Reader(self._run, self._servers, slot) as reader:
            while self._loading:
                stream = Stream(len(streams), script_for(settings, len(streams)))
                streams.append(stream)
                await reader.start(stream, partial(self._invite_late_reader, stream))
                if not stream.id:
                    await asyncio.sleep(0.5)

    def _invite_late_reader(self, stream, location):
        async def join():
            await asyncio.sleep(stream.script.late_by)
            async with Reader(self._run, self._servers, f"late {stream.number}") as reader:
                await reader.join(stream, location)

        if stream.script.late_by is not None:
            self._tasks.create_task(join())

    async def _inject_faults(self):
        settings, began = self._settings, monotonic()
        draw = random.Random(f"{settings.seed} faults")
        possible = SERVER_FAULTS + WORKER_FAULTS + self._store.faults
        kinds = [kind for kind in settings.faults if kind in possible]
        end, first_phase = began + settings.seconds, _FIRST_PHASE * settings.seconds
        sampling = None
        for turn, kind in enumerate(itertools.cycle(kinds)):
            due = monotonic() + draw.uniform(*settings.fault_gap)
            if due > end and turn >= len(kinds):
                break
            if sampling is None and due > began + first_phase:
                sampling = self._tasks.create_task(self._keep_sampling())
            await asyncio.sleep(due - monotonic())
            server = self._servers[1] if sampling or kind in WORKER_FAULTS else self._survivor
            victim = self._store if kind in self._store.faults else server
            async with self._disturbing:
                self._run.faults.append(await asyncio.to_thread(victim.suffer, kind))
        await asyncio.sleep(end - monotonic())

    async def _keep_sampling(self):
        def sample():
            return self._survivor.sample(self._store.size(), self._upstream.answering)

        while self._loading:
            async with self._disturbing:
                with suppress(httpx2.TimeoutException):
                    self._run.samples.append(await asyncio.to_thread(sample))
            await asyncio.sleep(max(0.5, self._settings.seconds / _SAMPLES))
