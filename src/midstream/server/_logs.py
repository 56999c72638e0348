"""Logging to standard error, without secrets and without a request's control characters."""

import logging
import re
from urllib.parse import quote

from midstream.asgi.messages import Scope
from midstream.server._admin import PREFIX
from midstream.server.settings import ServerSettings
from midstream.sse.wire import redact

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_STREAM_IN_QUERY = re.compile(rb"(?:^|&)(midstream=(?:ms_[0-9a-f.]+|key))(?:&|$)")

_access = logging.getLogger("midstream.access")


def configure_logging(settings: ServerSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.token))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Not the root's level: other libraries' debug lines may hold payloads.
    logging.getLogger("midstream").setLevel(settings.log_level.upper())
    _access.disabled = not settings.access_log


def log_access(scope: Scope, status: int) -> None:
    """Leaves out the polling of the server's own area, and every query but for its stream."""
    method, path = scope["method"], scope["path"]
    # The console goes on asking about a stream that is gone, in case its id comes back.
    is_usual = status == 200 or (status == 404 and path == f"{PREFIX}/api/status")
    is_polling = path.startswith(f"{PREFIX}/") and method == "GET" and is_usual
    if is_polling or not _access.isEnabledFor(logging.INFO):
        return
    stream = _STREAM_IN_QUERY.search(scope["query_string"])  # the rest may hold a key or a prompt
    target = quote(path) + (f"?{stream[1].decode()}" if stream else "")
    line = '%s:%d - "%s %s HTTP/%s" %d'
    _access.info(line, *scope["client"], method, target, scope["http_version"], status)


class _Formatter(logging.Formatter):
    def __init__(self, token: str) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s")
        self._token = token

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).rstrip("\n")
        return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], line)

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record)).replace(self._token, "[token]")
