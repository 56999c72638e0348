"""Which hosts and origins are served, so that a stranger's web page cannot use the server."""

import re
from collections.abc import Collection
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.middleware.cors import CORSMiddleware

from midstream.asgi.messages import App, Receive, Scope, Send, header
from midstream.server._admin import CLIENT_PATH
from midstream.server._http import error_response

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


def host_of(authority: str) -> str:
    """The name or address in `host[:port]`, in lower case; empty if that is not its form."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else ""


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


class Guard:
    """Refuses foreign hosts and origins, and answers the allowed origins with CORS headers.

    A server that is `public`, not bound to loopback, takes any host unless `hosts` names some.
    """

    def __init__(
        self, app: App, hosts: Collection[str], origins: Collection[str], *, public: bool
    ) -> None:
        self._app = app
        self._hosts = hosts
        self._origins = origins
        self._public = public
        self._any_host = "*" in hosts or (public and not hosts)
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # only allowed origins get that far
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Midstream-Location", "Midstream-Heartbeat", "*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authority, origin = header(scope, b"host"), header(scope, b"origin")
        app: App
        if authority is not None and not self._allows_host(host_of(authority)):
            app = error_response(403, "forbidden_host", "This Host needs --allow-host.")
        elif origin is None or scope["path"] == CLIENT_PATH:
            app = self._app
        elif self._allows_origin(origin.lower(), (authority or "").lower()):
            app = self._with_cors
        else:
            app = error_response(403, "forbidden_origin", "This Origin needs --allow-origin.")
        await app(scope, receive, send)

    def _allows_host(self, host: str) -> bool:
        if self._any_host or host in self._hosts or is_loopback(host):
            return True
        # Health checks come by address, and only a name can be pointed here by someone else.
        return self._public and _address(host) is not None

    def _allows_origin(self, origin: str, own_authority: str) -> bool:
        if "*" in self._origins or origin in self._origins:
            return True
        authority = origin.partition("://")[2]
        return bool(authority) and (authority == own_authority or is_loopback(host_of(authority)))
