"""The example's app, with a pydantic-ai agent behind the AI SDK's protocol and behind AG-UI."""

from ag_ui.core import RunAgentInput
from fastapi import HTTPException, Request
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from pydantic_ai.ui.vercel_ai.request_types import RequestData

from ..app import app, start_turn
from ..history import Chat
from ..model import MODEL, client, whole_or_error


class CheckedResponse(OpenAIStreamedResponse):
    def validate_chunks(self):
        return whole_or_error(super().validate_chunks())


class CheckedModel(OpenAIChatModel):
    streamed_response_cls = CheckedResponse


agent = Agent(CheckedModel(MODEL, provider=OpenAIProvider(openai_client=client)))


@app.post("/chats/{id}/ai-sdk")
async def ask_from_use_chat(request: Request, chat: Chat, run: RequestData):
    question = text_in(last_question(run).parts)
    response = await VercelAIAdapter.dispatch_request(request, agent=agent)
    return await start_turn(request, chat, question, response)


@app.post("/chats/{id}/ag-ui")
async def ask_from_http_agent(request: Request, chat: Chat, run: RunAgentInput):
    question = text_in(last_question(run).content)
    response = await AGUIAdapter.dispatch_request(request, agent=agent)
    return await start_turn(request, chat, question, response)


def last_question(run: RequestData | RunAgentInput):
    for message in reversed(run.messages):
        if message.role == "user":
            return message
    raise HTTPException(422, "There is no question.")


def text_in(content: str | list) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.text for part in content if part.type == "text")
