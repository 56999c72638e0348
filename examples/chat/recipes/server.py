"""The example's app, with a pydantic-ai agent behind the AI SDK's protocol and behind AG-UI."""

from ag_ui.core import RunAgentInput
from fastapi import Request
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.ui.vercel_ai.request_types import RequestData

from ..app import app, start_turn
from ..history import Chat
from ..model import MODEL, client

agent = Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client)))


@app.post("/chats/{id}/ai-sdk")
async def ask_from_use_chat(request: Request, chat: Chat, run: RequestData):
    question = "".join(part.text for part in run.messages[-1].parts if part.type == "text")
    response = await VercelAIAdapter.dispatch_request(request, agent=agent)
    return await start_turn(request, chat, question, response)


@app.post("/chats/{id}/ag-ui")
async def ask_from_http_agent(request: Request, chat: Chat, run: RunAgentInput):
    response = await AGUIAdapter.dispatch_request(request, agent=agent)
    return await start_turn(request, chat, run.messages[-1].content, response)
