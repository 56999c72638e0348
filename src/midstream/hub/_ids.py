"""Stream ids: made, checked, and kept out of logs."""

import re
import secrets

MAX_ID_LENGTH = 512

_GENERATED = re.compile(r"ms_[0-9a-f]{32}")
_WRITABLE = re.compile(rf"[^\r\n\0\ud800-\udfff]{{1,{MAX_ID_LENGTH}}}")


def generate_id() -> str:
    return "ms_" + secrets.token_hex(16)


def is_generated(stream_id: str) -> bool:
    return _GENERATED.fullmatch(stream_id) is not None


def is_valid(stream_id: str) -> bool:
    return _WRITABLE.fullmatch(stream_id) is not None


def redact(text: str) -> str:
    """Shorten the generated ids in `text`, since knowing one is enough to read its stream."""
    return _GENERATED.sub(lambda match: match[0][:11] + "...", text)


def label(stream_id: str) -> str:
    """A stream's name in a log line or an error message."""
    return repr(redact(stream_id[:MAX_ID_LENGTH]))
