"""ASGI middleware that makes event streams resumable."""

from midstream.asgi._resumable import Resumable

__all__ = ["Resumable"]
