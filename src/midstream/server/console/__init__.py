"""The console: a page of static files, and the routes that it reads the hub through."""

from midstream.server.console._api import api_routes
from midstream.server.console._page import page_response, static_routes

__all__ = ["api_routes", "page_response", "static_routes"]
