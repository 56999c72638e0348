"""The bits of raw ASGI that the server's parts share."""

from starlette.responses import Response

from midstream.hub.interface import error_json


def error_response(status: int, type: str, message: str) -> Response:
    """An error in the form that the middleware's have, and that SDKs show to their users."""
    headers = {"Cache-Control": "no-store"}
    return Response(error_json(type, message), status, headers, "application/json")
