"""Parse one Chat Completions payload by itself."""

from typing import TypeAlias

from msgspec import Struct

from midstream.errors import StreamFailed
from midstream.llm._chat import Chat
from midstream.llm._shapes import decode_chat_chunk
from midstream.llm._values import find_count
from midstream.sse.payloads import DECODING_ERRORS, DONE, explain_refusal, to_payload


class UsageChunk(Struct, frozen=True, gc=False):
    """The request's input and output tokens. A count that the chunk lacks is 0."""

    input: int
    output: int


class ContentChunk(Struct, frozen=True, gc=False):
    """The next piece of text, and the usage if the same chunk held that too."""

    text: str
    usage: UsageChunk | None = None


class StreamDone(Struct, frozen=True, gc=False):
    """The `[DONE]` that ends the stream."""


StreamDelta: TypeAlias = ContentChunk | UsageChunk | StreamDone


def parse_chat_line(data: str | bytes) -> StreamDelta | None:
    """Parse the data of one Chat Completions event; `None` if it has no text, usage or end.

    The text is that of the chunk's first choice. Raises `InvalidPayload` for malformed JSON and
    `StreamFailed` for an error payload. Use `Reader` for tool calls, reasoning and the rest.
    """
    payload = to_payload(data).strip()
    try:
        chunk = decode_chat_chunk(payload)
    except DECODING_ERRORS:
        return _parse_any(payload)
    text = chunk.choices[0].delta.content
    return ContentChunk(text) if text and not chunk.usage else _parse_any(payload)


def _parse_any(payload: bytes) -> StreamDelta | None:
    if not payload:
        return None
    if payload == DONE:
        return StreamDone()
    chat = Chat()
    try:
        chat.read(payload, [])
    except DECODING_ERRORS as error:
        raise explain_refusal(payload, error) from None
    if chat.error is not None:
        raise StreamFailed(chat.error)
    chat.flush([])
    usage = None
    if chat.usage:
        input_tokens, output_tokens = (find_count(chat.usage, where) for where in chat.counts[:2])
        if input_tokens is not None or output_tokens is not None:
            usage = UsageChunk(input_tokens or 0, output_tokens or 0)
    text = chat.in_order()[0].text.text()
    return ContentChunk(text, usage) if text else usage
