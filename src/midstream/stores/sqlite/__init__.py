"""The store in a SQLite file, which the processes of one machine can share."""

import os
from collections.abc import Callable

from midstream.errors import InvalidStore
from midstream.stores.contract import Store
from midstream.stores.limits import Limits
from midstream.stores.sqlite._store import SqliteStore

__all__ = ["factory"]


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    host, _, name = url.partition("://")[2].partition("/")
    if host or not name or "\0" in name:
        raise InvalidStore(
            "a SQLite store's URL is sqlite:///relative.db or sqlite:////absolute.db"
        )
    if "?" in name:
        raise InvalidStore("a SQLite store's URL takes no options after '?'")
    if name == ":memory:":
        raise InvalidStore("a SQLite store is a file; use memory:// for a store in memory")
    path = os.path.abspath(os.path.expanduser(name))
    return lambda: SqliteStore(path, limits)
