"""The stores, chosen by URL."""

from collections.abc import Callable

from midstream.errors import InvalidStore
from midstream.stores.contract import Store
from midstream.stores.limits import Limits

_REDIS_SCHEMES = {
    *("redis", "redis+cluster", "redis+sentinel", "redis+unix", "unix"),
    *("rediss", "rediss+cluster", "rediss+sentinel"),
}


def store_factory(url: str, limits: Limits) -> Callable[[], Store]:
    """Check `url` without any I/O, and return what makes connections to it."""
    scheme, separator, _ = url.partition("://")
    match scheme.lower() if separator else "":
        case "memory":
            from midstream.stores import memory

            return memory.factory(limits)
        case "sqlite":
            from midstream.stores import sqlite

            return sqlite.factory(url, limits)
        case name if name in _REDIS_SCHEMES:
            from midstream.stores import redis

            return redis.factory(url, limits)
        case name if name.partition("+")[0] in ("postgresql", "postgres"):  # whatever the driver
            from midstream.stores import postgres

            return postgres.factory(url, limits)
    # The URL is not quoted, since it may hold a password.
    raise InvalidStore(
        "a store's URL begins with memory://, sqlite:///, postgresql://, redis://, rediss://, "
        "redis[s]+cluster://, redis[s]+sentinel:// or redis+unix://"
    )
