"""Read the JSON in an event's data, mend the frames around it, and word what is wrong."""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any, Final, TypeGuard

import msgspec

from midstream.errors import EventTooLarge, InvalidPayload, InvalidUtf8, MidstreamError

DONE: Final = b"[DONE]"
DECODING_ERRORS: Final = (ValueError, RecursionError, msgspec.MsgspecError)
QUOTED_BYTES: Final = 300
# How much of a body `explain_body` has a use for.
EXPLAINED_BYTES: Final = 16 * 1024
# Each line of a frame, and each object or array in JSON, takes many times its size once parsed.
MAX_EVENT_LINES: Final = 250_000
MAX_CONTAINERS: Final = 500_000
# A smaller payload cannot have that many.
LARGE_PAYLOAD_BYTES: Final = 2 * MAX_CONTAINERS

_MESSAGE_MEMBERS: Final = ("message", "error", "detail", "msg", "error_msg", "errors")

_decode_json: Final = msgspec.json.Decoder().decode
_validate_json: Final = msgspec.json.Decoder(msgspec.Raw).decode
_UP_TO_CONTAINER: Final = re.compile(rb'(?:[^"{[]++|"(?:[^"\\]++|\\.)*+")*+[{[]', re.DOTALL)

_STANDARD_LINE: Final = re.compile(rb"(?:data|event|id|retry|error):")
_INDENTED_LINE: Final = re.compile(rb"\s*+(data|event|id|retry|error)[ \t]*+:", re.IGNORECASE)
# After other text, a field is only believed if its value has the look of one. Text with a quote in
# it is more likely JSON that speaks of events, and a comment may hold an event on purpose.
_GLUED_LINE: Final = re.compile(
    rb"""(?: :[^"]*?[^"\s:] | (?!:)[^"]*? )
         (data(?=:\s*+(?:\{\s*+(?:["}]|$)|\[DONE\])) | event(?=:\ ?[\w.-]++$)):""",
    re.VERBOSE,
)
_MAX_GLUED_BYTES: Final = 4096
_NEXT_EVENT: Final = re.compile(rb"\}(?:\s|\\[rn])*+(?:data|event):")

# What a body that holds no event may be instead. The first that matches counts.
_OTHER_BODIES: Final = (
    (
        re.compile(rb'\s*\[\s*\{.*"(?:candidates|promptFeedback|usageMetadata)"', re.DOTALL),
        "the body is Gemini's JSON array, not an event stream; add alt=sse to the request's URL",
    ),
    (
        re.compile(rb'\s*\{(?=.*"model"\s*:)(?=.*"(?:message|response)"\s*:).*"done"\s*:'),
        "the body is Ollama's own NDJSON, not an event stream; use its /v1/chat/completions",
    ),
    (
        re.compile(rb'\s*\{.*"(?:chat\.completion\.chunk"|delta"\s*:)'),
        "the body is lines of JSON (NDJSON), not an event stream: they lack 'data:'",
    ),
    (
        re.compile(
            rb"""\s*\{.*"(?: (?:choices|candidates|output|outputs|steps|result)"\s*:
                           | (?:object|type)"\s*:\s*"(?:chat\.completion|response|message)" )""",
            re.DOTALL | re.VERBOSE,
        ),
        "the answer was not streamed: the body is one JSON object; ask for a stream in the request",
    ),
)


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
        cause = str(error)
        if payload.lstrip().startswith(b"data:"):
            cause = "it was framed twice, so another 'data:' stands before 'data:'"
        elif cause.startswith("Extra data") and _NEXT_EVENT.search(payload):
            cause = "another event follows it without a blank line"
        raise InvalidPayload(f"an event's data is not JSON ({cause}): {quote(payload)}") from None


def mend_text(text: str) -> str:
    """Join the surrogate pairs in `text`, and replace lone surrogates with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def find_json_fault(text: str | bytes) -> str | None:
    """What keeps `text` from being JSON by the standard, found without building its value."""
    try:
        _validate_json(text)
        return None
    except DECODING_ERRORS:
        pass
    try:
        # The standard allows the escape of a lone surrogate, which msgspec does not.
        _validate_json(to_payload(text).replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))
    except DECODING_ERRORS as error:
        return str(error)
    return None


def is_json(text: str | bytes) -> bool:
    return find_json_fault(text) is None


def check_size(payload: bytes) -> None:
    """Raise `EventTooLarge` for JSON with too many objects and arrays to be parsed."""
    if len(payload) <= LARGE_PAYLOAD_BYTES:
        return
    if payload.count(b"{") + payload.count(b"[") <= MAX_CONTAINERS:
        return
    # Brackets inside strings do not count.
    position = 0
    for _ in range(MAX_CONTAINERS + 1):
        if (match := _UP_TO_CONTAINER.match(payload, position)) is None:
            return
        position = match.end()
    raise EventTooLarge(
        f"an event has more than the limit of {MAX_CONTAINERS:,} objects and arrays"
    )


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
            if _has_failed(status := candidate.get("base_resp")):
                candidates.append(status.get("status_msg"))
            candidates += map(candidate.get, _MESSAGE_MEMBERS)
    return None


def has_error(value: dict[str, Any]) -> bool:
    """Whether an object reports an error, whatever else it holds."""
    return bool(value.get("error") or value.get("error_msg")) or _has_failed(value.get("base_resp"))


def _has_failed(status: Any) -> TypeGuard[dict[str, Any]]:
    """Whether a `base_resp`, which MiniMax adds to every payload, is other than 0 for success."""
    return isinstance(status, dict) and status.get("status_code") not in (None, 0, "0")


def is_error(value: Any) -> bool:
    """Whether parsed JSON that is nothing else has the look of an error."""
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and bool(
        has_error(value)
        or value.get("success") is False
        or value.get("errors")
        or value.get("detail")
        or isinstance(value.get("message"), str)
    )


def is_whole(payload: bytes) -> bool:
    """Whether a payload that nothing follows shows by itself that it was not cut."""
    return payload.strip() == DONE or isinstance(json_or_none(payload), dict | list)


def runs_into_another(payload: bytes) -> bool:
    """Whether whole JSON is followed by the next event, with no line break between them."""
    match = _NEXT_EVENT.search(payload)
    return match is not None and is_json(payload[: match.start() + 1])


def json_or_none(payload: bytes) -> Any:
    try:
        check_size(payload)
        return load_json(payload)
    except MidstreamError:
        return None


def mend(frame: bytes) -> bytes:
    """A frame as standard SSE: the same bytes, or the frames that it was meant as.

    By the standard, a line with anything before `data:` is skipped, which would lose a piece of an
    answer in silence. So an indent, curl's progress meter or a log's prefix is taken away. Events
    that lack the blank line between them get one, and so the result may be several frames.
    """
    line_breaks = frame.count(b"\n")
    if (not line_breaks and frame.startswith(b"data:")) or line_breaks >= MAX_EVENT_LINES:
        return frame
    lines = frame.split(b"\n")
    mended = _part_events([_mend_line(line) for line in lines])
    if mended == lines:
        return frame
    return re.sub(b"\n\n+", b"\n\n", b"\n".join(mended)).strip(b"\n")


def _mend_line(line: bytes) -> bytes:
    if _STANDARD_LINE.match(line):
        return line
    match = _INDENTED_LINE.match(line) or _GLUED_LINE.match(line, 0, _MAX_GLUED_BYTES)
    return match[1].lower() + b":" + line[match.end() :] if match else line


def _part_events(lines: list[bytes]) -> list[bytes]:
    """The lines, with a blank one wherever they go on to another event."""
    parted: list[bytes] = []
    data: list[bytes] = []
    # The names of the lines since the event began, and those since its last data line.
    names: set[bytes] = set()
    pending: list[bytes] = []
    for line in lines:
        name, _, value = line.partition(b":")
        if name != b"data" or not value.strip():
            pending.append(line)
            continue
        is_whole_line = len(data) == 1 and (data[0] == b"null" or is_whole(data[0]))
        boundary = _find_boundary(pending, names, is_whole_line) if data else None
        if boundary is not None:
            parted += [*pending[:boundary], b""]
            data, names, pending = [], set(), pending[boundary:]
        names.update([other.partition(b":")[0] for other in pending])
        parted += [*pending, line]
        data.append(value.strip())
        pending = []
    return parted + pending


def _find_boundary(between: list[bytes], names: set[bytes], is_after_whole: bool) -> int | None:
    """Where, among the lines between two data lines, another event begins; `None` if none does."""
    for position, line in enumerate(between):
        name = line.partition(b":")[0]
        is_repeated = name in (b"event", b"id") and name in names
        if line.isspace() or is_repeated or (name == b"event" and is_after_whole):
            return position
    return len(between) if is_after_whole else None


def explain_body(start: bytes) -> str:
    """Why a body holds no event, in words for a user. `start` is the body, or its first bytes."""
    start = start.removeprefix(codecs.BOM_UTF8)
    if is_error_body(start):
        return error_message(start)
    start = start[:EXPLAINED_BYTES]
    if not start.strip():
        return "the stream was empty"
    if not _is_utf8_text(start):
        return f"the body is not UTF-8 text; decompress or convert it first: {quote(start)}"
    for pattern, words in _OTHER_BODIES:
        if pattern.match(start):
            return f"{words}; it held {quote(start)}"
    return f"the stream ended without an answer; it held {quote(start)}"


def is_error_body(body: bytes) -> bool:
    """Whether bytes outside any event are a JSON error, as a failed request's body is."""
    return body.lstrip().startswith((b"{", b"[")) and is_error(json_or_none(body))


def _is_utf8_text(start: bytes) -> bool:
    try:
        # The last character may be cut, and UTF-16 without a BOM is valid but full of NULs.
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
