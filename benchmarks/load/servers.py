"""Server processes on loopback, and what they use."""

import ctypes
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.nginx import running_nginx
from tests.support.servers import free_port, running

ROOT = Path(__file__).resolve().parents[2]
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
NCHAN = Path("/usr/lib/nginx/modules/ngx_nchan_module.so")
NCHAN_LOCATIONS = """
location ~ ^/publish/(.+)$ { nchan_publisher; nchan_channel_id $1; }
location ~ ^/streams/(.+)$ { nchan_subscriber eventsource; nchan_channel_id $1; }
"""


@dataclass(frozen=True)
class Server:
    """`pids` are the server's process and, if it uses one, Redis's."""

    name: str
    port: int
    pids: tuple[int, ...]
    store: str | None = None

    def cpu_seconds(self) -> float:
        """User and system time of all threads. /proc has it only in steps of 10 ms."""
        total, clock = 0.0, ctypes.c_int()
        for pid in self.pids:
            if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
                raise ChildProcessError(f"{self.name} has died")
            total += time.clock_gettime(clock.value)
        return total

    def memory(self, *, peak: bool = False) -> int:
        """Resident bytes."""
        pattern = r"VmHWM:\s*(\d+)" if peak else r"VmRSS:\s*(\d+)"
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return sum(1024 * int(re.search(pattern, status)[1]) for status in statuses)


def most_connections() -> int:
    """Raise the limit on open files, for this process and its children, as far as it goes."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return min(limit - 200, 25_000)  # loopback has not many more ports to connect from


@contextmanager
def app(name: str, *arguments: str, redis_pid: int | None = None) -> Iterator[Server]:
    """One of `apps.APPS` under uvicorn."""
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.load.apps", name, port, *arguments]
    with running(command, port, cwd=ROOT) as process:
        yield Server(name, port, (process.pid, redis_pid) if redis_pid else (process.pid,))


@contextmanager
def nchan() -> Iterator[Server]:
    settings = {"main": f"load_module {NCHAN};", "connections": most_connections()}
    with (
        tempfile.TemporaryDirectory() as directory,
        running_nginx(directory, NCHAN_LOCATIONS, **settings) as (port, process),
    ):
        yield Server("nchan", port, (process.pid,))
        process.kill()  # an orderly exit sometimes aborts, with a complaint about its heap
