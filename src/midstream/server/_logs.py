"""Logging to standard error, without secrets and without a request's control characters."""

import logging
import re

from midstream.hub._ids import redact
from midstream.server._settings import Settings

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_STREAM_IN_QUERY = re.compile(r"(?:^|&)(midstream=ms_[0-9a-f.]+)(?:&|$)")


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.token))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Not the root's level: other libraries' debug lines may hold payloads.
    logging.getLogger("midstream").setLevel(settings.log_level.upper())
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    access = logging.getLogger("uvicorn.access")
    access.setLevel(settings.log_level.upper())
    access.addFilter(_drop_query)


def _drop_query(record: logging.LogRecord) -> bool:
    """A query may hold a key or a prompt. Only the stream that it names is kept."""
    assert isinstance(record.args, tuple)
    client, method, target, *rest = record.args
    path, _, query = str(target).partition("?")
    if stream := _STREAM_IN_QUERY.search(query):
        path += f"?{stream[1]}"
    record.args = client, method, path, *rest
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
