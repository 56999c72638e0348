"""Network failures that httpx2 lets through as exceptions of other kinds."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

import httpx2


@contextmanager
def network_errors(request: httpx2.Request) -> Iterator[None]:
    """Make a `NetworkError` of whatever the socket layer raises, but not of a hook's errors.

    Under uvloop, a connection that is reset as it opens gives an `AttributeError` in anyio.
    """
    try:
        yield
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(module.startswith("httpcore2._backends.") for module in modules):
            raise httpx2.NetworkError("the connection broke", request=request) from error
        raise
