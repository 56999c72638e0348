"""A2A beside the official SDK: formatting, reading, and what `ResumableAgent` adds to an agent."""

import asyncio
import json
import sys
import tempfile
import uuid
from contextlib import contextmanager
from functools import partial

import httpx2
import uvicorn
from a2a import types as sdk
from a2a.server.tasks import InMemoryTaskStore
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import json_utils
from a2a.utils.proto_utils import parse_lenient
from google.protobuf.json_format import MessageToDict
from jsonrpc.jsonrpc2 import JSONRPC20Response
from sse_starlette import ServerSentEvent

from benchmarks.harness import Contender, at_most_more, compare, cost
from benchmarks.load.latency import awake
from benchmarks.load.lineup import Lineup
from benchmarks.load.servers import Server
from midstream import a2a
from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from midstream.sse import decode
from tests.support.agents import Desk, agent_app
from tests.support.servers import free_port, running

TASK, CONTEXT = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))
TEXTS = {"tokens": " token", "paragraphs": "Une phrase, déjà écrite. " * 40}
VARIANTS = {"bare": "bare", "memory": "memory://", "SQLite": "sqlite:///FOLDER/hub.db"}
LOADS = [(10, 1, 200), (20, 20, 100), (100, 1, 10)]  # tasks, how many at once, chunks in each


def format_ours(text, count):
    frames = []
    for seq in range(count):
        artifact = a2a.Artifact("answer", [a2a.Part(text)])
        update = a2a.ArtifactUpdate(TASK, artifact, CONTEXT, append=seq > 0)
        response = a2a.SuccessResponse(1, a2a.StreamResponse(artifact_update=update))
        frames.append(a2a.format_response_as_sse(response, seq).encode())
    return frames


def format_sdk(text, count):
    """What the SDK's JSON-RPC route does for each event."""
    frames = []
    for seq in range(count):
        artifact = sdk.Artifact(artifact_id="answer", parts=[sdk.Part(text=text)])
        update = sdk.TaskArtifactUpdateEvent(
            task_id=TASK, artifact=artifact, context_id=CONTEXT, append=seq > 0
        )
        result = MessageToDict(sdk.StreamResponse(artifact_update=update))
        data = json_utils.dumps(JSONRPC20Response(result=result, _id=1).data)
        frames.append(ServerSentEvent(data, id=str(seq)).encode())
    return frames


def contents(frames):
    return [(event.id, json.loads(event.data)) for event in decode(frames)]


def read_ours(frames):
    reader = a2a.Reader()
    for frame in frames:
        reader.push(frame)
    return reader.task.text


def read_sdk(payloads):
    """The SDK's parsing and merging. Its framing is left out, in its favour."""
    task = sdk.Task()
    for payload in payloads:
        event = parse_lenient(json.loads(payload)["result"], sdk.StreamResponse())
        append_artifact_to_task(task, event.artifact_update)
    return "".join(part.text for part in task.artifacts[0].parts)


def wire_rows(options, case, text):
    count = options.size(5000)
    ours = Contender("midstream", lambda: format_ours(text, count), contents)
    peer = Contender("a2a-sdk", lambda: format_sdk(text, count), contents)
    yield compare(options, "A2A format", case, ours, [peer], amount=count, goal=10)

    frames = format_sdk(text, count)
    payloads = [event.data for event in decode(frames)]
    ours = Contender("midstream", lambda: read_ours(frames))
    peer = Contender("a2a-sdk", lambda: read_sdk(payloads))
    yield compare(options, "A2A read", case, ours, [peer], amount=count, goal=2)


def serve(port, variant):
    """A stock agent under uvicorn."""
    with tempfile.TemporaryDirectory() as folder:
        app = agent_app(Desk(folder), task_store=InMemoryTaskStore())
        if variant != "bare":
            app = ResumableAgent(app, Hub(variant.replace("FOLDER", folder)))
        uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")


async def run_task(http, chunks):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": str(chunks)}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}
    response = await http.post("/rpc", json={**call, "params": {"message": message}})
    if response.content.count(b"data: ") != chunks + 3:
        raise AssertionError("the task's events did not all arrive")


async def ms_per_task(server, *, batches, at_once, chunks):
    url, headers = f"http://127.0.0.1:{server.port}", {"A2A-Version": "1.0"}
    async with httpx2.AsyncClient(base_url=url, headers=headers, timeout=60) as http:
        started = server.cpu_seconds()
        for _ in range(batches):
            await asyncio.gather(*(run_task(http, chunks) for _ in range(at_once)))
        return (server.cpu_seconds() - started) * 1000 / (batches * at_once)


@contextmanager
def agent(name):
    port = free_port()
    with running([sys.executable, "-m", "benchmarks.agents", port, VARIANTS[name]], port) as child:
        yield Server(name, port, (child.pid,))


def overhead_rows(options):
    unit, goal = "ms CPU/task", at_most_more(15)
    with Lineup({name: partial(agent, name) for name in VARIANTS}) as lineup:
        for tasks, at_once, chunks in LOADS:
            batches = max(1, options.size(tasks) // at_once)
            workload = partial(ms_per_task, batches=batches, at_once=at_once, chunks=chunks)
            cpu = lineup.race(options.rounds, workload, run=awake)
            bare = cpu.pop("bare")
            for store, ours in cpu.items():
                case = f"{store}, {chunks} chunks a task, {at_once} at once"
                yield cost("ResumableAgent", case, ours, unit, "the bare agent", bare, goal)


def run(options):
    for case, text in TEXTS.items():
        yield from wire_rows(options, case, text)
    yield from overhead_rows(options)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
