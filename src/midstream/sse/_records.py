"""What the parsers return. msgspec's classes cannot be defined in a compiled module."""

from msgspec import Struct


class Event(Struct, frozen=True, gc=False):
    """One event, with the fields of its own block and `None` for those that the block lacks.

    A browser calls an event without a name "message", and gives one without an id the last id of
    the stream, which is `Decoder.last_event_id`.
    """

    data: str
    event: str | None = None
    id: str | None = None


class Fields(Struct, gc=False):
    """What a frame sets, undecoded; `None` for what it does not."""

    data: bytes | None = None
    event: bytes | None = None
    id: bytes | None = None
    retry: int | None = None
    # Not in the standard: llama.cpp and GPUStack report failures in an `error:` line.
    error: bytes | None = None
