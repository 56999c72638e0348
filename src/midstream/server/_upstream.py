"""Where the upstream is: its URL, the proxy on the way, and how paths map to it and back."""

import re
import urllib.request
from base64 import b64encode
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from midstream.asgi.messages import Headers, Scope
from midstream.server.settings import CannotServe

_PORTS = {"http": 80, "https": 443}
_PARENT_SEGMENT = re.compile(rb"[/\\]\.\.(?:[/\\;]|$)")
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"


@dataclass(frozen=True)
class UrlOrigin:
    scheme: str
    host: str  # in ASCII, and without brackets
    port: int

    @classmethod
    def of(cls, url: SplitResult) -> "UrlOrigin":
        """Raises `ValueError` unless `url` is an HTTP URL."""
        if url.scheme not in _PORTS or not url.hostname:
            raise ValueError("not an HTTP URL")
        host = url.hostname.encode("idna").decode()
        return cls(url.scheme, host, _PORTS[url.scheme] if url.port is None else url.port)

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(f":{_PORTS[self.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True, repr=False)
class Proxy:
    origin: UrlOrigin
    headers: Headers  # its credentials


class Upstream:
    """The one server that requests go to. Its `str` is safe to print."""

    def __init__(self, url: str) -> None:
        # No message quotes a URL, which may hold a key.
        try:
            base = urlsplit(url.strip())
            self.origin = UrlOrigin.of(base)
            self._prefix = quote(base.path, _URL_PUNCTUATION).rstrip("/")
            self._query = quote(base.query, _URL_PUNCTUATION)
        except ValueError:
            raise CannotServe("the upstream must be a URL such as http://127.0.0.1:8000") from None
        if base.username or base.password:
            raise CannotServe("the upstream's URL cannot hold credentials: clients send their own")
        self.proxy = _proxy_for(self.origin)

    def __str__(self) -> str:
        through = f" through {self.proxy.origin}" if self.proxy else ""
        return f"{self.origin}{self._prefix}{through}"

    def url_for(self, scope: Scope) -> str | None:
        """The request's path and query as sent, appended; `None` if they would lead outside."""
        path: bytes = scope["raw_path"]
        if not path.startswith(b"/"):
            return None
        if self._prefix and _PARENT_SEGMENT.search(unquote_to_bytes(path)):
            return None
        query = "&".join(filter(None, (self._query, scope["query_string"].decode("latin-1"))))
        return f"{self.origin}{self._prefix}{path.decode()}{query and '?'}{query}"

    def on_relay(self, location: str, asked: str) -> str:
        """A `Location` in the answer to the URL `asked`, led back to the relay if it is ours.

        It is made relative to the client's URL, so that it holds behind a proxy's prefix too.
        """
        try:
            url = urlsplit(urljoin(asked, location))
            if UrlOrigin.of(url) != self.origin or not f"{url.path}/".startswith(
                f"{self._prefix}/"
            ):
                return location
        except ValueError:
            return location
        depth = urlsplit(asked).path.removeprefix(self._prefix).count("/") - 1
        path = ("../" * depth or "./") + url.path.removeprefix(self._prefix)[1:]
        # The relay adds the upstream's own query to the next request too.
        own = self._query.split("&")
        query = "&".join(pair for pair in url.query.split("&") if pair not in own)
        return SplitResult("", "", path, query, url.fragment).geturl()


def _proxy_for(origin: UrlOrigin) -> Proxy | None:
    """The proxy that `HTTPS_PROXY` or `HTTP_PROXY` names, unless `NO_PROXY` has the host."""
    address = urllib.request.getproxies().get(origin.scheme, "").strip()
    if not address or urllib.request.proxy_bypass(f"{origin.host}:{origin.port}"):
        return None
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        proxy = UrlOrigin.of(url)
    except ValueError:
        variable = f"{origin.scheme.upper()}_PROXY"
        raise CannotServe(f"{variable} must be a URL such as http://proxy:3128") from None
    if url.username is None:
        return Proxy(proxy, [])
    credentials = unquote_to_bytes(f"{url.username}:{url.password or ''}")
    return Proxy(proxy, [(b"proxy-authorization", b"Basic " + b64encode(credentials))])
