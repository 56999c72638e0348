"""The server's own area, `/_midstream/`."""

import hmac
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from midstream.asgi.messages import App, Receive, Scope, Send
from midstream.hub import Hub
from midstream.server._health import Health
from midstream.server._http import error_response
from midstream.server._metrics import Metrics
from midstream.server.console import api_routes, page_response, static_routes

PREFIX = "/_midstream"
CLIENT_PATH = f"{PREFIX}/client.js"

_NO_STORE = {"Cache-Control": "no-store"}


def admin_app(hub: Hub, metrics: Metrics, token: str) -> App:
    """The health check, the client and the console's files; behind `token`, metrics and data."""
    health = Health(hub)

    async def report_health(request: Request) -> Response:
        if await health.check():
            return JSONResponse({"status": "ok"}, headers=_NO_STORE)
        return error_response(503, "store_unavailable", "The store takes no new streams.")

    async def report_metrics(request: Request) -> Response:
        return Response(metrics.render(), 200, _NO_STORE, CONTENT_TYPE_PLAIN_0_0_4)

    async def add_slash(request: Request) -> Response:
        # Relative, so that it holds behind a proxy's prefix.
        query = request.scope["query_string"].decode("latin-1")
        return RedirectResponse(f".{PREFIX}/{query and '?'}{query}", headers=_NO_STORE)

    guarded = Mount(
        PREFIX,
        routes=[
            Route("/", page_response(), methods=["GET"]),
            Route("/metrics", report_metrics),
            *api_routes(hub),
        ],
        middleware=[Middleware(NeedsToken, token)],
    )
    public = [
        Route(f"{PREFIX}/health", report_health),
        Route(CLIENT_PATH, _browser_client(), methods=["GET"]),
        Route(PREFIX, add_slash),
    ]
    return Starlette(routes=[*public, *static_routes(PREFIX), guarded])


def _browser_client() -> Response:
    """A page of any origin may import it."""
    # Found from the top package, since importing `midstream.client` loads httpx2.
    module = files("midstream").joinpath("client", "browser", "client.js")
    headers = {"Access-Control-Allow-Origin": "*", "Cache-Control": "no-cache"}
    return Response(module.read_bytes(), 200, headers, "text/javascript")


class NeedsToken:
    """Takes the token as `Authorization: Bearer` or as `?token=`."""

    def __init__(self, app: App, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offers = bearer if scheme.lower() == "bearer" else "", request.query_params.get("token", "")
        if any(hmac.compare_digest(offer.strip().encode(), self._token) for offer in offers):
            await self._app(scope, receive, send)
            return
        refusal = error_response(401, "unauthorized", "This needs the token that serve printed.")
        if scope["path"] == f"{PREFIX}/" and "text/html" in request.headers.get("accept", ""):
            refusal = page_response(401)  # which has the token from before a reload, or asks for it
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)
