"""A server that plays the cases of tests/client/cases.json, which both clients must pass.

    with ScriptedServer() as server:
        play = server.play(case)  # One of CASES. Any number can be played at once.
        ...                       # Send play.request with play.options, and read the response.
        play.check(Result(...))

In a case, `$S` stands for a generated stream id. A case has:

- `name`.
- `request`: what differs from `REQUEST`. `play.request` is the whole of it, with a `url`.
- `options`: the client's, by their Python names.
- `stop`: a number of events after which the caller closes the response, or `"before headers"`:
  the caller gives up once `play.held` is set, which a `GET` of `play.held_url` waits for too.
- `script`: a step for each request that must come, in order. No other may come.
- `result`: what the caller gets.

A step says what its request must be:

- `method`.
- `query`: a regular expression for all of it. The default is an empty query.
- `last_event_id`: the header, or a list of those allowed. The default, `null`, is none.
- `key`: `"new"` (a client's key not seen before), `"same"` (as on the last POST) or `"none"`.
- `has`: other headers, each with a regular expression, or `null` for one that must be absent.
- `times`: `"optional"` if it need not come, `"many"` if it comes once or more.

And how it is answered:

- `status`: the default is 200. With `null`, nothing at all is sent.
- `as`: a set of `HEADERS`, to which `headers` adds. A `null` there takes one away.
- `body`: pieces of text, each sent as a chunk. Or `error`: the type of a JSON error.
- `then`: `"cut"` breaks the connection, and `"hang"` keeps it silent until the client leaves.
  By default the response ends properly.

A result has:

- `status`: the response's. The default is 200, and `null` means that the call itself raised.
- `data`: that of each whole event, in order. Or `body`: the exact text.
- `lacks`: texts that the body must not hold.
- `error`: the name of what is raised after that, or a list of those allowed. `"network"` is the
  HTTP library's own error. The default is none, and what stopping raises is not counted.
- `status_code`, `last_event_id`, `message`: the error's attributes, and a part of its text.

A browser's `fetch` may discard bytes that came just before a cut. So for a request with the header
`X-Soft-Cut`, a body that would be cut ends properly under the header `X-Cut`, and the runner
raises the error.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from midstream.sse.wire import is_client_key
from tests.support.environment import ROOT
from tests.support.waiting import wait_until

STREAM_ID = "ms_" + "5f" * 16
_TABLE = (ROOT / "tests/client/cases.json").read_text(encoding="utf-8")
CASES = json.loads(_TABLE.replace("$S", STREAM_ID))

REQUEST = {
    "method": "POST",
    "query": "",
    "headers": {"Authorization": "Bearer secret", "Content-Type": "application/json"},
    "body": '{"stream":true}',
}
_EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8"}
_MARKED = _EVENT_STREAM | {"Midstream-Heartbeat": "15"}
HEADERS = {
    "located": _MARKED | {"Midstream-Location": f"?midstream={STREAM_ID}"},
    "marked": _MARKED,
    "foreign": _EVENT_STREAM,
    "json": {"Content-Type": "application/json"},
}


@dataclass
class Result:
    """What a caller got. `error` is a class's name, or `"network"`."""

    status: int | None = None
    body: str = ""
    error: str | None = None
    message: str = ""
    status_code: int | None = None
    last_event_id: str | None = None


class Play:
    """One run of a case."""

    def __init__(self, case, base_url):
        request = REQUEST | case.get("request", {})
        query = request.pop("query")
        self.request = request | {
            "url": f"{base_url}/chat{'?' if query else ''}{query}",
            "headers": REQUEST["headers"] | request["headers"],
            "body": request["body"] if request["method"] == "POST" else None,
        }
        self.options = case.get("options", {})
        self.stop = case.get("stop")
        self.held = threading.Event()
        self.held_url = f"{base_url}/held"
        self._expected = case["result"]
        self._steps = [dict(step) for step in case["script"]]
        self._keys = []
        self._faults = []

    def check(self, result):
        """Asserts that the requests were the script's, and `result` the case's."""
        with suppress(AssertionError):  # A cancellation may be on its way.
            wait_until(lambda: self._faults or not self._awaited(), timeout=5)
        assert self._faults == [], f"{self._faults}; the caller got {result}"
        assert self._awaited() == [], f"{self._awaited()} never came; the caller got {result}"

        got = vars(result) | {"data": _event_data(result.body)}
        for name, wanted in ({"status": 200, "error": None} | self._expected).items():
            if name == "lacks":
                holds = not any(text in result.body for text in wanted)
            elif name == "message":
                holds = wanted in result.message and STREAM_ID not in result.message
            else:
                holds = got[name] in (_allowed(wanted) if name == "error" else [wanted])
            assert holds, f"{name} should be {wanted!r}, and the caller got {result}"

    def _awaited(self):
        return [step["method"] for step in self._steps if step.get("times") in (None, "many")]

    def take(self, method, query, headers, body):
        """The step that answers a request. What is wrong with the request is noted."""
        while self._steps and self._steps[0].get("times") in ("optional", "more"):
            if self._steps[0]["method"] == method:
                break
            del self._steps[0]
        if not self._steps:
            self._faults.append(f"a {method} came after the script's end")
            return {"status": 400}
        step = self._steps[0]
        if step.get("times") in ("many", "more"):
            step["times"] = "more"
        else:
            del self._steps[0]

        key = headers["Idempotency-Key"]
        key_rules = {
            None: True,
            "none": key is None,
            "new": is_client_key(key or "") and key not in self._keys,
            "same": self._keys[-1:] == [key],
        }
        rules = {
            "method": method == step["method"],
            "query": re.fullmatch(step.get("query", ""), query),
            "id": headers["Last-Event-ID"] in _allowed(step.get("last_event_id")),
            "key": key_rules[step.get("key")],
            "body": body == (self.request["body"] if method == "POST" else ""),
            "credentials": headers["Authorization"] == REQUEST["headers"]["Authorization"],
        }
        for name, pattern in step.get("has", {}).items():
            rules[name] = re.fullmatch(pattern or "", headers[name] or "")
        if wrong := [name for name, holds in rules.items() if not holds]:
            self._faults.append(f"wrong {wrong} in {method} ?{query} {dict(headers)}")
        if method == "POST":
            self._keys.append(key)
        return step


def _allowed(value):
    return value if isinstance(value, list) else [value]


def _event_data(body):
    *frames, _ = re.sub(r"\r\n?", "\n", body).split("\n\n")
    lines = (re.findall(r"^data: ?(.*)", frame, re.MULTILINE) for frame in frames)
    return ["\n".join(data) for data in lines if data]


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.plays = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def play(self, case):
        self.plays.append(Play(case, f"{self.url}/{len(self.plays)}"))
        return self.plays[-1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.close_connection = True
        target = urlsplit(self.path)
        _, number, name = target.path.split("/")
        play = self.server.plays[int(number)]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if name == "held":
            step = {"status": 204 if play.held.wait(20) else 500}
        else:
            step = play.take(self.command, target.query, self.headers, body)
        with suppress(ConnectionError):
            if step.get("status", 200):
                self._respond(step)
            if step.get("then") == "hang":
                play.held.set()
                self.rfile.read(1)

    do_POST = do_DELETE = do_GET

    def _respond(self, step):
        status, then, pieces = step.get("status", 200), step.get("then"), step.get("body", [])
        headers = HEADERS[step.get("as", "json")] | step.get("headers", {})
        if "error" in step:
            pieces = [json.dumps({"error": {"type": step["error"], "message": "It says why."}})]
        if then == "cut" and "X-Soft-Cut" in self.headers:
            then, headers["X-Cut"] = None, "1"
        if status != 204:
            headers["Transfer-Encoding"] = "chunked"

        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        for piece in map(str.encode, pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if then is None and status != 204:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *arguments):
        pass
