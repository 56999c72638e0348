"""The servers of a suite, each started when it is first needed."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks.harness import take_turns
from benchmarks.load.servers import Server, app
from benchmarks.load.workloads import Workload, once
from tests.support.postgres import PostgresServer
from tests.support.redis import RedisServer

STORES = "memory", "SQLite", "Redis", "PostgreSQL"


class Lineup(ExitStack):
    """A server starts within its own turn, so one that cannot start spoils only its own rows."""

    def __init__(self, starters: Mapping[str, Callable[[], AbstractContextManager[Server]]]):
        super().__init__()
        self._starters = starters
        self._started: dict[str, Server] = {}

    def server(self, name: str) -> Server:
        if name not in self._started:
            self._started[name] = self.enter_context(self._starters[name]())
        return self._started[name]

    def race(self, rounds: int, workload: Workload, *names: str, run=once) -> dict[str, Any]:
        """The lowest figure of each of the named servers, or of all."""

        def turn(name: str) -> Any:
            return run(workload, self.server(name))

        return take_turns(rounds, {name: partial(turn, name) for name in names or self._starters})


def apps(*names: str) -> dict[str, Callable[[], AbstractContextManager[Server]]]:
    return {name: partial(app, name) for name in names}


def postgres() -> PostgresServer:
    """A server with PostgreSQL's own defaults, and not the tests' cheaper ones."""
    return PostgresServer(fsync="on", shared_buffers="128MB")


@contextmanager
def new_store(store: str) -> Iterator[tuple[str, int | None]]:
    """The URL of an empty store of one of `STORES`, and the pid if it is Redis."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        if store == "Redis":
            redis = stack.enter_context(RedisServer(directory))
            yield redis.url, redis.process.pid
        elif store == "PostgreSQL":
            yield stack.enter_context(postgres()).url, None
        else:
            yield {"memory": "memory://", "SQLite": f"sqlite:///{directory}/hub.db"}[store], None


@contextmanager
def on_store(name: str, store: str) -> Iterator[Server]:
    """One of `apps.APPS`, with a store of its own."""
    with new_store(store) as (url, redis_pid), app(name, url, redis_pid=redis_pid) as server:
        yield dataclasses.replace(server, store=url)
