"""Every exception that midstream raises."""

from typing import Any


class MidstreamError(Exception):
    """The base of all midstream errors.

    `events` holds the results that the failing `push` or `finish` call had already completed.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.events: list[Any] = []


class MissingExtra(MidstreamError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class InvalidUtf8(MidstreamError, ValueError):
    """An event's bytes, or text to be sent as one, are not valid UTF-8."""


class EventTooLarge(MidstreamError, ValueError):
    """An event is larger than the limit."""


class NoData(MidstreamError, ValueError):
    """A block has no `data` line, so it is not an event."""


class InvalidField(MidstreamError, ValueError):
    """A value cannot be written as an `event`, `id` or `retry` field."""


class InvalidEventId(MidstreamError, ValueError):
    """An event id is not `<stream_id>:<seq>`, or names no position in the stream."""


class InvalidPayload(MidstreamError, ValueError):
    """An event's data is not the JSON that its protocol calls for, or cannot become JSON."""


class StreamFailed(MidstreamError):
    """The stream's producer reported an error, was cancelled, or died."""


class StreamTruncated(MidstreamError):
    """The stream stopped before its producer marked the end."""


class StreamExists(MidstreamError):
    """The stream id is in use."""


class StreamEnded(MidstreamError):
    """A writer's stream was cancelled, deleted or failed, so nothing more can be written."""


class UnknownStream(MidstreamError, LookupError):
    """No stream has this id: it never existed, has expired, or was deleted."""


class EventsExpired(MidstreamError):
    """The events asked for are no longer in the log."""


class ReaderStalled(MidstreamError):
    """A reader accepted no bytes for too long and was let go. It can resume."""


class StoreUnavailable(MidstreamError):
    """The store cannot be reached or cannot take a write just now."""


class StoreFull(StoreUnavailable):
    """The store has no room."""


class InvalidStore(MidstreamError):
    """The store's URL is wrong, or its data is corrupt, foreign or of a newer format."""
