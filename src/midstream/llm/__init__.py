"""Read the stream of any model provider as typed events and a final message."""

from midstream.llm._chat_line import (
    ContentChunk,
    StreamDelta,
    StreamDone,
    UsageChunk,
    parse_chat_line,
)
from midstream.llm._message import CarryOver, InferenceMetadata, Message, StopReason, ToolCall
from midstream.llm._reader import DialectName, Reader
from midstream.llm._responses_event import parse_responses_event
from midstream.llm._streams import AsyncEventStream, EventStream, aread, read
from midstream.llm.events import (
    FunctionCallArgumentsDelta,
    FunctionCallArgumentsDone,
    FunctionCallStarted,
    OtherResponseEvent,
    OutputTextDelta,
    ReasoningDelta,
    RefusalDelta,
    ResponseCompleted,
    ResponseCreated,
    ResponseError,
    ResponseFailed,
    ResponseIncomplete,
    ResponsesEvent,
)

__all__ = [
    "AsyncEventStream",
    "CarryOver",
    "ContentChunk",
    "DialectName",
    "EventStream",
    "FunctionCallArgumentsDelta",
    "FunctionCallArgumentsDone",
    "FunctionCallStarted",
    "InferenceMetadata",
    "Message",
    "OtherResponseEvent",
    "OutputTextDelta",
    "Reader",
    "ReasoningDelta",
    "RefusalDelta",
    "ResponseCompleted",
    "ResponseCreated",
    "ResponseError",
    "ResponseFailed",
    "ResponseIncomplete",
    "ResponsesEvent",
    "StopReason",
    "StreamDelta",
    "StreamDone",
    "ToolCall",
    "UsageChunk",
    "aread",
    "parse_chat_line",
    "parse_responses_event",
    "read",
]
