"""What a Redis URL says, and the connections that it describes."""

import re
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from redis.asyncio.connection import (
    AbstractConnection,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
    parse_url,
)

from midstream.errors import InvalidStore

Address = tuple[str, int]  # a host and a port, or a unix socket's path and 0

_OPTIONS = ("prefix", "db", "username", "password", "client_name")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
    "ssl_password",
)

# For each kind of URL: what follows the credentials, in words and as a pattern.
_HOST, _DB = r"[^/?#@,]+", r"(/(?P<db>[0-9]*)/?)?"
_SERVER_FORM = "host[:port][/db]", rf"(?P<place>{_HOST})?{_DB}"
_FORMS = {
    "": _SERVER_FORM,
    "cluster": _SERVER_FORM,
    "sentinel": (
        "host[:port][,host[:port]...]/service[/db]",
        rf"(?P<place>{_HOST}(,{_HOST})*)/(?P<service>[^/?#@]+){_DB}",
    ),
    "unix": ("/path", r"(?P<place>/[^?#]+)"),
}

# Retries and timeouts are the link's business.
_FIXED: Mapping[str, Any] = {
    "protocol": 2,
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "socket_read_size": 256 * 1024,
    "driver_info": None,
}


class RedisUrl:
    """A checked URL. No error quotes it, since a password may have spilled into any part."""

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0].lower()
        kind = "unix" if scheme == "unix" else scheme.partition("+")[2]
        self._tls = scheme.startswith("rediss")
        self.cluster = kind == "cluster"
        form, pattern = _FORMS[kind]
        try:
            match = re.fullmatch(rf"[^:]+://(?P<login>[^/?#]*@)?{pattern}(?P<query>\?[^#]*)?", url)
            if match is None:
                raise ValueError
            parts = match.groupdict("")
            self.addresses = _addresses(kind, parts["place"])
            plain = f"redis://{parts['login']}host/{parts.get('db', '')}{parts['query']}"
            self._options: dict[str, Any] = dict(parse_url(plain))
        except ValueError:
            raise InvalidStore(
                f"a Redis URL has the form {scheme}://[[user]:password@]{form}[?option=value], "
                "with special characters percent-encoded"
            ) from None

        self.service = unquote(parts.get("service", ""))  # its name at the sentinels, if any
        known = [*_OPTIONS, *_TLS_OPTIONS * self._tls, *_SENTINEL_OPTIONS * bool(self.service)]
        if parse_qs(parts["query"][1:], keep_blank_values=True).keys() - known:
            raise InvalidStore(f"the options of a {scheme}:// URL are {', '.join(known)}")
        del self._options["host"]
        self.prefix: str = self._options.pop("prefix", "midstream")
        self._sentinel_options = {
            name: self._options.pop(f"sentinel_{name}", None) for name in ("username", "password")
        }
        try:
            self.connections(self.addresses[0])
        except Exception as error:
            raise InvalidStore(f"the Redis URL has a wrong option: {error}") from None

    def connections(self, address: Address) -> list[AbstractConnection]:
        """The ways to connect to a server. They differ in the name that its certificate must have.

        Clusters and sentinels announce IP addresses, which certificates often leave out. Such a
        server may instead prove that it has the name in the URL.
        """
        host, port = address
        options = {**_FIXED, **self._options}
        if self.service and address in self.addresses:
            options |= {**self._sentinel_options, "db": 0}
        if port == 0:
            return [UnixDomainSocketConnection(path=host, **options)]
        if not self._tls:
            return [Connection(host=host, port=port, **options)]
        own_name = self.addresses[0][0]
        names = [own_name, host] if _is_ip(host) and not _is_ip(own_name) else [host]
        return [_NamedConnection(name, host=host, port=port, **options) for name in names]


class _NamedConnection(SSLConnection):
    """Checks the certificate against a name of its own. redis-py has no public way to do that."""

    def __init__(self, server_hostname: str, **options: Any) -> None:
        super().__init__(**options)
        self._server_hostname = server_hostname

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._server_hostname}


def _addresses(kind: str, place: str) -> list[Address]:
    if kind == "unix":
        return [(unquote(place), 0)]
    usual_port = 26379 if kind == "sentinel" else 6379
    servers = [urlsplit("//" + each) for each in place.split(",")]
    return [(unquote(each.hostname or "localhost"), each.port or usual_port) for each in servers]


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
