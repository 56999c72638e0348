"""The servers and their store, and the faults that they suffer. Everything here blocks."""

import os
import re
import shutil
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path

from soak.records import Fault, Sample
from soak.settings import Kind
from tests.support.redis import RedisServer
from tests.support.serve import Serve

_TRACEBACK = re.compile(r"^.*\nTraceback .*\n(?: .*\n)*.*", re.MULTILINE)
# With the default lease, longer than either store waits for an answer.
_FROZEN_LEASES = 1 / 3


class Server:
    """A relay of one worker, and the proxy in front of it."""

    def __init__(self, name, run, upstream_url, store_url):
        options = ["--upstream", upstream_url, "--store", store_url, "--no-access-log"]
        for option in ("lease", "heartbeat", "stall_timeout", "grace", "retention"):
            options += [f"--{option.replace('_', '-')}", getattr(run.settings, option)]
        self.name = name
        self.serve = Serve(*options)
        self.proxy = None
        self._mishaps = run.mishaps

    def suffer(self, kind):
        began = time.monotonic()
        self.stop(kind)
        self.serve.start()
        return Fault(kind, self.name, began, time.monotonic())

    def stop(self, kind):
        serve = self.serve
        if (status := serve.process.poll()) is not None:
            self._mishaps.append(f"server {self.name} exited by itself with {status}")
        elif kind is Kind.TERM and (status := serve.stop()):
            self._mishaps.append(f"server {self.name} answered SIGTERM with {status}")
        serve.kill()
        self._mishaps += [f"server {self.name}: {text}" for text in _TRACEBACK.findall(serve.log)]

    def sample(self, store_bytes=0, streams=0):
        process = Path(f"/proc/{self.serve.process.pid}")
        tasks = int(self.serve.metrics()["midstream_tasks"])
        memory = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        descriptors = len(os.listdir(process / "fd"))
        return Sample(time.monotonic(), memory, tasks, descriptors, store_bytes, streams)


class SqliteStore:
    faults = (Kind.FREEZE,)

    def __init__(self, directory, lease):
        self._lease = lease
        self._path = directory / "streams.db"
        self.url = f"sqlite:///{self._path}"

    def size(self):
        return self._path.stat().st_size

    def entries(self):
        with closing(sqlite3.connect(self._path, timeout=60)) as file:
            tables = ("streams", "packs", "notes", "garbage")
            return sum(
                file.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables
            )

    def suffer(self, kind):
        with closing(sqlite3.connect(self._path, timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            began = time.monotonic()
            time.sleep(_FROZEN_LEASES * self._lease)
        return Fault(kind, None, began, time.monotonic())


class RedisStore:
    faults = (Kind.FREEZE, Kind.RESTART, Kind.CRASH, Kind.ROLLBACK, Kind.WIPE, Kind.OUTAGE)

    def __init__(self, redis, lease):
        self._redis = redis
        self._lease = lease
        self._journal = redis.directory / "appendonlydir"
        self.url = redis.url

    def size(self):
        return int(re.search(rb"used_memory:(\d+)", self._redis.command("INFO", "memory"))[1])

    def entries(self):
        return len(self._redis.command("KEYS", "midstream:{ms_*"))

    def suffer(self, kind):
        began = time.monotonic()
        if kind is Kind.FREEZE:
            with self._redis.paused():
                time.sleep(_FROZEN_LEASES * self._lease)
        else:
            self._restart(kind)
        return Fault(kind, None, began, time.monotonic())

    def _restart(self, kind):
        if kind is Kind.RESTART:
            self._redis.stop()
        elif kind is Kind.ROLLBACK:
            self._lose_a_second()
        else:
            self._redis.kill()
        if kind is Kind.WIPE:
            shutil.rmtree(self._journal)
        time.sleep(1.3 * self._lease if kind is Kind.OUTAGE else 0.5)
        self._redis.start()

    def _lose_a_second(self):
        """What a power cut does under `appendfsync everysec`."""
        self._redis.command("CONFIG", "SET", "auto-aof-rewrite-percentage", 0)
        newest = max(self._journal.glob("*.incr.aof"), key=lambda path: path.stat().st_mtime)
        size = newest.stat().st_size
        time.sleep(1)
        self._redis.kill()
        os.truncate(newest, size)


@contextmanager
def open_store(run, directory):
    if run.store == "sqlite":
        yield SqliteStore(directory, run.settings.lease)
    else:
        with RedisServer(directory, *RedisServer.DURABLE) as redis:
            yield RedisStore(redis, run.settings.lease)
