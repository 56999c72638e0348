"""The plain deltas that make up most of any stream, for msgspec to decode without making dicts.

A payload that does not fit its shape is read as a dict, by rules that give the same for one that
does. So a member is only named here to be read, or to make a payload that has it a misfit.
"""

from typing import Any, Literal, TypedDict

from msgspec import Raw, Struct
from msgspec.json import Decoder


class ChatFunction(Struct, gc=False, forbid_unknown_fields=True):
    name: str | None = None
    arguments: str | None = None


class ChatCall(Struct, gc=False, forbid_unknown_fields=True):
    function: ChatFunction
    index: int | None = None
    id: str | None = None
    type: Any = None


class ChatDelta(Struct, gc=False, forbid_unknown_fields=True):
    content: str | None = None
    role: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Any = None
    tool_calls: tuple[ChatCall, ...] | None = None
    refusal: Literal[""] | None = None
    function_call: None = None
    channel: Any = None
    token_id: Any = None
    index: Any = None


class NoLogprobs(Struct, gc=False, forbid_unknown_fields=True):
    content: None = None
    refusal: None = None


class ChatChoice(Struct, gc=False):
    delta: ChatDelta
    index: int = 0
    logprobs: NoLogprobs | None = None
    finish_reason: Literal[""] | None = None
    usage: None = None
    error: None = None


class NoFailure(Struct, gc=False):
    status_code: Literal[0] = 0


class ChatChunk(Struct, gc=False):
    choices: tuple[ChatChoice]
    usage: dict[str, Any] | None = None
    error: None = None
    error_msg: None = None
    base_resp: NoFailure | None = None
    x_groq: None = None
    citations: Raw = Raw()


class ResponsesDelta(Struct, gc=False):
    type: str
    delta: str | None = None
    output_index: int | None = None
    item_id: str = ""
    logprobs: tuple[()] | None = None


class ResponseSummary(TypedDict, total=False):
    """What is read of a response. The rest repeats the request, and can be most of the stream."""

    id: Any
    model: Any
    status: Any
    incomplete_details: Any
    output: Any
    usage: Any
    error: Any


class ResponseLandmark(TypedDict, total=False):
    type: Any
    response: ResponseSummary
    error: Any


class BlockContent(Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class BlockDelta(Struct, gc=False):
    type: str
    index: int | None = None
    delta: BlockContent | None = None
    error: None = None


class StepText(Struct, gc=False, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class StepDelta(Struct, gc=False):
    event_type: Literal["step.delta"]
    index: int
    delta: StepText
    metadata: None = None


class GeminiText(Struct, gc=False, forbid_unknown_fields=True):
    text: str
    thought: bool = False


class GeminiContent(Struct, gc=False):
    parts: tuple[GeminiText]


class GeminiCandidate(Struct, gc=False, forbid_unknown_fields=True):
    content: GeminiContent
    index: int = 0


class GeminiChunk(Struct, gc=False, rename="camel"):
    candidates: tuple[GeminiCandidate]
    response_id: str | None = None
    model_version: str | None = None
    prompt_feedback: None = None
    error: None = None
    choices: None = None


class CountedGeminiChunk(GeminiChunk, rename="camel"):
    """The counts come in every chunk, and take as long to decode as all the rest."""

    usage_metadata: dict[str, Any] | None = None


decode_chat_chunk = Decoder(ChatChunk).decode
decode_responses_delta = Decoder(ResponsesDelta).decode
decode_response_landmark = Decoder(ResponseLandmark).decode
decode_block_delta = Decoder(BlockDelta).decode
decode_step_delta = Decoder(StepDelta).decode
decode_gemini_chunk = Decoder(GeminiChunk).decode
decode_counted_gemini_chunk = Decoder(CountedGeminiChunk).decode
