"""Parse one Responses payload by itself."""

from midstream.errors import MidstreamError
from midstream.llm import _responses
from midstream.llm._dialect import reports_error
from midstream.llm._values import Json, as_integer, as_label, as_object
from midstream.llm.events import (
    Events,
    FunctionCallArgumentsDelta,
    FunctionCallArgumentsDone,
    FunctionCallStarted,
    OtherResponseEvent,
    OutputTextDelta,
    ReasoningDelta,
    RefusalDelta,
    ResponseCreated,
    ResponseError,
    ResponsesEvent,
)
from midstream.sse.payloads import (
    DECODING_ERRORS,
    error_message,
    is_json,
    load_json,
    mend_text,
    to_payload,
)

_TEXT_EVENTS: dict[str, type[OutputTextDelta | RefusalDelta | ReasoningDelta]] = {
    _responses.TEXT_DELTA: OutputTextDelta,
    _responses.REFUSAL_DELTA: RefusalDelta,
    **dict.fromkeys(_responses.REASONING_DELTAS, ReasoningDelta),
}


def parse_responses_event(data: str | bytes) -> ResponsesEvent:
    """Parse the data of one Responses event. What is unknown or malformed is `OtherResponseEvent`.

    One payload cannot tell how many calls came before it, so `call` is its `output_index` here.
    """
    payload = to_payload(data)
    kind = ""
    try:
        value = load_json(payload)
        kind = as_label(as_object(value).get("type"))
        if (event := _modelled(kind, value)) is not None:
            return event
        if reports_error(value):
            return ResponseError(error_message(payload))
    except (MidstreamError, *DECODING_ERRORS):
        pass
    text = data if isinstance(data, str) else payload.decode(errors="replace")
    return OtherResponseEvent(text, kind or None)


def _modelled(kind: str, event: Json) -> ResponsesEvent | None:
    if not kind:
        return None
    delta = event.get("delta")
    if kind in _TEXT_EVENTS and type(delta) is str:
        return _TEXT_EVENTS[kind](mend_text(delta))
    call = as_integer(event.get("output_index")) or 0
    if kind == _responses.ARGUMENTS_DELTA and type(delta) is str:
        return FunctionCallArgumentsDelta(mend_text(delta), call)
    if kind == _responses.ARGUMENTS_DONE and type(event.get("arguments")) is str:
        arguments = mend_text(event["arguments"])
        is_whole = not arguments or is_json(arguments)
        return FunctionCallArgumentsDone(arguments, call) if is_whole else None
    item = as_object(event.get("item"))
    if kind == _responses.ITEM_ADDED and item.get("type") == "function_call":
        call_id, name = as_label(item.get("call_id")), as_label(item.get("name"))
        return FunctionCallStarted(call_id, name, call, namespace=as_label(item.get("namespace")))
    if kind == _responses.CREATED:
        return ResponseCreated(as_label(as_object(event.get("response")).get("id")))
    if kind in _responses.ENDINGS:
        events: Events = []
        answer = _responses.Responses()
        answer.read_ending(event, events)
        answer.conclude(events)
        return events[-1]
    return None
