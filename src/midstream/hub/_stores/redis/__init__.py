"""The store on Redis or Valkey, alone or as a cluster."""

from collections.abc import Callable

from midstream._extras import needs_extra
from midstream.hub._limits import Limits
from midstream.hub._store import Store

with needs_extra("redis"):
    from midstream.hub._stores.redis._settings import Settings
    from midstream.hub._stores.redis._store import RedisStore

__all__ = ["factory"]


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    settings = Settings(url)
    return lambda: RedisStore(settings, limits)
