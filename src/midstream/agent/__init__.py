"""What is particular to A2A in making an app resumable: a task's log, and replay from it."""

from midstream.agent._middleware import ResumableAgent

__all__ = ["ResumableAgent"]
