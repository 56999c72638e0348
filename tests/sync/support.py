import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager

from werkzeug.serving import make_server

from midstream.errors import MidstreamError
from tests.support.environment import ROOT
from tests.support.servers import free_port, running


def collect(events):
    """The data of the events, and the error that ended them, if any."""
    seen = []
    try:
        for event in events:
            seen.append(event.data)
    except MidstreamError as error:
        return seen, error
    return seen, None


class Ticking:
    """A source that goes on until it is closed, and notes the threads that it ran in."""

    def __init__(self):
        self.threads = set()
        self.closed = threading.Event()

    def __iter__(self):
        try:
            while True:
                self.threads.add(threading.current_thread())
                yield "tick"
                time.sleep(0.01)
        finally:
            self.threads.add(threading.current_thread())
            self.closed.set()


def run_program(source, *arguments):
    """What a Python program prints. It must succeed, and write nothing to standard error."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.splitlines()


def python_module(name, *arguments, port=None, cwd=ROOT, **variables):
    """Runs a module that can import the examples and the tests."""
    path = os.pathsep.join([str(ROOT), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "OPENAI_API_KEY": "unused", **variables}
    return running([sys.executable, "-m", name, *arguments], port, cwd=cwd, env=env)


@contextmanager
def gunicorn(app, **options):
    """Yields the URL of two preloaded workers."""
    port = free_port()
    flags = [
        "--preload",
        "--workers=2",
        "--threads=8",
        "--graceful-timeout=1",
        "--no-control-socket",
    ]
    with python_module("gunicorn", *flags, f"--bind=127.0.0.1:{port}", app, port=port, **options):
        yield f"http://127.0.0.1:{port}"


def read_answer(events):
    """The text of a chat answer, and its error's message if it has one."""
    text = ""
    for event in events:
        if error := (payload := json.loads(event.data)).get("error"):
            return text, error["message"]
        text += "".join(choice["delta"].get("content", "") for choice in payload["choices"])
    return text, None


@contextmanager
def serving_wsgi(app):
    """Runs a WSGI app under Werkzeug's server, in threads, and yields its URL."""
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
