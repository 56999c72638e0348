"""The names and marks that midstream's servers and clients share. See docs/protocol.md."""

import re
import secrets
from typing import Final

# No blank line follows either: after an id, a frame without data crashes the OpenAI SDK.
HEARTBEAT: Final = b": keep-alive\n"
END: Final = b": end\n"

LOCATION_HEADER: Final = "Midstream-Location"
HEARTBEAT_HEADER: Final = "Midstream-Heartbeat"
# On a stream that the request did not start, and that closing it must not cancel.
FOLLOWING_HEADER: Final = "Midstream-Following"
KEY_HEADER: Final = "Idempotency-Key"

# In a query: the stream, or `BY_KEY` for the one that the request's key names.
STREAM_PARAMETER: Final = "midstream"
BY_KEY: Final = "key"
# In a look-up's query: the seconds since the client began to send its request.
AGE_PARAMETER: Final = "midstream_age"
# In its place: stop that request. A DELETE could reach an app that deletes what the URL names.
STOP_PARAMETER: Final = "midstream_stop"

# What an event id has instead of a seq: before the first event, and on a lapsed writer's error.
START_MARK: Final = "start"
END_MARK: Final = "end"

# The types of the errors on which clients act.
READER_DROPPED: Final = "reader_dropped"
KEY_PENDING: Final = "key_pending"
KEY_ANSWERED: Final = "key_answered"
KEY_UNUSED: Final = "key_unused"

# Google's SDKs name themselves in this header. A client that strips ids for them adds the token.
GOOGLE_HEADER: Final = "x-goog-api-client"
CLIENT_TOKEN: Final = "midstream/1"

MAX_ID_LENGTH: Final = 512

_GENERATED: Final = re.compile(r"ms_[0-9a-f]{32}")
_CLIENT_KEY: Final = re.compile(r"mk_[0-9a-f]{32}")
_WRITABLE: Final = re.compile(rf"[^\r\n\0\ud800-\udfff]{{1,{MAX_ID_LENGTH}}}")


def generate_id() -> str:
    return "ms_" + secrets.token_hex(16)


def is_generated(stream_id: str) -> bool:
    return _GENERATED.fullmatch(stream_id) is not None


def is_valid(stream_id: str) -> bool:
    return _WRITABLE.fullmatch(stream_id) is not None


def generate_key() -> str:
    return "mk_" + secrets.token_hex(16)


def is_client_key(key: str) -> bool:
    """Whether an idempotency key has the form of our clients', and so cannot be guessed."""
    return _CLIENT_KEY.fullmatch(key) is not None


def redact(text: str) -> str:
    """Shorten the generated ids in `text`, since knowing one is enough to read its stream."""
    return _GENERATED.sub(lambda match: match[0][:11] + "...", text)


def label(stream_id: str) -> str:
    """A stream's name in a log line or an error message."""
    return repr(redact(stream_id[:MAX_ID_LENGTH]))
