"""An answer as users see it."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, to_builtins

from midstream.errors import InvalidPayload
from midstream.extras import needs_extra
from midstream.sse.payloads import quote


class StopReason(StrEnum):
    """Why the model stopped, in the same words for every provider."""

    STOP = "stop"
    LENGTH = "length"
    TOOL_USE = "tool_use"
    CONTENT_FILTER = "content_filter"
    ERROR = "error"
    OTHER = "other"


class InferenceMetadata(Struct, frozen=True):
    """What the provider said about an answer. A field is `None` if it was not sent.

    `provider_stop_reason` and the token counts are as sent, so what a count includes depends on
    the dialect. For Responses, `provider_stop_reason` is the response's status.
    """

    response_id: str | None = None
    response_model: str | None = None
    stop_reason: StopReason | None = None
    provider_stop_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    reasoning_tokens: int | None = None


class ToolCall(Struct, frozen=True):
    """A call of one of the caller's own functions.

    `id` and `namespace` are empty if the provider gave none. `arguments` is the JSON text that the
    model wrote. `done` says that the call can be run: it has a name, and its arguments are whole
    JSON or empty. It is false while more may come, and stays so for a call that was cut off, is
    broken, or was withdrawn by the provider.
    """

    id: str
    name: str
    arguments: str
    done: bool = True
    namespace: str = ""

    def partial_arguments(self) -> Any:
        """Parse as much of the arguments as there is, a string that is still open included.

        Needs the `partial` extra. Raises `InvalidPayload` if they are not the start of any JSON.
        """
        with needs_extra("partial"):
            from jiter import from_json

        text = self.arguments.strip() and self.arguments.encode()
        try:
            return from_json(text or b"{}", partial_mode="trailing-strings")
        except ValueError as error:
            raise InvalidPayload(
                f"a tool call's arguments are not JSON ({error}): {quote(self.arguments.encode())}"
            ) from None


class CarryOver(Struct, frozen=True):
    """A piece of the answer that the provider wants back, unchanged, on the next turn.

    `data` is the block, item or part in the provider's own form. It came after `text_offset`
    characters of the message's text and `call_offset` of its tool calls. If `on_call` is true it
    holds further members of the tool call at `call_offset`, such as a thought signature.
    """

    data: dict[str, Any]
    text_offset: int = 0
    call_offset: int = 0
    on_call: bool = False


class Message(Struct, frozen=True):
    """One choice of an answer, as it stood when it was asked for.

    `error` is the provider's message if it reported one. `carry_over` holds thinking signatures,
    encrypted reasoning and the like, in order. `usage` is the provider's whole usage object, and
    `choice` its index for this choice. `turn` is what `to_turn` returns a copy of.
    """

    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: list[ToolCall] = []
    metadata: InferenceMetadata = InferenceMetadata()
    error: str | None = None
    carry_over: list[CarryOver] = []
    usage: dict[str, Any] = {}
    choice: int = 0
    turn: list[dict[str, Any]] = []

    def to_turn(self) -> list[dict[str, Any]]:
        """The JSON objects to append to the next request, in the dialect's own form.

        That is one assistant message for `chat` and `anthropic`, one `model` content for `gemini`,
        the finished output items for `responses`, and the steps for `interactions`.
        """
        turn: list[dict[str, Any]] = to_builtins(self.turn)
        return turn
