"""Whether a task has changed in a way that its log did not see."""

import sys
from datetime import datetime, timedelta
from itertools import pairwise

import msgspec

from midstream.a2a import Reader, Task, TaskProgress, TaskStatus
from midstream.a2a.types import is_terminal
from midstream.a2a.versions import Json, Spelling, upgrade
from midstream.agent._turns import Turn
from midstream.errors import EventsExpired, UnknownStream

# Task stores round timestamps.
_SAME_INSTANT = timedelta(milliseconds=1)


async def has_changed(turns: list[Turn], current: Json, spelling: Spelling) -> bool:
    """Whether `current` shows more than these turns do, which come oldest first."""
    try:
        fields = msgspec.to_builtins(current)  # a copy, since upgrading works in place
        upgrade("task", fields, spelling)
        task = msgspec.convert(fields, Task)
        logged, whole = await _fold(turns)
    except (ValueError, msgspec.ValidationError):
        return True  # What cannot be compared is not known to be the same.
    return (
        _has_other_status(task, logged)
        or _has_unseen_message(task, turns)
        or (whole and _has_other_artifacts(task, logged))
    )


async def _fold(turns: list[Turn]) -> tuple[TaskProgress, bool]:
    """The task by its log, and whether the log still reaches back to the task's beginning."""
    reader = Reader(max_event_bytes=sys.maxsize)  # The writer has applied its own limit.
    whole = turns[0].base == 0
    for turn in turns:
        record = turn.stream.record
        whole = whole and record.first == 0
        reader.task.error = None  # Only the last turn's counts.
        try:
            async for segment in turn.stream.segments(record.first, record.next):
                reader.push(segment.data)
        except (UnknownStream, EventsExpired):
            whole = False
        if record.ending is not None and record.ending.message:
            reader.task.error = record.ending.message
    return reader.task, whole


def _has_other_status(task: Task, logged: TaskProgress) -> bool:
    ours, theirs = logged.status, task.status
    if ours is None:
        return True
    # An agent may send its last status before it stores it, and store `failed` after an error.
    if is_terminal(ours.state) or (logged.error is not None and theirs.phase == "failed"):
        return False
    return ours.phase != theirs.phase or _differ_in_time(ours, theirs) or _says_more(ours, theirs)


def _differ_in_time(ours: TaskStatus, theirs: TaskStatus) -> bool:
    try:
        first, second = (
            datetime.fromisoformat(status.timestamp or "") for status in (ours, theirs)
        )
        return abs(first - second) > _SAME_INSTANT
    except (ValueError, TypeError):
        return False


def _says_more(ours: TaskStatus, theirs: TaskStatus) -> bool:
    return theirs.message is not None and (
        ours.message is None or ours.message.text != theirs.message.text
    )


def _has_unseen_message(task: Task, turns: list[Turn]) -> bool:
    """Whether the user said something, since the log began, that began no logged turn."""
    said = [message.message_id for message in task.history if not message.from_agent]
    logged = {turn.call.message_id for turn in turns}
    return any(earlier in logged and later not in logged for earlier, later in pairwise(said))


def _has_other_artifacts(task: Task, logged: TaskProgress) -> bool:
    texts = {artifact.artifact_id: artifact.text for artifact in logged.artifacts}
    return any(texts.get(artifact.artifact_id) != artifact.text for artifact in task.artifacts)
