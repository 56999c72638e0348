"""Read one case with an official Python SDK, and say what its caller saw."""

import ssl

import anthropic
import openai
from google import genai

from tests.support.models import MESSAGES

QUESTION = {"model": "mock", "stream": True}
# Google's SDK would load every certificate several times for each client.
NO_TLS = dict.fromkeys(["verify", "ssl"], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def _openai(url, http):
    return openai.OpenAI(base_url=url, api_key="key", http_client=http, max_retries=0)


def _google(url, http):
    options = {"base_url": url, "httpx_client": http}
    options |= {"client_args": dict(NO_TLS), "async_client_args": dict(NO_TLS)}
    return genai.Client(api_key="key", http_options=options)


def _chat(url, http, seen):
    for chunk in _openai(url, http).chat.completions.create(messages=MESSAGES, **QUESTION):
        seen["text"] += "".join(choice.delta.content or "" for choice in chunk.choices)


def _responses(url, http, seen):
    for event in _openai(url, http).responses.create(input=MESSAGES, **QUESTION):
        if event.type == "response.output_text.delta":
            seen["text"] += event.delta


def _agent_session(url, http, seen):
    for event in _openai(url, http).beta.agents.sessions.events.stream("sess_1"):
        if event.type == "agent.session.turn.output_text.delta":
            seen["text"] += event.delta
        elif event.type == "error":
            seen["reported"].append(["`error` event", event.error.message])


def _anthropic(url, http, seen):
    sdk = anthropic.Anthropic(base_url=url, api_key="key", http_client=http, max_retries=0)
    for event in sdk.messages.create(messages=MESSAGES, max_tokens=100, **QUESTION):
        if event.type == "content_block_delta":
            seen["text"] += event.delta.text


def _gemini(url, http, seen):
    with _google(url, http) as sdk:
        for chunk in sdk.models.generate_content_stream(model="mock", contents="Hello"):
            seen["text"] += chunk.text


def _interactions(url, http, seen):
    with _google(url, http) as sdk:
        for event in sdk.interactions.create(input="Hello", **QUESTION):
            if event.event_type == "step.delta":
                seen["text"] += event.delta.text
            elif event.event_type == "error":
                seen["reported"].append(["`error` event", event.error.message])


READERS = {
    "chat": _chat,
    "responses": _responses,
    "agent-session": _agent_session,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "interactions": _interactions,
}


def read(api, url, http):
    """The text, and how and in what words each error was reported."""
    seen = {"text": "", "reported": []}
    try:
        READERS[api](url, http, seen)
    except Exception as error:
        seen["reported"].append([f"`{type(error).__name__}`", str(error)])
    return seen
