"""What is particular to A2A in making an app resumable."""

from midstream.asgi._agent._middleware import ResumableAgent

__all__ = ["ResumableAgent"]
