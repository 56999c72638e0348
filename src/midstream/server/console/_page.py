"""The page's files. They hold no data, so anyone may load them."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
# Not `mimetypes`: a machine's own table may give scripts a type that browsers refuse.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def page_response(status: int = 200) -> Response:
    return Response((_STATIC / "index.html").read_bytes(), status, HEADERS, "text/html")


def static_routes(prefix: str) -> list[Route]:
    """One route for each file, so that no request names a path on the disk."""
    return [
        Route(
            f"{prefix}/static/{file.name}",
            Response(file.read_bytes(), 200, HEADERS, _MEDIA_TYPES[file.suffix]),
            methods=["GET"],
        )
        for file in _STATIC.iterdir()
        if file.suffix in _MEDIA_TYPES
    ]
