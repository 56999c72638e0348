"""The store on Redis or Valkey, alone or as a cluster."""

from collections.abc import Callable

from midstream.extras import needs_extra
from midstream.stores.contract import Store
from midstream.stores.limits import Limits

with needs_extra("redis"):
    from midstream.stores.redis._settings import Settings
    from midstream.stores.redis._store import RedisStore

__all__ = ["factory"]


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    settings = Settings(url)
    return lambda: RedisStore(settings, limits)
