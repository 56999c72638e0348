"""The servers and their store, and the faults that they suffer. Everything here blocks."""

import os
import re
import shutil
import signal
import sqlite3
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import urlsplit

from soak.records import Fault, Sample
from soak.settings import WORKER_FAULTS, Kind
from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer
from tests.support.serve import Serve
from tests.support.waiting import wait_until

_TRACEBACK = re.compile(r"^.*\nTraceback .*\n(?: .*\n)*.*", re.MULTILINE)
# With the default lease, longer than any store waits for an answer.
_FROZEN_LEASES = 1 / 3
_AWAY_LEASES = 1.3
_LONGEST_START = 300  # on a starved machine


class Server:
    """A relay, and the proxy in front of it."""

    def __init__(self, name, workers, run, upstream_url, store):
        options = ["--upstream", upstream_url, "--store", store.url, "--workers", workers]
        for option in ("lease", "heartbeat", "stall_timeout", "grace", "retention"):
            options += [f"--{option.replace('_', '-')}", getattr(run.settings, option)]
        self.name = name
        self.serve = Serve(*options, "--no-access-log", start_timeout=_LONGEST_START)
        self.proxy = None
        self._upstream_port = urlsplit(upstream_url).port
        self._workers = workers
        self._run = run
        self._store = store
        self._killed_workers = set()

    def suffer(self, kind):
        if kind in WORKER_FAULTS:
            return self._hit_worker(kind)
        began = time.monotonic()
        self.stop(kind)
        self.serve.start()
        return Fault(kind, self.name, began, time.monotonic())

    def stop(self, kind):
        serve, mishaps = self.serve, []
        if (status := serve.process.poll()) is not None:
            mishaps.append(f"exited by itself with {status}")
        elif kind is Kind.TERM and (status := serve.stop()):
            mishaps.append(f"answered SIGTERM with {status}")
        serve.kill()
        deaths = re.findall(r"(Worker (\d+) died.*)", serve.log)
        mishaps += [line for line, pid in deaths if int(pid) not in self._killed_workers]
        mishaps += _TRACEBACK.findall(serve.log)
        self._run.mishaps += [f"server {self.name}: {mishap}" for mishap in mishaps]
        self._run.logs.append(serve.log)

    def _hit_worker(self, kind):
        victim, *others = self.serve.worker_pids
        spared, began = _local_ports(others, self._upstream_port), time.monotonic()
        if kind is Kind.WORKER_PAUSE:
            with self._store.locked():  # or SQLite's one writer might be frozen with its lock
                os.kill(victim, signal.SIGSTOP)
            time.sleep(_AWAY_LEASES * self._run.settings.lease)
            os.kill(victim, signal.SIGCONT)
        else:
            if kind is Kind.WORKER_KILL:
                self._killed_workers.add(victim)
            os.kill(victim, signal.SIGKILL if kind is Kind.WORKER_KILL else signal.SIGTERM)
            wait_until(lambda: self._has_replaced(victim), _LONGEST_START)
        return Fault(kind, self.name, began, time.monotonic(), spared)

    def _has_replaced(self, worker):
        if Path(f"/proc/{worker}").exists():
            return False
        return len(set(self.serve.worker_pids) - {worker}) == self._workers

    def sample(self, store_bytes=0, streams=0):
        process = Path(f"/proc/{self.serve.process.pid}")
        tasks = int(self.serve.metrics()["midstream_tasks"])
        memory = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        descriptors = len(os.listdir(process / "fd"))
        return Sample(time.monotonic(), memory, tasks, descriptors, store_bytes, streams)


def _local_ports(pids, remote_port):
    """Those of these processes' connections to one port. One to the store may have the same."""
    held = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                held.add(os.readlink(descriptor))
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    return frozenset(
        int(row[1][-4:], 16)
        for row in rows
        if f"socket:[{row[9]}]" in held and int(row[2][-4:], 16) == remote_port
    )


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
            query = _count_rows("streams", "packs", "tallies", "garbage", "keys")
            return file.execute(query).fetchone()[0]

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self._path, timeout=60)) as file:
            file.execute("BEGIN IMMEDIATE")
            yield

    def suffer(self, kind):
        with self.locked():
            began = time.monotonic()
            time.sleep(_FROZEN_LEASES * self._lease)
        return Fault(kind, None, began, time.monotonic())


class _StoreServer:
    """The faults that Redis and PostgreSQL have in common."""

    faults = (Kind.FREEZE, Kind.DISCONNECT, Kind.RESTART, Kind.CRASH, Kind.OUTAGE)
    locked = nullcontext

    def __init__(self, server, lease):
        self._server = server
        self._lease = lease
        self.url = server.url

    def suffer(self, kind):
        began = time.monotonic()
        if kind is Kind.FREEZE:
            with self._server.paused():
                time.sleep(_FROZEN_LEASES * self._lease)
        elif kind is Kind.DISCONNECT:
            self._kill_connections()
        else:
            self._take_down(kind)
            time.sleep(_AWAY_LEASES * self._lease if kind is Kind.OUTAGE else 0.5)
            self._server.start()
        return Fault(kind, None, began, time.monotonic())


class RedisStore(_StoreServer):
    faults = (*_StoreServer.faults, Kind.ROLLBACK, Kind.WIPE)

    def size(self):
        return int(re.search(rb"used_memory:(\d+)", self._server.command("INFO", "memory"))[1])

    def entries(self):
        return sum(b"{all}" not in key for key in self._server.command("KEYS", "midstream:*"))

    def _kill_connections(self):
        for type in ("normal", "pubsub"):
            self._server.command("CLIENT", "KILL", "TYPE", type)

    def _take_down(self, kind):
        journal = self._server.directory / "appendonlydir"
        if kind is Kind.RESTART:
            self._server.stop()
        elif kind is Kind.ROLLBACK:
            self._lose_a_second(journal)
        else:
            self._server.kill()
        if kind is Kind.WIPE:
            shutil.rmtree(journal)

    def _lose_a_second(self, journal):
        """What a power cut does under `appendfsync everysec`."""
        self._server.command("CONFIG", "SET", "auto-aof-rewrite-percentage", 0)
        newest = max(journal.glob("*.incr.aof"), key=lambda path: path.stat().st_mtime)
        size = newest.stat().st_size
        time.sleep(1)
        self._server.kill()
        os.truncate(newest, size)


class PostgresStore(_StoreServer):
    def size(self):
        tables = "pg_class WHERE relnamespace = 'midstream'::regnamespace AND relkind = 'r'"
        return int(self._server.sql(f"SELECT sum(pg_total_relation_size(oid)) FROM {tables}"))

    def entries(self):
        query = _count_rows("streams", "segments", "tallies", "garbage", "keys")
        return int(self._server.sql(f"SET search_path = midstream; {query}"))

    def _kill_connections(self):
        self._server.kill_connections()

    def _take_down(self, kind):
        if kind is Kind.RESTART:
            self._server.stop()
        else:
            self._server.crash()


def _count_rows(*tables):
    return "SELECT " + " + ".join(f"(SELECT count(*) FROM {table})" for table in tables)


@contextmanager
def open_store(run, directory):
    lease = run.settings.lease
    if run.store == "sqlite":
        yield SqliteStore(directory, lease)
    elif run.store == "redis":
        with RedisServer(directory, *RedisServer.DURABLE) as redis:
            yield RedisStore(redis, lease)
    else:
        # With a vacuum a minute and a restart every few, the files would reach no steady size.
        with PostgresServer(fsync=run.settings.postgres_fsync, autovacuum_naptime=5) as postgres:
            yield PostgresStore(postgres, lease)
