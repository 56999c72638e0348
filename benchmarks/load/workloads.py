"""What is asked of a server. Each workload checks every reader's events, and gives one figure."""

import asyncio
import itertools
import json
import time
from collections.abc import Awaitable, Callable

import uvloop

from benchmarks.load.client import Call, begin, fetch, finish, get_stream, request
from benchmarks.load.events import produce, texts
from benchmarks.load.servers import Server

Workload = Callable[[Server], Awaitable[float]]

TIMEOUT = 180
_keys = itertools.count()


def once(workload: Workload, server: Server) -> float:
    async def main() -> float:
        _nap()
        async with asyncio.timeout(TIMEOUT):
            return await workload(server)

    return uvloop.run(main())


def _nap() -> None:
    """Keep the loop from ever waiting on its sockets.

    Otherwise the kernel charges each of the server's writes for waking this process, which is
    erratic, and which a client on another machine would not cause.
    """
    time.sleep(0.001)
    asyncio.get_running_loop().call_soon(_nap)


def new_keys(count: int) -> list[int]:
    return list(itertools.islice(_keys, count))


def check(server: Server, got: list[str], expected: list[str]) -> None:
    if got != expected:
        raise AssertionError(
            f"a reader of {server.name} got other events than were sent: "
            f"{len(got)} for {len(expected)}, the last being {got[-1:]}"
        )


def check_all(server: Server, calls: list[Call], keys: list[int], count: int) -> None:
    for call, key in zip(calls, keys, strict=True):
        check(server, call.data(), list(texts(key, count)))


async def timed(server: Server, requests: list[bytes]) -> tuple[list[Call], float]:
    """The finished calls, and the server's µs of CPU from the first connection to the last byte."""
    started = server.cpu_seconds()
    calls = await finish(await begin(server.port, requests))
    return calls, (server.cpu_seconds() - started) * 1e6


async def answers(server: Server, *, streams: int, count: int, rate: float) -> float:
    """µs of CPU per event, where each stream has one reader."""
    keys = new_keys(streams)
    paths = [f"/answer/{key}?count={count}&rate={rate}" for key in keys]
    calls, cpu = await timed(server, [get_stream(path) for path in paths])
    check_all(server, calls, keys, count)
    return cpu / (streams * count)


async def broadcast(server: Server, *, readers: int, count: int, rate: float) -> float:
    """µs of CPU per delivered event, where all read one stream from its start."""
    (key,) = new_keys(1)
    started = server.cpu_seconds()
    if server.name != "nchan":
        await fetch(server.port, request(f"POST /streams/{key}?count={count}&rate={rate}&held"))
    calls = await begin(server.port, [get_stream(f"/streams/{key}")] * readers)
    if server.name != "nchan":
        await fetch(server.port, request("POST /release"))
    else:
        async for text in produce(key, count, rate):
            await fetch(server.port, request(f"POST /publish/{key}", text))
        await fetch(server.port, request(f"DELETE /publish/{key}"))
    await finish(calls)
    cpu = (server.cpu_seconds() - started) * 1e6
    check_all(server, calls, [key] * readers, count)
    return cpu / (readers * count)


async def idle(server: Server, *, readers: int, shared: bool) -> float:
    """kB of memory per reader that waits, for one stream or each for its own. Use a new server."""
    await answers(server, streams=1, count=3, rate=0)
    before = server.memory()
    held = "?count=3&rate=0&held"
    if shared:
        keys = new_keys(1) * readers
        await fetch(server.port, request(f"POST /streams/{keys[0]}{held}"))
        paths = [f"/streams/{key}" for key in keys]
    else:
        keys = new_keys(readers)
        paths = [f"/answer/{key}{held}" for key in keys]
    calls = await begin(server.port, map(get_stream, paths))
    await asyncio.sleep(0.5)  # lets the last readers' tasks start
    grown = server.memory() - before
    await fetch(server.port, request("POST /release"))
    check_all(server, await finish(calls), keys, 3)
    return grown / readers / 1000


async def plain(server: Server, *, count: int) -> float:
    """µs of CPU per request for a small JSON response, over 20 connections that are kept alive."""

    async def ask(keys: list[int]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for key in keys:
            writer.write(request(f"GET /plain/{key}", close=False))
            body = (await reader.readuntil(b"}")).partition(b"\r\n\r\n")[2]
            check(server, [json.loads(body)["key"]], [str(key)])
        writer.close()

    keys = new_keys(count)
    started = server.cpu_seconds()
    await asyncio.gather(*(ask(keys[start::20]) for start in range(20)))
    return (server.cpu_seconds() - started) * 1e6 / count
