"""ASGI middleware that makes event streams resumable."""

from typing import TYPE_CHECKING

from midstream.asgi._resumable import Resumable

if TYPE_CHECKING:
    from midstream.agent import ResumableAgent

__all__ = ["Resumable", "ResumableAgent"]


def __getattr__(name: str) -> object:
    # The agent layer is built on this package, so it can be loaded only afterwards.
    if name != "ResumableAgent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from midstream.agent import ResumableAgent

    return ResumableAgent
