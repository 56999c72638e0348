"""The three ways in which A2A spells an event, and the way from each to the others.

Everything here works in place on decoded JSON, and passes over what has an unexpected shape:
unknown fields survive, and validation is left to whoever needs it.
"""

import base64
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from midstream.a2a.types import is_terminal, phase_of

Json = dict[str, Any]


class Spelling(StrEnum):
    V1 = "1.0"
    """Both bindings: `{"statusUpdate": {...}}`."""
    V03_JSONRPC = "0.3-jsonrpc"
    """`{"kind": "status-update", ...}`, with states and roles in lower case."""
    V03_REST = "0.3-rest"
    """Like 1.0, but with `content` for a message's parts, and files and data one level down."""


_KINDS = {
    "task": "task",
    "message": "message",
    "statusUpdate": "status-update",
    "artifactUpdate": "artifact-update",
}
_KEYS = {kind: key for key, kind in _KINDS.items()}
_FILE_FIELDS = {
    Spelling.V03_JSONRPC: {
        "raw": "bytes",
        "url": "uri",
        "mediaType": "mimeType",
        "filename": "name",
    },
    Spelling.V03_REST: {
        "raw": "fileWithBytes",
        "url": "fileWithUri",
        "mediaType": "mimeType",
        "filename": "name",
    },
}


def unwrap(result: object) -> tuple[str, Json] | None:
    """An event's key in a 1.0 `StreamResponse`, and its own fields. `None` if it is no event."""
    if not isinstance(result, dict):
        return None
    if isinstance(kind := result.get("kind"), str):
        return (_KEYS[kind], result) if kind in _KEYS else None
    # Some 0.3 servers leave `kind` out, and GetTask gives a bare task.
    if "artifact" in result:
        return "artifactUpdate", result
    if "status" in result and ("taskId" in result or "id" in result):
        return "statusUpdate" if "taskId" in result else "task", result
    if _is_message(result):
        return "message", result
    for key, fields in result.items():
        # Other protocols have a "message" too, such as Anthropic's `message_start`.
        if key in _KINDS and isinstance(fields, dict) and (key != "message" or _is_message(fields)):
            return key, fields
    return None


def _is_message(fields: Json) -> bool:
    return "messageId" in fields or "parts" in fields


def is_v03_rest(key: str, event: Json) -> bool:
    """Whether a wrapped event has a field that tells 0.3 from 1.0. Many have none."""
    return "final" in event or any(
        "content" in member or "file" in member for _, member in _members(key, event)
    )


def upgrade(key: str, event: Json, source: Spelling) -> None:
    """Gives an event the fields of 1.0. States and roles stay as they were sent."""
    for name, member in _members(key, event):
        if None in member.values():
            for field in [field for field, value in member.items() if value is None]:
                del member[field]
        if source is Spelling.V1:
            continue
        member.pop("kind", None)
        member.pop("final", None)
        if name == "message" and "content" in member:
            member["parts"] = member.pop("content")
        elif name == "part":
            _upgrade_part(member, source)


def translate(key: str, event: Json, source: Spelling, target: Spelling) -> Json:
    """The event as a `result` in another spelling."""
    upgrade(key, event, source)
    for name, member in list(_members(key, event)):
        if name == "status" and isinstance(state := member.get("state"), str):
            member["state"] = _spell_state(state, target)
            if key == "statusUpdate" and target is not Spelling.V1:
                event["final"] = is_terminal(state)
        elif name == "message":
            _spell_message(member, target)
        elif name == "part" and target is not Spelling.V1:
            _downgrade_part(member, target)
    return wrap(key, event, target)


def wrap(key: str, event: Json, spelling: Spelling) -> Json:
    """The reverse of `unwrap`."""
    return {**event, "kind": _KINDS[key]} if spelling is Spelling.V03_JSONRPC else {key: event}


_CHILDREN = {
    "task": (("status", "status"), ("artifacts", "artifact"), ("history", "message")),
    "statusUpdate": (("status", "status"),),
    "artifactUpdate": (("artifact", "artifact"),),
    "status": (("message", "message"),),
    "message": (("parts", "part"), ("content", "part")),
    "artifact": (("parts", "part"),),
    "part": (),
}


def _members(name: str, value: Json) -> Iterator[tuple[str, Json]]:
    """An object and the protocol's objects within it, each with the name of its type."""
    yield name, value
    for field, child_name in _CHILDREN[name]:
        children = value.get(field)
        for child in children if isinstance(children, list) else (children,):
            if isinstance(child, dict):
                yield from _members(child_name, child)


def _upgrade_part(part: Json, source: Spelling) -> None:
    if isinstance(file := part.pop("file", None), dict):
        part.update({new: file[old] for new, old in _FILE_FIELDS[source].items() if old in file})
        if source is Spelling.V03_REST and isinstance(raw := part.get("raw"), str):
            part["raw"] = _undo_second_base64(raw)
    elif source is Spelling.V03_REST and isinstance(data := part.get("data"), dict):
        part["data"] = data.get("data", {})


def _downgrade_part(part: Json, target: Spelling) -> None:
    file = {old: part.pop(new) for new, old in _FILE_FIELDS[target].items() if new in part}
    if "text" in part:
        kind = "text"
    elif "data" in part:
        kind = "data"
        # 0.3 allows only objects as data.
        data = part["data"] if isinstance(part["data"], dict) else {"value": part["data"]}
        part["data"] = {"data": data} if target is Spelling.V03_REST else data
    else:
        kind = "file"
        part["file"] = file
        if isinstance(raw := file.get("fileWithBytes"), str):
            file["fileWithBytes"] = base64.b64encode(raw.encode()).decode()
    if target is Spelling.V03_JSONRPC:
        part["kind"] = kind


def _undo_second_base64(raw: str) -> str:
    """Over HTTP+JSON the 0.3 SDKs put base64 text into a bytes field, which is encoded again."""
    try:
        inner = base64.b64decode(raw, validate=True)
        base64.b64decode(inner, validate=True)
    except ValueError:
        return raw
    return inner.decode()


def _spell_message(message: Json, target: Spelling) -> None:
    if isinstance(role := message.get("role"), str):
        role = role.lower().removeprefix("role_")
        message["role"] = role if target is Spelling.V03_JSONRPC else f"ROLE_{role.upper()}"
    if target is Spelling.V03_JSONRPC:
        message["kind"] = "message"
    elif target is Spelling.V03_REST and "parts" in message:
        message["content"] = message.pop("parts")


def _spell_state(state: str, target: Spelling) -> str:
    phase = phase_of(state)
    if target is Spelling.V03_JSONRPC:
        return phase
    if phase == "unknown":
        phase = "unspecified"
    elif phase == "canceled" and target is Spelling.V03_REST:
        phase = "cancelled"
    return f"TASK_STATE_{phase.upper().replace('-', '_')}"
