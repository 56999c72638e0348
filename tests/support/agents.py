"""A stock a2a-sdk agent that does what each message tells it, and the SDK's client for it.

The agent keeps its tasks in a folder, so that workers and restarts share them. As a program:

    python -m tests.support.agents FOLDER PORT HUB_URL
"""

import asyncio
import hashlib
import secrets
import sys
from pathlib import Path

import uvicorn
from a2a.auth.user import User
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor, SimpleRequestContextBuilder
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import (
    DefaultServerCallContextBuilder,
    create_agent_card_routes,
    create_jsonrpc_routes,
    create_rest_routes,
)
from a2a.server.tasks import TaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part, Task
from starlette.applications import Starlette

from tests.support.waiting import eventually

BINDINGS = ["1.0-jsonrpc", "1.0-rest", "0.3-jsonrpc", "0.3-rest"]


class Gate:
    """A step of a script, at which the agent waits until `open` is called."""

    def __init__(self, path):
        self.open = path.touch
        self._name = path.name

    def __str__(self):
        return self._name


class Desk:
    """The folder through which a test and its agents, in any process, see each other."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._runs = self.folder / "runs"
        self._runs.touch()

    @property
    def runs(self):
        """The script of every turn that an agent has begun."""
        return self._runs.read_text().splitlines()

    def note_run(self, script):
        with self._runs.open("a") as runs:
            runs.write(script + "\n")

    def new_gate(self):
        return Gate(self.folder / f"gate{secrets.token_hex(4)}")

    async def pass_gate(self, name):
        await eventually((self.folder / name).exists, timeout=100)


class ScriptedExecutor(AgentExecutor):
    """Takes the words of a message as steps, and completes the task unless one ends the turn.

    A number N: N chunks, which count on from the task's earlier ones. `note`: a status message.
    `gate...`: wait for that gate. `ask`, `raise`, `stop` and `reply` end the turn.
    """

    def __init__(self, desk):
        self._desk = desk

    async def execute(self, context, event_queue):
        script = context.get_user_input()
        self._desk.note_run(script)
        if script == "reply":
            await event_queue.enqueue_event(new_text_message("a plain reply"))
            return
        task = context.current_task
        if task is None:
            task = new_task_from_user_message(context.message)
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        count = sum(len(artifact.parts) for artifact in task.artifacts)
        for index, step in enumerate(script.split()):
            if step.isdigit():
                for number in range(count, count + int(step)):
                    part = Part(text=f"{number} é😀\u2028")
                    await updater.add_artifact([part], "answer", append=number > 0)
                    await asyncio.sleep(0)
                count += int(step)
            elif step == "note":
                await updater.start_work(updater.new_agent_message([Part(text=f"note {index}")]))
            elif step.startswith("gate"):
                await self._desk.pass_gate(step)
            elif step == "ask":
                await updater.requires_input()
                return
            elif step == "raise":
                raise RuntimeError("the agent broke")
            elif step == "stop":
                return
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class FolderTaskStore(TaskStore):
    """Shows a task only to the tenant and user who made it."""

    def __init__(self, folder):
        self._folder = folder

    def _path(self, task_id, context):
        key = repr((context.tenant, context.user.user_name, task_id))
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    async def save(self, task, context):
        path = self._path(task.id, context)
        draft = path.with_suffix(".draft")
        draft.write_bytes(task.SerializeToString())
        draft.replace(path)

    async def get(self, task_id, context):
        path = self._path(task_id, context)
        return Task.FromString(path.read_bytes()) if path.exists() else None

    async def list(self, params, context):
        raise NotImplementedError

    async def delete(self, task_id, context):
        self._path(task_id, context).unlink()


class NamedUser(User):
    is_authenticated = True
    user_name = ""

    def __init__(self, name):
        self.user_name = name


class BearerIsUser(DefaultServerCallContextBuilder):
    """`Bearer alice.1` and `Bearer alice.2` are two tokens of one user."""

    def build_user(self, request):
        return NamedUser(request.headers.get("authorization", "").partition(".")[0])


class FixedId:
    def __init__(self, task_id):
        self._task_id = task_id

    def generate(self, context):
        return self._task_id


def agent_card(url, binding="1.0-jsonrpc", name="scripted"):
    version, _, transport = binding.partition("-")
    interface = AgentInterface(
        url=f"{url}/rpc" if transport == "jsonrpc" else f"{url}/rest",
        protocol_binding="JSONRPC" if transport == "jsonrpc" else "HTTP+JSON",
        protocol_version=version,
    )
    return AgentCard(
        name=name,
        description="Does what it is told.",
        version="1",
        supported_interfaces=[interface],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="obey", name="Obey", description="Obeys.", tags=["test"])],
    )


def agent_app(desk, *, name="scripted", task_id=None, task_store=None):
    """Serves JSON-RPC at /rpc and HTTP+JSON under /rest. `task_id` is given to every task."""
    card = agent_card("http://127.0.0.1", name=name)
    handler = DefaultRequestHandler(
        ScriptedExecutor(desk),
        task_store or FolderTaskStore(desk.folder),
        card,
        request_context_builder=SimpleRequestContextBuilder(
            task_id_generator=task_id and FixedId(task_id)
        ),
    )
    options = {"context_builder": BearerIsUser(), "enable_v0_3_compat": True}
    return Starlette(
        routes=[
            *create_agent_card_routes(card),
            *create_jsonrpc_routes(handler, "/rpc", **options),
            *create_rest_routes(handler, path_prefix="/rest", **options),
        ]
    )


def sdk_client(url, binding, http):
    config = ClientConfig(httpx_client=http, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"])
    return ClientFactory(config).create(agent_card(url, binding))


if __name__ == "__main__":
    from midstream.asgi import ResumableAgent
    from midstream.hub import Hub

    folder, port, hub_url = sys.argv[1:]
    app = ResumableAgent(agent_app(Desk(folder)), Hub(hub_url, lease=2))
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
