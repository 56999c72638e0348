"""Real Redis servers on loopback."""

import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.environment import program
from tests.support.servers import free_port
from tests.support.waiting import wait_until


class RedisServer:
    """A redis-server with its files in `directory`, for use in a `with` block.

    It keeps nothing across a restart unless `extra_args` say so, as `*RedisServer.DURABLE` do.
    `stop` and `kill` end it, and `start` brings it back on the same port.
    """

    DURABLE = ("--appendonly", "yes", "--appendfsync", "always")

    def __init__(self, directory, *extra_args):
        self.directory = Path(directory)
        self.extra_args = [str(arg) for arg in extra_args]
        self.port = free_port()
        self.process = None

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        # Another process may take the port between its choice and its use.
        for _ in range(3):
            with suppress(ChildProcessError):
                return self.start()
            self.port = free_port()
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        log = self.directory / "redis.log"
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--dir", str(self.directory), "--save", "", *self.extra_args]
        with log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        wait_until(lambda: self.process.poll() is not None or "Ready to accept" in log.read_text())
        if self.process.poll() is not None:
            raise ChildProcessError(f"redis-server did not start:\n{log.read_text()}")
        return self

    def stop(self):
        """Shuts it down in good order."""
        self.process.terminate()
        self.process.wait(20)

    def kill(self):
        self.process.kill()
        self.process.wait(20)

    @contextmanager
    def paused(self):
        """Freezes the process: connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def client(self, **options):
        """A plain blocking client, to look at the server or to change it."""
        import redis

        return redis.Redis("127.0.0.1", self.port, **options)
