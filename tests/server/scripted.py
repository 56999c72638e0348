"""An upstream whose every byte a test writes, and a client that does the same."""

import queue
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SSE = "Content-Type: text/event-stream"
CHUNKED = "Transfer-Encoding: chunked"


class Call(BaseHTTPRequestHandler):
    """One request to the upstream, with `command`, `target`, `headers` and `body`."""

    protocol_version = "HTTP/1.1"
    timeout = 60

    def handle(self):
        self.raw_requestline = self.rfile.readline()
        if self.parse_request():
            self.target = self.requestline.split()[1]
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            self._released = threading.Event()
            self.server.calls.put(self)
            self._released.wait(self.timeout)

    def start(self, *headers, status=200):
        lines = [f"HTTP/1.1 {status} X", "Connection: close", *headers, "", ""]
        self.write("\r\n".join(lines).encode())
        return self

    def stream(self, *chunks):
        """Begins an event stream."""
        return self.start(SSE, CHUNKED).send(*chunks)

    def write(self, raw):
        self.connection.sendall(raw)
        return self

    def send(self, *chunks):
        return self.write(b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks))

    def end(self):
        self.write(b"0\r\n\r\n").drop()

    def answer(self, body=b"", *headers, status=200):
        self.start(f"Content-Length: {len(body)}", *headers, status=status).write(body).drop()

    def drop(self):
        self._released.set()

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        self.drop()

    def is_closed_within(self, seconds):
        self.connection.settimeout(seconds)
        try:
            return self.connection.recv(1) == b""
        except TimeoutError:
            return False
        except ConnectionResetError:
            return True


class Scripted(ThreadingHTTPServer):
    """Holds each request until the test takes it with `call()` and answers it."""

    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Call)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.calls = queue.Queue()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def call(self):
        return self.calls.get(timeout=20)


class Asking:
    """A request on a connection of its own. It is sent at once, and its response read on demand."""

    def __init__(
        self, server, target="/v1/stream", *headers, method="GET", body=b"", http="1.1", over=None
    ):
        self.socket = over or socket.create_connection(("127.0.0.1", server.port), timeout=30)
        if not any(header.startswith("Host:") for header in headers):
            headers = f"Host: 127.0.0.1:{server.port}", *headers
        if body and CHUNKED not in headers:
            headers = *headers, f"Content-Length: {len(body)}"
        head = "\r\n".join([f"{method} {target} HTTP/{http}", *headers, "", ""])
        with suppress(ConnectionError):
            self.socket.sendall(head.encode(errors="surrogateescape") + body)
        self._response = HTTPResponse(self.socket, method=method)
        self.received = b""

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def __del__(self):
        self.close()

    @property
    def response(self):
        self._response.begin()  # which does nothing the second time
        return self._response

    @property
    def location(self):
        return "/" + self.response.getheader("midstream-location")

    @property
    def stream_id(self):
        return self.location.rpartition("=")[2]

    def until(self, expected):
        """Reads on until the body holds `expected`."""
        while expected not in self.received:
            chunk = self.response.read1()
            assert chunk, f"the body ended with {self.received[-300:]}"
            self.received += chunk
        return self.received

    def body(self):
        """The whole body. Raises `IncompleteRead` if it is cut."""
        self.received += self.response.read()
        return self.received

    def close(self):
        self._response.close()
        self.socket.close()


def connections_to_worker(server, index, count):
    """Connections that one worker has taken, for `Asking` to send requests `over` later."""
    with server.only_worker(index):
        askings = [Asking(server, "/_midstream/client.js", method="HEAD") for _ in range(count)]
        assert {asking.response.status for asking in askings} == {200}
    return [asking.socket.dup() for asking in askings]


@contextmanager
def refusing_port():
    """A loopback port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]
