"""How events and errors are written for one request: its binding, its version and its id."""

import json

import msgspec

from midstream.a2a._reader import parse_error
from midstream.a2a.formatting import frame
from midstream.a2a.versions import Json, Spelling, translate, unwrap, wrap
from midstream.errors import InvalidPayload
from midstream.sse import encode
from midstream.sse.encoding import encode_json
from midstream.sse.fields import Fields, parse_frame
from midstream.sse.payloads import error_message, json_or_none

# By HTTP status: the JSON-RPC code, and the name of the google.rpc code. A stream that is gone is
# "unsupported operation", as a finished task is, and clients answer both with GetTask.
_CODES = {
    400: (-32602, "INVALID_ARGUMENT"),
    404: (-32004, "NOT_FOUND"),
    410: (-32004, "OUT_OF_RANGE"),
    500: (-32603, "INTERNAL"),
    503: (-32603, "UNAVAILABLE"),
}


def load_object(payload: bytes) -> Json | None:
    """The JSON object in `payload`, or `None` if it holds anything else."""
    value = json_or_none(payload)
    return value if isinstance(value, dict) else None


def dump(value: object) -> bytes:
    try:
        return encode_json(value)
    except InvalidPayload:
        return json.dumps(value).encode()  # It keeps the lone surrogates that msgspec refuses.


def kept_lines(fields: Fields) -> bytes:
    """The lines of an agent's event that go out with its data."""
    name = b"" if fields.event is None else b"event: %b\n" % fields.event
    return name if fields.retry is None else name + b"retry: %d\n" % fields.retry


class Envelope(msgspec.Struct, frozen=True):
    """`request_id` is the JSON of a JSON-RPC request's id, and `None` over HTTP+JSON."""

    spelling: Spelling
    request_id: str | None = None

    @property
    def jsonrpc(self) -> bool:
        return self.request_id is not None

    def error(self, status: int, type: str, message: str) -> bytes:
        """One of midstream's errors. `type` becomes the reason of a `google.rpc.ErrorInfo`."""
        info = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": type.upper(),
            "domain": "midstream",
        }
        return self._error(status, message, [info])

    def error_event(self, error: bytes, event_id: str | None) -> bytes:
        # A 0.3 JSON-RPC client tells an error by its data, and knows no event of that name.
        name = None if self.spelling is Spelling.V03_JSONRPC else "error"
        if event_id is None:
            return encode(error, event=name)
        return (b"event: error\n" if name else b"") + frame(error, event_id)

    def task_event(self, task: Json) -> bytes:
        """A snapshot that is not in the log, and so has no id."""
        return encode(self._success(wrap("task", task, self.spelling)))

    def restate(self, event: bytes, source: "Envelope") -> bytes:
        """A logged event of another request, as an event of this one."""
        fields = parse_frame(event)
        data, event_id = fields.data or b"", (fields.id or b"").decode()
        if (payload := load_object(data)) is None:
            return event + b"\n\n"
        error = payload.get("error")
        if error is not None and source.jsonrpc == self.jsonrpc:
            return self.error_event(self.seal({"error": error}), event_id)
        if error is not None or fields.event == b"error":
            error = parse_error(error_message(data), data)
            return self.error_event(self._error(500, error.message, error.data), event_id)
        result = payload.get("result", payload) if source.jsonrpc else payload
        if source.spelling is not self.spelling and (found := unwrap(result)):
            result = translate(*found, source.spelling, self.spelling)
        return kept_lines(fields) + frame(self._success(result), event_id)

    def _error(self, status: int, message: str, details: object) -> bytes:
        code, name = _CODES[status]
        error: Json = {"code": code} if self.jsonrpc else {"code": status, "status": name}
        error["message"] = message
        if details:
            error["data" if self.jsonrpc else "details"] = details
        return self.seal({"error": error})

    def _success(self, result: object) -> bytes:
        return self.seal({"result": result}) if self.jsonrpc else dump(result)

    def request(self, method: str, params: Json) -> bytes:
        return self.seal({"method": method, "params": params})

    def seal(self, members: Json) -> bytes:
        if self.request_id is None:
            return dump(members)
        return b'{"jsonrpc":"2.0","id":%b,%b' % (self.request_id.encode(), dump(members)[1:])
