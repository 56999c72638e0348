"""Event ids of the form `<task_id>:<seq>`."""

from midstream.errors import InvalidEventId
from midstream.sse._writing import write_id
from midstream.sse.fields import parse_number


def event_id(task_id: str, seq: int) -> str:
    """The id `<task_id>:<seq>`. Raises `InvalidEventId` if `parse_event_id` could not undo it."""
    return write_id(task_id, seq)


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
