"""`midstream serve` on its default store beside LiteLLM's proxy, before the same model server."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Options, Row
from benchmarks.load import servers
from benchmarks.load.client import request
from benchmarks.load.events import texts
from benchmarks.load.servers import Server
from benchmarks.load.workloads import check, new_keys, take_turns, timed
from tests.support.serve import Serve
from tests.support.servers import free_port, running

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


def run(options: Options) -> Iterator[Row]:
    if not LITELLM.exists():
        print(f"Leaving out the relay: `make bench` installs LiteLLM in {LITELLM}")
        return
    servers.most_connections()
    streams = options.size(200)
    with ExitStack() as stack:
        upstream = f"http://127.0.0.1:{stack.enter_context(servers.app('model')).port}"
        serve = stack.enter_context(Serve("--upstream", upstream))
        relay = Server("midstream", serve.port, (serve.process.pid,))
        proxy = stack.enter_context(litellm(upstream))
        take_turns(1, partial(chats, streams=1), [relay, proxy])  # both import on first use
        cpu = take_turns(1 if options.quick else 3, partial(chats, streams=streams), [relay, proxy])
        memory = [server.memory(peak=True) / 1e6 for server in (relay, proxy)]
    for case, (ours, theirs), unit, goal in (
        (f"{streams:,} streams at {RATE}/s", cpu, "µs CPU/event", 8),
        ("peak memory", memory, "MB", 5),
    ):
        yield Row("midstream serve", case, ours, unit, proxy.name, theirs, goal, True)


async def chats(server: Server, *, streams: int) -> float:
    """µs of CPU per chunk. LiteLLM writes chunks anew, so only their texts are compared."""
    keys = new_keys(streams)
    calls, cpu = await timed(server, [chat_request(key) for key in keys])
    for call, key in zip(calls, keys, strict=True):
        *chunks, done = call.data()
        check(server, [*deltas(chunks), done], [*deltas(texts(key, EVENTS)), "[DONE]"])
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
def litellm(upstream: str) -> Iterator[Server]:
    model = {"model": "openai/example", "api_base": f"{upstream}/v1", "api_key": KEY}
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
