"""`midstream serve` on its default store, beside nginx, nchan and LiteLLM's proxy."""

import asyncio
import json
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import ContenderFailed, Options, Row, Spoiled, blaming
from benchmarks.load import servers
from benchmarks.load.client import begin, fetch, finish, get_stream, request
from benchmarks.load.events import texts
from benchmarks.load.servers import Server
from benchmarks.load.workloads import (
    Workload,
    broadcast,
    check,
    check_all,
    new_keys,
    once,
    timed,
)
from tests.support.nginx import running_nginx
from tests.support.serve import Serve
from tests.support.servers import free_port, running

WORK = "midstream serve"
CPU = "µs CPU/event"
EVENTS = 150
RATE = 50
KEY = f"sk-{secrets.token_hex(16)}"

# LiteLLM's pins conflict with ours, so `make bench` gives it an environment inside this one.
LITELLM = Path(sys.prefix, "litellm")
# Without these it downloads lists as it starts.
OFFLINE = {
    f"LITELLM_LOCAL_{name}": "True"
    for name in (
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "MODEL_COST_MAP",
        "POLICY_TEMPLATES",
    )
}

NGINX_PROXY = """
location / {{ proxy_pass {upstream}; proxy_http_version 1.1; proxy_buffering off; }}
"""

# How a contender is started, and what it is asked to do.
Entry = tuple[Callable[[], AbstractContextManager[Server]], Workload]


def run(options: Options) -> Iterator[Row | Spoiled]:
    streams = options.size(200)
    readers = min(options.size(1000), servers.most_connections())
    paced, workload = f"{streams:,} streams at {RATE}/s", partial(chats, streams=streams)
    with servers.app("model") as model:
        ours = partial(midstream, model), workload
        if servers.NGINX:
            theirs = partial(nginx, model), workload
            yield from duel(options, paced, ours, "nginx", theirs, cpu_goal=1 / 2.8)
        else:
            print("Leaving out nginx, which is not installed")
        if LITELLM.exists():
            theirs = partial(litellm, model), workload
            yield from duel(options, paced, ours, "LiteLLM", theirs, cpu_goal=8, memory_goal=5)
        else:
            print(f"Leaving out LiteLLM, which `make bench` installs in {LITELLM}")

    if not (servers.NGINX and servers.NCHAN.exists()):
        print(f"Leaving out nchan, which needs nginx and {servers.NCHAN}")
        return
    sizes = {"readers": readers, "count": EVENTS, "rate": RATE / 2}
    with servers.app("bare") as source:
        ours = partial(midstream, source), partial(relayed_broadcast, **sizes)
        theirs = servers.nchan, partial(broadcast, **sizes)
        case = f"one stream to {readers:,} readers"
        yield from duel(options, case, ours, "nchan", theirs, cpu_goal=1 / 1.2)


def duel(
    options: Options,
    case: str,
    ours: Entry,
    peer: str,
    theirs: Entry,
    *,
    cpu_goal: float,
    memory_goal: float | None = None,
) -> Iterator[Row | Spoiled]:
    """Each one's lowest figure. They take turns, so that both meet the same noise."""
    entries = {"midstream": ours, peer: theirs}
    started, cpu, memory = {}, {name: [] for name in entries}, {}
    try:
        with ExitStack() as stack:
            for name, (start, _) in entries.items():
                with blaming(name):
                    started[name] = stack.enter_context(start())
            for _ in range(1 + options.long_rounds):  # the first has imports in it
                for name, (_, workload) in entries.items():
                    with blaming(name):
                        cpu[name].append(once(workload, started[name]))
                        memory[name] = started[name].memory(peak=True) / 1e6
    except ContenderFailed as failure:
        yield Spoiled(WORK, case, str(failure))
        return
    label, goal = started[peer].name, round(cpu_goal, 2)
    yield Row(WORK, case, min(cpu["midstream"]), CPU, label, min(cpu[peer]), goal, True)
    if memory_goal is not None:
        ours_used, theirs_used = memory.values()
        yield Row(WORK, "peak memory", ours_used, "MB", label, theirs_used, memory_goal, True)


async def relayed_broadcast(server: Server, *, readers: int, count: int, rate: float) -> float:
    """As `broadcast`, where the stream comes from the upstream."""
    (key,) = new_keys(1)
    started = server.cpu_seconds()
    first, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(get_stream(f"/answer/{key}?count={count}&rate={rate}&held"))
    location = re.search(rb"midstream-location: (\S+)", await first.readuntil(b"\r\n\r\n"))[1]
    writer.close()
    calls = await begin(server.port, [get_stream(f"/{location.decode()}")] * readers)
    await fetch(server.port, request("POST /release"))
    await finish(calls)
    cpu = (server.cpu_seconds() - started) * 1e6
    check_all(server, calls, [key] * readers, count)
    return cpu / (readers * count)


async def chats(server: Server, *, streams: int) -> float:
    """µs of CPU per chunk. LiteLLM writes chunks anew, so only their texts are compared."""
    keys = new_keys(streams)
    calls, cpu = await timed(server, [chat_request(key) for key in keys])
    for call, key in zip(calls, keys, strict=True):
        (*chunks, done), (*sent, end) = call.data(), texts(key, EVENTS)
        check(server, [*deltas(chunks), done], [*deltas(sent), end])
    return cpu / (streams * EVENTS)


def chat_request(key: int) -> bytes:
    prompt = {"role": "user", "content": f"{key} {EVENTS} {RATE}"}
    body = json.dumps({"model": "example", "stream": True, "messages": [prompt]})
    headers = "Content-Type: application/json", f"Authorization: Bearer {KEY}"
    return request("POST /v1/chat/completions", body, *headers)


def deltas(chunks) -> Iterator[str]:
    return filter(
        None, (json.loads(chunk)["choices"][0]["delta"].get("content") for chunk in chunks)
    )


@contextmanager
def midstream(upstream: Server) -> Iterator[Server]:
    with Serve("--upstream", f"http://127.0.0.1:{upstream.port}") as serve:
        yield Server("midstream", serve.port, (serve.process.pid,))


@contextmanager
def nginx(upstream: Server) -> Iterator[Server]:
    directives = NGINX_PROXY.format(upstream=f"http://127.0.0.1:{upstream.port}")
    connections = servers.most_connections()
    with (
        tempfile.TemporaryDirectory() as directory,
        running_nginx(directory, directives, connections=connections) as (port, process),
    ):
        yield Server("nginx as a proxy without a log", port, (process.pid,))


@contextmanager
def litellm(upstream: Server) -> Iterator[Server]:
    base = f"http://127.0.0.1:{upstream.port}/v1"
    model = {"model": "openai/example", "api_base": base, "api_key": KEY}
    settings = {
        "model_list": [{"model_name": "example", "litellm_params": model}],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False},
    }
    version = next(LITELLM.glob("lib/*/site-packages/litellm-*.dist-info")).stem.partition("-")[2]
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.yaml").write_text(json.dumps(settings))
        command = [LITELLM / "bin/litellm", "--config", "config.yaml"]
        command += ["--host", "127.0.0.1", "--port", port]
        environment = {"PATH": os.environ["PATH"], "HOME": directory, **OFFLINE}
        with (
            Path(directory, "log").open("wb") as log,
            running(command, port, cwd=directory, env=environment, stdout=log, stderr=log) as proxy,
        ):
            yield Server(f"LiteLLM {version}", port, (proxy.pid,))
