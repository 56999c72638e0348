"""Workloads that are timed by the client's clock, and so need a quiet machine."""

import asyncio
import json
import secrets
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import uvloop

from benchmarks.load.client import Call, fetch, request
from benchmarks.load.servers import Server
from benchmarks.load.workloads import TIMEOUT, Workload, check_all, new_keys

EVENTS = 10  # of a short answer


class TimedCall(Call):
    first_event_at: float | None = None

    async def make(self, port: int) -> "TimedCall":
        await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", port)
        await self.ended.wait()
        self.ended_at = time.perf_counter()
        return self

    def connection_made(self, transport) -> None:
        self.sent_at = time.perf_counter()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.first_event_at is None and b"data:" in data:
            self.first_event_at = time.perf_counter()
        super().data_received(data)


class RequestCost(NamedTuple):
    first_token: float  # the median ms
    cpu: float  # µs
    commits: float  # on SQLite


def awake(workload: Workload, server: Server):
    """As `workloads.once`, without the naps, which would be timed too."""
    return uvloop.run(asyncio.wait_for(workload(server), TIMEOUT))


def new_key_header() -> str:
    return f"Idempotency-Key: mk_{secrets.token_hex(16)}"


def sqlite_commits(server: Server) -> int:
    """The count of transactions that SQLite keeps in the header of its WAL index, or 0."""
    scheme, _, path = (server.store or "").partition(":///")
    if scheme != "sqlite":
        return 0
    return int.from_bytes(Path(f"{path}-shm").read_bytes()[8:12], sys.byteorder)


async def short_answers(server: Server, *, count: int, at_once: int, keyed: bool) -> RequestCost:
    """What a request costs whose model answers at once."""

    async def ask(key: int) -> TimedCall:
        body = json.dumps({"messages": [{"role": "user", "content": f"{key} {EVENTS} 0"}]})
        headers = ["Content-Type: application/json", *[new_key_header()] * keyed]
        call = TimedCall(request("POST /v1/chat/completions", body, *headers))
        return await call.make(server.port)

    async def client(keys: list[int]) -> None:
        for key in keys:
            calls[key] = await ask(key)

    (await ask(*new_keys(1))).body()  # opens the store
    keys, calls = new_keys(count), {}
    cpu, commits = server.cpu_seconds(), sqlite_commits(server)
    await asyncio.gather(*(client(keys[start::at_once]) for start in range(at_once)))
    cpu, commits = server.cpu_seconds() - cpu, sqlite_commits(server) - commits
    check_all(server, list(calls.values()), list(calls), EVENTS)
    wait = statistics.median(call.first_event_at - call.sent_at for call in calls.values())
    return RequestCost(wait * 1000, cpu * 1e6 / count, commits / count)


async def catch_up(server: Server, *, count: int) -> float:
    """ms until a second reader has all of an answer that has been written."""
    (key,) = new_keys(1)
    headers = "Accept: text/event-stream", new_key_header()
    await fetch(server.port, request(f"GET /answer/{key}?count={count}&rate=0", "", *headers))
    call = await TimedCall(request(f"GET /streams/{key}", "", *headers)).make(server.port)
    check_all(server, [call], [key], count)
    return (call.ended_at - call.sent_at) * 1000
