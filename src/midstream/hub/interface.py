"""What the layers above use of the hub, besides its public names.

`session_of(hub)` is the way in. A `Session` begins a stream and gives its `Appender`, which a
`Recorder` can feed with SSE bytes. It finds a `Stream`, the handle for reading, serving and ending
one. Its `keys` bind names to streams. The rest makes a `Reply`, or names an `Ending`.

For frameworks that block, a `Caller` runs a coroutine on the `background` loop, and `as_source` and
`off_the_loop` give an app's plain iterables and functions a thread.
"""

from midstream.hub._appender import Appender
from midstream.hub._background import (
    Around,
    Caller,
    Elsewhere,
    background,
    in_new_thread,
    off_the_loop,
)
from midstream.hub._cursor import Failure
from midstream.hub._endings import (
    ABANDONED,
    CANCELLED,
    COMPLETED,
    SHUT_DOWN,
    end_of,
    failure,
    source_failed,
    was_cut,
)
from midstream.hub._handover import Source, as_source
from midstream.hub._head import Meta, format_in, numbering, unknown
from midstream.hub._hub import checks_endings, limits_of, session_of
from midstream.hub._keys import UNUSED, WITHDRAWN, key_name
from midstream.hub._producing import came_from_outside, close_source
from midstream.hub._recorder import Recorder
from midstream.hub._reply import (
    REFUSABLE,
    FrameSource,
    Outlet,
    describe,
    error_json,
    error_reply,
    frames_reply,
    located,
    nothing_left,
    plain_reply,
    refusal,
    stream_reply,
    unused_key,
    whole,
)
from midstream.hub._session import Session, keep, resolved, wait_until
from midstream.hub._stream import Stream, frames_of
from midstream.hub._sync import topic_of
from midstream.hub._topic import ABANDON_AFTER

__all__ = [
    "ABANDONED",
    "ABANDON_AFTER",
    "CANCELLED",
    "COMPLETED",
    "REFUSABLE",
    "SHUT_DOWN",
    "UNUSED",
    "WITHDRAWN",
    "Appender",
    "Around",
    "Caller",
    "Elsewhere",
    "Failure",
    "FrameSource",
    "Meta",
    "Outlet",
    "Recorder",
    "Session",
    "Source",
    "Stream",
    "as_source",
    "background",
    "came_from_outside",
    "checks_endings",
    "close_source",
    "describe",
    "end_of",
    "error_json",
    "error_reply",
    "failure",
    "format_in",
    "frames_of",
    "frames_reply",
    "in_new_thread",
    "keep",
    "key_name",
    "limits_of",
    "located",
    "nothing_left",
    "numbering",
    "off_the_loop",
    "plain_reply",
    "refusal",
    "resolved",
    "session_of",
    "source_failed",
    "stream_reply",
    "topic_of",
    "unknown",
    "unused_key",
    "wait_until",
    "was_cut",
    "whole",
]
