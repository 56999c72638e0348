"""Read the JSON in an event's data, mend the frames around it, and word what is wrong."""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any, Final

import msgspec

from midstream.errors import InvalidPayload, InvalidUtf8, MidstreamError

DONE: Final = b"[DONE]"
DECODING_ERRORS: Final = (ValueError, RecursionError, msgspec.MsgspecError)
QUOTED_BYTES: Final = 300
# How much of a body `explain_body` has a use for.
EXPLAINED_BYTES: Final = 16 * 1024
# Each line of a frame becomes an object many times its size.
MAX_EVENT_LINES: Final = 250_000

_decode_json: Final = msgspec.json.Decoder().decode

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
    """The lines, with a blank one wherever more data follows data that is whole."""
    parted: list[bytes] = []
    data: list[bytes] = []
    has_id = False
    # Where the next event would begin: at its `event` line, or at an id if this one has its own.
    boundary: int | None = None
    for line in lines:
        name, _, value = line.partition(b":")
        if name == b"data" and value.strip():
            if data and (len(data) == 1 or boundary is not None) and _is_one_event(data):
                parted.insert(len(parted) if boundary is None else boundary, b"")
                data, has_id = [], has_id and boundary is not None
            data.append(value)
            boundary = None
        elif data and (name == b"event" or line.isspace() or (name == b"id" and has_id)):
            boundary = boundary or len(parted)
        has_id = has_id or name == b"id"
        parted.append(line)
    return parted


def _is_one_event(data: list[bytes]) -> bool:
    """Whether data lines are whole. Several are only asked about where an event seems to end."""
    return len(data) > 1 or data[0].strip() == b"null" or is_whole(data[0])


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
            return words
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
