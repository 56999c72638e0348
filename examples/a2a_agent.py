"""An agent on the official a2a-sdk whose streams can be resumed. It counts, slowly.

pip install "a2a-sdk[http-server]" uvicorn
python examples/a2a_agent.py [PORT]
"""

import asyncio
import sys

import uvicorn
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from starlette.applications import Starlette

from midstream.asgi import ResumableAgent
from midstream.hub import Hub


class Counter(AgentExecutor):
    async def execute(self, context, event_queue):
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        for number in range(1, 11):
            await updater.add_artifact([Part(text=f"{number} ")], "count", append=number > 1)
            await asyncio.sleep(0.05)
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def create_app(url):
    card = AgentCard(
        name="Counter",
        description="Counts to ten.",
        version="1.0.0",
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
        ],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="count", name="Count", description="Counts.", tags=["numbers"])],
    )
    handler = DefaultRequestHandler(Counter(), InMemoryTaskStore(), card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
    return ResumableAgent(app, Hub("memory://"))  # The one line that midstream adds.


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 9999
    uvicorn.run(create_app(f"http://127.0.0.1:{port}/"), host="127.0.0.1", port=port)
