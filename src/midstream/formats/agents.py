"""The format of an A2A stream, which depends on its request: the binding, version and id."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from midstream.a2a.versions import Json, Spelling
from midstream.formats._audience import Audience
from midstream.formats._errors import close_frame, dump, write_error

__all__ = ["AgentFormat", "a2a_format", "dump", "parse_kind"]

_KIND_PREFIX: Final = "a2a:"

# By HTTP status: the JSON-RPC code, and the name of the google.rpc code. A stream that is gone is
# "unsupported operation", as a finished task is, and clients answer both with GetTask.
_CODES: Final = {
    400: (-32602, "INVALID_ARGUMENT"),
    404: (-32004, "NOT_FOUND"),
    410: (-32004, "OUT_OF_RANGE"),
    500: (-32603, "INTERNAL"),
    503: (-32603, "UNAVAILABLE"),
}


@dataclass(frozen=True, slots=True)
class AgentFormat:
    """How errors and other messages are written for one A2A request.

    `request_id` is the JSON of a JSON-RPC request's id, and `None` over HTTP+JSON.
    """

    spelling: Spelling
    request_id: str | None = None

    @property
    def kind(self) -> str:
        kind = _KIND_PREFIX + self.spelling
        return kind if self.request_id is None else f"{kind}:{self.request_id}"

    @property
    def headers(self) -> Mapping[str, str]:
        return {}

    @property
    def jsonrpc(self) -> bool:
        return self.request_id is not None

    def error_event(self, type: str, message: str, id: str | None, audience: Audience) -> bytes:
        return write_error(self._form, type, message, id, audience)

    def error(self, status: int, type: str, message: str) -> bytes:
        """One of midstream's errors as JSON. `type` is the reason of a `google.rpc.ErrorInfo`."""
        info = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": type.upper(),
            "domain": "midstream",
        }
        return self.error_with_details(status, message, [info])

    def error_with_details(self, status: int, message: str, details: object) -> bytes:
        code, name = _CODES[status]
        error: Json = {"code": code} if self.jsonrpc else {"code": status, "status": name}
        error["message"] = message
        if details:
            error["data" if self.jsonrpc else "details"] = details
        return self.seal({"error": error})

    def frame_error(self, error: bytes, id: str | None) -> bytes:
        """The event for an error that is one line of JSON already."""
        return close_frame(self._lines(error), id)

    def seal(self, members: Json) -> bytes:
        """`members` as JSON, in a JSON-RPC envelope if the request had one."""
        if self.request_id is None:
            return dump(members)
        return b'{"jsonrpc":"2.0","id":%b,%b' % (self.request_id.encode(), dump(members)[1:])

    def _form(self, type: str, message: str) -> bytes:
        return self._lines(self.error(500, type, message))

    def _lines(self, error: bytes) -> bytes:
        # A 0.3 JSON-RPC client tells an error by its data, and knows no event of that name.
        name = b"" if self.spelling is Spelling.V03_JSONRPC else b"event: error\n"
        return name + b"data: " + error


def a2a_format(spelling: Spelling, request_id: str | None) -> AgentFormat:
    """The format of the answer to an A2A call. `request_id` is as in `AgentFormat`."""
    return AgentFormat(spelling, request_id)


def parse_kind(kind: str) -> AgentFormat | None:
    """The format with this `kind`, or `None` if that is not A2A's."""
    spelling, has_id, request_id = kind.removeprefix(_KIND_PREFIX).partition(":")
    if not kind.startswith(_KIND_PREFIX) or spelling not in list(Spelling):
        return None
    return AgentFormat(Spelling(spelling), request_id if has_id else None)
