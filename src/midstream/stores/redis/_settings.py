"""What a Redis URL says."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.asyncio.connection import Connection, parse_url

from midstream.errors import InvalidStore

Address = tuple[str, int]

_OPTIONS = ("prefix", "db", "username", "password", "client_name")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
    "ssl_password",
)


class Settings:
    """A checked URL."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme, _, variant = scheme.lower().partition("+")
        self._options = _parse(scheme, rest)
        self._connection_class: type[Connection] = self._options.pop("connection_class", Connection)
        self.cluster = variant == "cluster"
        self.prefix: str = self._options.pop("prefix", "midstream")
        self.address: Address = (
            self._options.pop("host", "localhost"),
            self._options.pop("port", 6379),
        )
        try:
            self.connection(self.address)
        except Exception as error:
            raise InvalidStore(f"the Redis URL has a wrong option: {error}") from None

    def connection(self, address: Address) -> Connection:
        """A connection that never retries or times out by itself."""
        return self._connection_class(
            host=address[0],
            port=address[1],
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
            socket_read_size=256 * 1024,
            driver_info=None,
            **self._options,
        )


def _parse(scheme: str, rest: str) -> dict[str, Any]:
    # No message quotes the URL: a password with a "/" or "?" in it spills into the other parts.
    malformed = InvalidStore(
        f"a Redis URL has the form {scheme}://[[user]:password@]host[:port][/db][?option=value], "
        "with special characters percent-encoded"
    )
    url = f"{scheme}://{rest}"
    try:
        parts = urlsplit(url)
        options = dict(parse_url(url))
    except ValueError:
        raise malformed from None
    if parts.fragment or not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise malformed
    known = _OPTIONS + _TLS_OPTIONS if scheme == "rediss" else _OPTIONS
    if parse_qs(parts.query, keep_blank_values=True).keys() - known:
        raise InvalidStore(f"the options of a {scheme}:// URL are {', '.join(known)}")
    return options
