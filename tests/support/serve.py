"""Real `midstream serve` processes on loopback."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "midstream"]


def environment(state_home, **variables):
    """This process's variables without midstream's or a proxy, and its own state directory."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("MIDSTREAM_") or name.upper().endswith("_PROXY"))
    }
    return kept | {"XDG_STATE_HOME": str(state_home)} | variables


class Serve:
    """`midstream serve ARGUMENTS` on a free port, ready inside a `with` block.

        with Serve("--upstream", url, "--workers", 2) as server:
            ...  # server.url, .token, .log, .metrics(), .worker_pids

    `store` is the URL of its default store, in the temporary `directory`. `stop` and `kill` end
    it, and `start` brings it back on the same port and store. `env` adds variables.
    """

    def __init__(self, *arguments, env=None, command="serve", start_timeout=60):
        self.command = command
        self.arguments = [str(argument) for argument in arguments]
        self.env = env or {}
        self.start_timeout = start_timeout
        self.port = 0
        self.process = None
        self._temporary = tempfile.TemporaryDirectory(prefix="midstream-test-")
        self.directory = Path(self._temporary.name)
        self.store = f"sqlite:///{self.directory}/midstream/streams.db"

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info):
        self.kill()
        self._temporary.cleanup()

    def start(self):
        with (self.directory / "out").open("wb") as out, (self.directory / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*COMMAND, self.command, "--port", str(self.port), *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                env=environment(self.directory, TMPDIR=str(self.directory), **self.env),
                process_group=0,
            )
        wait_until(
            lambda: "?token=" in self.output or self.process.poll() is not None, self.start_timeout
        )
        assert self.process.poll() is None, f"serve did not start:\n{self.log}"
        found = re.search(r"((http://\S+:(\d+))/_midstream/\?token=(\S+))", self.output)
        self.console_url, self.url = found[1], found[2]
        self.port, self.token = int(found[3]), unquote(found[4])
        return self

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        """Sends SIGKILL to it and its workers."""
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(20)
            self.process = None

    @property
    def output(self):
        return (self.directory / "out").read_text()

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def worker_pids(self):
        """The processes that are serving, by the log, which must be at level `info`."""
        last_news = dict(re.findall(r"Worker (\d+) (is ready|is draining|died)", self.log))
        if not last_news:
            return [self.process.pid]
        return [int(pid) for pid, news in last_news.items() if news == "is ready"]

    @contextmanager
    def only_worker(self, index):
        """Pauses the other workers, so that this one takes the block's new connections."""
        others = self.worker_pids
        chosen = others.pop(index)
        # Holding the default store's lock, so that none is paused with it.
        with closing(sqlite3.connect(self.store.removeprefix("sqlite:///"), timeout=20)) as store:
            store.execute("BEGIN IMMEDIATE")
            for pid in others:
                os.kill(pid, signal.SIGSTOP)
        try:
            yield chosen
        finally:
            for pid in others:
                os.kill(pid, signal.SIGCONT)

    def metrics(self):
        """The samples by name, followed by their label's value if any, as in `name:failed`."""
        response = httpx2.get(f"{self.url}/_midstream/metrics", params={"token": self.token})
        return {
            ":".join([sample.name, *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(response.raise_for_status().text)
            for sample in family.samples
        }
