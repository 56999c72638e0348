"""Read the JSON in an event's data, and find the words of an error in it."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from midstream.errors import InvalidPayload, InvalidUtf8, MidstreamError

DONE = b"[DONE]"
DECODING_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)
QUOTED_BYTES = 300

_decode_json = msgspec.json.Decoder().decode


def quote(data: bytes) -> str:
    """The start of `data`, safe to put in a message, a log or a terminal."""
    text = data[:QUOTED_BYTES].strip().decode(errors="replace")
    return repr(text) + ("..." if len(data) > QUOTED_BYTES else "")


def to_payload(data: str | bytes) -> bytes:
    """An event's data as bytes, a lone surrogate becoming its JSON escape."""
    return data.encode(errors="backslashreplace") if isinstance(data, str) else bytes(data)


def load_json(payload: bytes, decode: Callable[[bytes], Any] = _decode_json) -> Any:
    """Parse JSON as servers write it, with the `NaN`s and lone surrogates that msgspec refuses.

    `decode` is tried first. It may save time by leaving out members that will not be read.
    """
    try:
        return decode(payload)
    except DECODING_ERRORS:
        pass
    try:
        return json.loads(payload.decode(), strict=False)
    except UnicodeDecodeError:
        raise InvalidUtf8(f"an event's data is not valid UTF-8: {quote(payload)}") from None
    except RecursionError:
        raise InvalidPayload(f"an event's data is nested too deeply: {quote(payload)}") from None
    except ValueError as error:
        raise InvalidPayload(f"an event's data is not JSON ({error}): {quote(payload)}") from None


def explain_refusal(payload: bytes, error: Exception) -> MidstreamError:
    """The error to raise for a payload on which decoding raised `error`."""
    if isinstance(error, MidstreamError):
        return error
    try:
        load_json(payload)
    except MidstreamError as cause:
        return cause
    return InvalidPayload(f"an event's data has the wrong shape ({error}): {quote(payload)}")


def error_message(payload: bytes) -> str:
    """The producer's own words in a payload that reports an error, or else a quote of it."""
    value = json_or_none(payload)
    if value is None:
        return payload.decode(errors="replace").strip() or "the stream reported an error"
    return find_message(value) or f"the stream reported an error: {quote(payload)}"


def find_message(value: Any) -> str | None:
    """The text of a parsed error, in whichever of the usual wrappers it comes."""
    candidates = [value]
    for candidate in candidates:
        if isinstance(candidate, str) and candidate:
            return candidate.encode(errors="replace").decode()
        if isinstance(candidate, list):
            candidates += candidate[:1]
        elif isinstance(candidate, dict):
            error = candidate.get("error")
            # Beside a `message`, a string under `error` is only a code or a status line.
            if isinstance(error, dict):
                candidates.append(error.get("message"))
            candidates += map(candidate.get, ("message", "error", "detail", "msg", "errors"))
    return None


def is_error(value: Any) -> bool:
    """Whether parsed JSON that is nothing else has the look of an error."""
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and bool(
        value.get("error")
        or value.get("errors")
        or value.get("detail")
        or isinstance(value.get("message"), str)
    )


def is_whole(payload: bytes) -> bool:
    """Whether a payload that nothing follows shows by itself that it was not cut."""
    return payload.strip() == DONE or isinstance(json_or_none(payload), dict | list)


def json_or_none(payload: bytes) -> Any:
    try:
        return load_json(payload)
    except MidstreamError:
        return None
