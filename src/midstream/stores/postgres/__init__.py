"""The store on PostgreSQL, directly or behind a pooler."""

from collections.abc import Callable

from midstream.extras import needs_extra
from midstream.stores.contract import Store
from midstream.stores.limits import Limits

with needs_extra("postgres"):
    from midstream.stores.postgres._database import Database
    from midstream.stores.postgres._store import PostgresStore

__all__ = ["factory"]


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    database = Database(url)
    return lambda: PostgresStore(database, limits)
