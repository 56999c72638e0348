"""The store on Redis or Valkey: one server, a cluster, or a primary that Sentinel names.

From the top: `_store` is the contract, with `_catalog` and `_continuity` beside it. `_scripts` runs
the Lua scripts that do the work, `_nodes` takes each call to its server, and `_link` is one
connection. `_subscriber` listens for changes, and `_sentinels` follows the primary.
"""

from collections.abc import Callable

from midstream.extras import needs_extra
from midstream.stores.contract import Store
from midstream.stores.limits import Limits

with needs_extra("redis"):
    from midstream.stores.redis._store import RedisStore
    from midstream.stores.redis._url import RedisUrl

__all__ = ["factory"]


def factory(url: str, limits: Limits) -> Callable[[], Store]:
    checked = RedisUrl(url)
    return lambda: RedisStore(checked, limits)
