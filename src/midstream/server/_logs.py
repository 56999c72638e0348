"""Logging to standard error, without secrets and without a request's control characters."""

import logging
import re

from midstream.server._admin import PREFIX
from midstream.server.settings import ServerSettings
from midstream.sse.wire import redact

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_STREAM_IN_QUERY = re.compile(r"(?:^|&)(midstream=ms_[0-9a-f.]+)(?:&|$)")


def configure_logging(settings: ServerSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.token))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Not the root's level: other libraries' debug lines may hold payloads.
    logging.getLogger("midstream").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    access = logging.getLogger("uvicorn.access")
    access.setLevel(settings.log_level.upper())
    access.addFilter(_tidy_access)


def _tidy_access(record: logging.LogRecord) -> bool:
    """Leave out the polling of the server's own area, and every query but for its stream."""
    assert isinstance(record.args, tuple)
    client, method, target, version, status = record.args
    path, _, query = str(target).partition("?")  # which may hold a key or a prompt
    if path.startswith(f"{PREFIX}/") and (method, status) == ("GET", 200):
        return False
    if stream := _STREAM_IN_QUERY.search(query):
        path += f"?{stream[1]}"
    record.args = client, method, path, version, status
    return True


class _Formatter(logging.Formatter):
    def __init__(self, token: str) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
        self._token = token

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).rstrip("\n")
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], line)

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record)).replace(self._token, "[token]")
