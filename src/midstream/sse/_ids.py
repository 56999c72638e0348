"""Event ids of the form `<task_id>:<seq>`."""

import reprlib

from midstream.errors import InvalidEventId
from midstream.sse.fields import MAX_DIGITS, NUMBER_LIMIT, parse_number


def event_id(task_id: str, seq: int) -> str:
    """The id `<task_id>:<seq>`. Raises `InvalidEventId` if `parse_event_id` could not undo it."""
    if not task_id or not isinstance(task_id, str):
        raise InvalidEventId(f"task_id must be a non-empty string, not {reprlib.repr(task_id)}")
    if type(seq) is not int or not 0 <= seq < NUMBER_LIMIT:
        raise InvalidEventId(f"seq must be a non-negative integer of at most {MAX_DIGITS} digits")
    return task_id + f":{seq}"


def parse_event_id(id: str) -> tuple[str, int]:
    """Split an id at its last colon into `(task_id, seq)`. Raises `InvalidEventId`."""
    position = resume_from(id)
    if position is None:
        # The id is left out: it may hold a stream id, which must stay out of logs.
        raise InvalidEventId("an event id must be <task_id>:<seq>, with seq in ASCII digits")
    return position


def resume_from(header: str | bytes | None) -> tuple[str, int] | None:
    """The `(task_id, seq)` in a `Last-Event-ID` header; `None` if it is absent or malformed."""
    if isinstance(header, bytes):
        try:
            header = header.decode()
        except UnicodeDecodeError:
            return None
    if not header:
        return None
    task_id, _, digits = header.rpartition(":")
    seq = parse_number(digits)
    return (task_id, seq) if task_id and seq is not None else None
