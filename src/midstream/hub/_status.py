"""What a hub tells of a stream."""

from dataclasses import dataclass

from midstream.hub._presence import Audience, Resume
from midstream.stores.contract import Record, State


@dataclass(frozen=True, slots=True)
class Status:
    """A stream at one moment.

    `events` counts all that were committed, and `first` is the seq of the oldest still kept.
    `error` says why it failed or was cancelled. `readers` and the latest `resumes` cover every
    process. Times are seconds since the epoch.
    """

    stream_id: str
    state: State
    events: int
    first: int
    error: str | None
    created_at: float
    ended_at: float | None
    readers: int
    resumes: tuple[Resume, ...]


def status_of(stream_id: str, record: Record, audience: Audience) -> Status:
    ending = record.ending
    return Status(
        stream_id=stream_id,
        state=ending.state if ending else State.RUNNING,
        events=record.next,
        first=record.first,
        error=(ending.message or None) if ending else None,
        created_at=record.created_at,
        ended_at=record.ended_at,
        readers=audience.readers,
        resumes=audience.resumes,
    )
