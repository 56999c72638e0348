"""A PostgreSQL URL, read as psql reads it, and written again for the driver.

No message quotes the URL: a password with a "/" or "?" in it spills into the other parts.
"""

import re
import ssl
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from midstream.errors import InvalidStore

FILE_OPTIONS = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_OPTIONS = (
    *("schema", "application_name", "host", "port", "dbname", "user", "password", "passfile"),
    *("service", "sslmode", *FILE_OPTIONS, "sslpassword", "sslnegotiation"),
)
# An application's URL often has these, for its own driver.
_IGNORED = ("target_session_attrs", "connect_timeout", "pgbouncer")

_HOST = re.compile(r"(\[[^\]]+\]|[^@:,\[\]]*)(?::([0-9]{1,5}))?")
_MALFORMED = (
    "a PostgreSQL URL has the form postgresql://[user[:password]@][host][:port][/database]"
    "[?option=value], with special characters percent-encoded"
)


def options_of(url: str) -> dict[str, str]:
    """All of the URL as options. One in the query replaces that part of the address."""
    try:
        parts = urlsplit(url.encode().decode())  # which refuses surrogates
        query = dict(parse_qsl(parts.query, keep_blank_values=True, errors="strict"))
    except ValueError:
        raise InvalidStore(_MALFORMED) from None
    login, _, places = parts.netloc.rpartition("@")
    hosts = [match for place in places.split(",") if (match := _HOST.fullmatch(place))]
    if "#" in url or "@" in login + parts.path or len(hosts) <= places.count(","):
        raise InvalidStore(_MALFORMED)
    if "ssl" in query:  # as SQLAlchemy has it for asyncpg
        query.setdefault("sslmode", query.pop("ssl"))
    if query.keys() - {*_OPTIONS, *_IGNORED}:
        raise InvalidStore(f"the options of a PostgreSQL URL are {', '.join(_OPTIONS)}")
    if query.get("sslrootcert") == "system":
        query["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
        if query.setdefault("sslmode", "verify-full") != "verify-full":
            raise InvalidStore("a PostgreSQL URL with sslrootcert=system needs sslmode=verify-full")
    user, _, password = login.partition(":")
    address = {
        "user": user,
        "password": password,
        "host": ",".join(host[1] for host in hosts),
        "port": ",".join(host[2] or "" for host in hosts),
        "dbname": parts.path[1:],
    }
    options = {name: unquote(value) for name, value in address.items()}
    return options | {name: value for name, value in query.items() if name not in _IGNORED}


def dsns_of(options: dict[str, str]) -> list[str]:
    """One URL for each host. The driver fills in what is blank."""
    hosts, ports = options["host"].split(","), options["port"].split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise InvalidStore("a PostgreSQL URL has one port, or one for each host")
    return [
        "postgresql://?" + urlencode(options | {"host": host, "port": port}, quote_via=quote)
        for host, port in zip(hosts, ports, strict=True)
    ]
