"""Where answers come from: an OpenAI-compatible server at `UPSTREAM`, or else a sample."""

import asyncio
import codecs
import os
import re
from collections.abc import AsyncGenerator, AsyncIterable
from urllib.parse import urlsplit

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionChunk

UPSTREAM = os.environ.get("UPSTREAM", "").rstrip("/")
MODEL = os.environ.get("MODEL") or "default"

client = AsyncOpenAI(
    base_url=UPSTREAM if urlsplit(UPSTREAM).path else f"{UPSTREAM}/v1",
    api_key=os.environ.get("UPSTREAM_KEY") or "none",
)

# What servers give as the finish reason when a token limit, a filter or a failure ends an answer.
CUT_SHORT = {
    *("length", "max_tokens", "model_length"),
    *("content_filter", "refusal", "sensitive"),
    *("error", "abort", "network_error", "insufficient_system_resource"),
}

SAMPLE = """\
This is a sample answer, and it is slow so that you have time to try to break it.

Reload the page. The words that you have read come back at once, and the rest follows live. Open \
this address in a second window, and both show the same answer. Start a new chat and come back, \
and it will have gone on without you.

Press Stop in any window, and the answer ends in all of them and is saved as far as it got. Or \
close the tab, and it will be here, whole, when you return.

To talk to a real model, start this app again with UPSTREAM set to its server's address."""


async def generate(turns: list[dict]) -> AsyncGenerator[str]:
    """The pieces of the answer to the last turn's question."""
    if not UPSTREAM:
        for word in re.findall(r"\s*\S+", SAMPLE):
            await asyncio.sleep(0.15)
            yield word
        return

    messages = []
    for turn in turns[:-1]:
        if turn["answer"]:
            messages.append({"role": "user", "content": turn["question"]})
            messages.append({"role": "assistant", "content": turn["answer"]})
    messages.append({"role": "user", "content": turns[-1]["question"]})

    chunks = await client.chat.completions.create(model=MODEL, messages=messages, stream=True)
    async with chunks:
        async for chunk in whole_or_error(chunks):
            for choice in chunk.choices or []:
                if choice.delta and choice.delta.content:
                    yield choice.delta.content


async def whole_or_error(chunks: AsyncIterable[ChatCompletionChunk]):
    """The chunks, with a refusal as their text, and then an error if the model did not finish."""
    reason = None
    # JSON lets an emoji be split between two chunks. This holds its first half back for the second.
    join = codecs.getincrementaldecoder("utf-16-le")("replace").decode
    async for chunk in chunks:
        for choice in chunk.choices or []:
            if choice.delta and choice.delta.refusal:
                choice.delta.content = (choice.delta.content or "") + choice.delta.refusal
                choice.delta.refusal, reason = None, "refusal"
            if choice.delta and (text := choice.delta.content):
                choice.delta.content = join(text.encode("utf-16-le", "surrogatepass"))
            if reason not in CUT_SHORT:
                reason = choice.finish_reason or reason
        yield chunk
    if reason is None:  # The SDK takes an answer that breaks off cleanly for a whole one.
        raise RuntimeError("The model's answer stopped before its end.")
    if reason in CUT_SHORT:
        raise RuntimeError(f"The model did not finish: {reason}.")
