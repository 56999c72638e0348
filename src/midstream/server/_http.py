"""The bits of raw ASGI that the server's parts share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.responses import Response

from midstream.asgi._delivery import fire_on_disconnect
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._types import Receive
from midstream.hub._reply import error_json


def error_response(status: int, type: str, message: str) -> Response:
    """An error in the form that the middleware's have, and that SDKs show to their users."""
    headers = {"Cache-Control": "no-store"}
    return Response(error_json(type, message), status, headers, "application/json")


@asynccontextmanager
async def until_disconnect(receive: Receive) -> AsyncIterator[None]:
    """End the block quietly on `http.disconnect`. Any request body is discarded meanwhile."""
    interrupt = Interrupt()
    watcher = asyncio.create_task(fire_on_disconnect(receive, interrupt))
    try:
        async with interrupt:
            yield
    finally:
        watcher.cancel()
