"""The events of an answer: one vocabulary for every provider."""

from typing import TypeAlias

from msgspec import Struct

from midstream.llm._message import InferenceMetadata


class ResponseCreated(Struct, frozen=True, gc=False):
    """The answer has begun. `id` is empty if the provider gave none."""

    id: str


class OutputTextDelta(Struct, frozen=True, gc=False):
    """The next piece of a choice's text."""

    delta: str
    choice: int = 0


class ReasoningDelta(Struct, frozen=True, gc=False):
    """The next piece of a choice's reasoning, or of its summary."""

    delta: str
    choice: int = 0


class RefusalDelta(Struct, frozen=True, gc=False):
    """The next piece of a choice's refusal."""

    delta: str
    choice: int = 0


class FunctionCallStarted(Struct, frozen=True, gc=False):
    """A tool call has begun. `call` is its position in its message's `tool_calls`."""

    id: str
    name: str
    call: int = 0
    choice: int = 0
    namespace: str = ""


class FunctionCallArgumentsDelta(Struct, frozen=True, gc=False):
    """The next piece of a tool call's arguments."""

    delta: str
    call: int = 0
    choice: int = 0


class FunctionCallArgumentsDone(Struct, frozen=True, gc=False):
    """A tool call can be run. `arguments` is whole JSON or empty, and replaces the deltas."""

    arguments: str
    call: int = 0
    choice: int = 0


class ResponseCompleted(Struct, frozen=True, gc=False):
    """The stream is whole, and the model finished. `metadata` is that of the first choice."""

    metadata: InferenceMetadata


class ResponseIncomplete(Struct, frozen=True, gc=False):
    """The stream is whole, but the model was stopped: `metadata.stop_reason` says by what."""

    metadata: InferenceMetadata


class ResponseFailed(Struct, frozen=True, gc=False):
    """The provider ended the response as failed or cancelled."""

    message: str


class ResponseError(Struct, frozen=True, gc=False):
    """The provider reported an error in the stream."""

    message: str


class OtherResponseEvent(Struct, frozen=True, gc=False):
    """A payload that holds something the other events do not: citations, hosted tools and so on.

    `data` is the whole payload as it was sent, and `type` its `type` member if it has one. Any text
    or tool call in it is also given as the usual events.
    """

    data: str = ""
    type: str | None = None


ResponsesEvent: TypeAlias = (
    ResponseCreated
    | OutputTextDelta
    | ReasoningDelta
    | RefusalDelta
    | FunctionCallStarted
    | FunctionCallArgumentsDelta
    | FunctionCallArgumentsDone
    | ResponseCompleted
    | ResponseIncomplete
    | ResponseFailed
    | ResponseError
    | OtherResponseEvent
)
Events: TypeAlias = list[ResponsesEvent]

# The first of these is an answer's first token.
CONTENT_EVENTS = (
    OutputTextDelta,
    ReasoningDelta,
    RefusalDelta,
    FunctionCallStarted,
    FunctionCallArgumentsDelta,
)
