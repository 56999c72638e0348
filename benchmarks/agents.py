"""A2A beside the official SDK: formatting, reading, and what `ResumableAgent` adds to an agent."""

import asyncio
import json
import tempfile
import uuid

from a2a import types as sdk
from a2a.server.tasks import InMemoryTaskStore
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import json_utils
from a2a.utils.proto_utils import parse_lenient
from google.protobuf.json_format import MessageToDict
from jsonrpc.jsonrpc2 import JSONRPC20Response
from sse_starlette import ServerSentEvent

from benchmarks.harness import Contender, Row, best_times, compare
from midstream import a2a
from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from midstream.sse import decode
from tests.support.agents import Desk, agent_app

TASK, CONTEXT = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))
TEXTS = {"tokens": " token", "paragraphs": "Une phrase, déjà écrite. " * 40}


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


async def run_task(app, chunks):
    """Calls the app directly: a server's own work would make the middleware's share smaller."""
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": str(chunks)}]}
    call = {"method": "SendStreamingMessage", "params": {"message": message}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, **call}).encode()
    scope = {"type": "http", "method": "POST", "path": "/rpc", "query_string": b""}
    scope["headers"] = [(b"a2a-version", b"1.0"), (b"content-type", b"application/json")]
    requests = asyncio.Queue()
    requests.put_nowait({"type": "http.request", "body": body})
    received = []

    async def send(message):
        received.append(message.get("body", b""))

    await app(scope, requests.get, send)
    if b"".join(received).count(b"data: ") != chunks + 3:
        raise AssertionError("the task's events did not all arrive")


def overhead_row(options, desk, case, *, tasks, at_once, chunks):
    async def work(resumable):
        async with Hub("memory://") as hub:
            app = agent_app(desk, task_store=InMemoryTaskStore())
            app = ResumableAgent(app, hub) if resumable else app
            for _ in range(max(1, options.size(tasks) // at_once)):
                await asyncio.gather(*(run_task(app, chunks) for _ in range(at_once)))

    bare, wrapped = best_times(
        options, [lambda: asyncio.run(work(False)), lambda: asyncio.run(work(True))]
    )
    added = 100 * (wrapped / bare - 1)
    return Row("ResumableAgent", case, added, "% more CPU", goal=15, lower_is_better=True)


def run(options):
    for case, text in TEXTS.items():
        yield from wire_rows(options, case, text)
    with tempfile.TemporaryDirectory() as folder:
        for tasks, at_once, chunks in (10, 1, 200), (20, 20, 100), (100, 1, 10):
            case = f"{chunks} chunks a task, {at_once} at a time"
            yield overhead_row(
                options, Desk(folder), case, tasks=tasks, at_once=at_once, chunks=chunks
            )
