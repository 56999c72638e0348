"""Turns a failed import of an optional dependency into one line that names its extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from midstream.errors import MissingExtra


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed: install midstream with its '{extra}' extra, "
            f"midstream[{extra}]"
        ) from None
