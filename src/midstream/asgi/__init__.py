"""ASGI middleware that makes event streams resumable."""

from midstream.asgi._agent import ResumableAgent
from midstream.asgi._resumable import Resumable

__all__ = ["Resumable", "ResumableAgent"]
