"""The server's own area, `/_midstream/`."""

import hmac
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from midstream.asgi._types import App, Receive, Scope, Send
from midstream.hub import Hub
from midstream.server._health import Health
from midstream.server._http import error_response
from midstream.server._metrics import Metrics

PREFIX = "/_midstream"

_NO_STORE = {"Cache-Control": "no-store"}


def admin_app(hub: Hub, metrics: Metrics, token: str, routes: Sequence[BaseRoute] = ()) -> App:
    """The health check, and behind `token` the metrics and `routes`, all relative to `PREFIX`."""
    health = Health(hub)

    async def report_health(request: Request) -> Response:
        if await health.check():
            return JSONResponse({"status": "ok"}, headers=_NO_STORE)
        return error_response(503, "store_unavailable", "The store takes no new streams.")

    async def report_metrics(request: Request) -> Response:
        return Response(metrics.render(), 200, _NO_STORE, CONTENT_TYPE_PLAIN_0_0_4)

    guarded = Mount(
        PREFIX,
        routes=[Route("/metrics", report_metrics), *routes],
        middleware=[Middleware(NeedsToken, token)],
    )
    return Starlette(routes=[Route(f"{PREFIX}/health", report_health), guarded])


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
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)
