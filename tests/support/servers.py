"""Real servers on loopback."""

import itertools
import os
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import uvicorn

from tests.support.waiting import wait_until

# Below the ports that the system hands out, and apart for each of pytest's workers, so that nobody
# takes one between the probe and its server's start.
_PORTS = range(11_000, 32_000)
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_turns = itertools.count(3000 * _WORKER + os.getpid() % 1500)


def free_port():
    while True:
        port = _PORTS[next(_turns) % len(_PORTS)]
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def start_on_a_free_port(server):
    """Another process may take `server.port` between its choice and its use."""
    for _ in range(3):
        with suppress(ChildProcessError):
            return server.start()
        server.port = free_port()
    return server.start()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(app, **options):
    """Runs an ASGI app under uvicorn, in a thread with its own loop, and yields its URL."""
    defaults = {"log_config": None, "lifespan": "auto", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, **defaults | options))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started, "the server did not start"
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(20)


@contextmanager
def running(command, port=None, **options):
    """Runs a program, waits until it listens on `port`, and yields its `Popen`."""
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            if port is not None:
                wait_until(lambda: process.poll() is not None or is_listening(port), timeout=60)
                assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
