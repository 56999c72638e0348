"""Which log is a task's.

A task's id need not be unique: tenants may each count from 1. So a log is found only under a key
that proves it to be the caller's. Each key is made of the task's id and one proof:

- An id that cannot be guessed, which the agent has shown to this caller: the task's own, its
  context's, or that of a message in its history.
- What `task_key=` returns for the request, or else its credentials. If several senders share those
  and a task id, each keeps a key of its own, and the shared one names no log any more.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import msgspec

from midstream.a2a.types import is_from_user
from midstream.a2a.versions import Json
from midstream.agent import _format1
from midstream.agent._asking import Agent, NoTask, caller_of
from midstream.agent._calls import Call, Endpoint, text_field
from midstream.agent._turns import TaskLog, find_entered
from midstream.asgi import access
from midstream.asgi.messages import Scope
from midstream.hub.interface import Session, key_name

SHARED = "shared"  # what a key is bound to once it fits two logs

_MOST_MESSAGES = 16  # from each end of a history
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-([0-9a-f])[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", re.I)
_LONG_HEX = re.compile(r"[0-9a-f]{32,}", re.I)
_TOKEN = re.compile(r"[\w-]{20,}", re.ASCII)


def is_unguessable(id: str) -> bool:
    """Whether an id looks random: a UUID of version 4 or 7, 128 bits in hex, or a long token."""
    if found := _UUID.search(id):
        return found[1] in "47" and len(set(found[0])) > 8
    if found := _LONG_HEX.search(id):
        return len(set(found[0])) >= 8 and not found[0].isdigit()
    return any(map(_is_jumbled, _TOKEN.findall(id[:200])))


def _is_jumbled(token: str) -> bool:
    """Unlike words, dates and counters, random text keeps changing between cases and digits."""
    changes = sum(
        (a.isdigit() and b.isalpha())
        or (a.isalpha() and b.isdigit())
        or (a.islower() and b.isupper())
        for a, b in pairwise(token)
    )
    return changes >= 6 and len(set(token)) >= 14 and not re.fullmatch(r"[0-9a-f]+", token)


class Origin(msgspec.Struct, frozen=True):
    """Whose task a log is for. Stores keep it with each turn, so a new field needs a default."""

    endpoint: Endpoint
    sender: str  # a hash of the request's query and headers
    context_id: str  # this and the next are empty if the agent did not say
    first_message_id: str
    opening_message_id: str = ""  # of the call that began the log


@dataclass(frozen=True)
class TaskIdentity:
    """A task that the agent has shown to the sender of one request."""

    session: Session
    agent: Agent
    scope: Scope
    call: Call
    task: tuple[str, str, str]  # the agent's name, where it is mounted, and the task's id
    origin: Origin
    message_ids: list[str]
    caller: bytes | None

    @classmethod
    async def of(
        cls,
        session: Session,
        agent: Agent,
        task_key: access.Owner | None,
        scope: Scope,
        call: Call,
        task_id: str,
        shown: Json,
    ) -> Self:
        """`shown` is the task, or the first event of one of its turns."""
        task = await agent.name(scope), scope.get("root_path", ""), task_id
        query, headers = caller_of(scope)
        said = _user_message_ids(shown)
        origin = Origin(
            call.endpoint,
            key_name("sender", task, query, access.telling_headers(headers)),
            text_field(shown, "contextId"),
            said[0] if said else "",
            call.message_id,
        )
        caller = await access.identify(task_key, scope)
        return cls(session, agent, scope, call, task, origin, said, caller)

    @property
    def own_key(self) -> str | None:
        """The log's one key, where the task's own id is proof enough."""
        return key_name("task", self.task) if is_unguessable(self.task[2]) else None

    @property
    def shared_key(self) -> str | None:
        return None if self.caller is None else key_name("task", self.task, "caller", self.caller)

    def keys(self, message_ids: Sequence[str]) -> list[str]:
        """The keys that only this task's log can have, the surest first."""
        if self.own_key is not None:
            return [self.own_key]
        ids = [
            *message_ids[:_MOST_MESSAGES],
            *message_ids[-_MOST_MESSAGES:],
            self.origin.context_id,
        ]
        proofs: list[object] = [id for id in dict.fromkeys(ids) if is_unguessable(id)]
        if self.caller is not None:
            proofs.append((self.caller, self.origin.sender, self.call.endpoint.place))
        return [key_name("task", self.task, proof) for proof in proofs]

    async def find(self, *, is_new: bool = False) -> TaskLog | None:
        """The task's log. A task that `is_new` joins only one that its own sender began."""
        names = self.keys(self.message_ids)
        if self.shared_key and not (is_new or self.own_key):
            names.append(self.shared_key)
        for name, value in zip(names, await self.session.keys.bound(*names), strict=True):
            stream = await find_entered(self.session, value if value != SHARED else None)
            if stream is None:
                continue
            origin = msgspec.convert(stream.meta["origin"], Origin)
            if is_new and origin.sender != self.origin.sender:
                continue
            if name == self.shared_key and not self._has_heard(origin.opening_message_id):
                continue
            if await self._fits(origin, self.origin.sender):
                return TaskLog(self.session, stream.meta["keys"][0])
        return None if is_new else await self._find_in_format_1()

    async def _find_in_format_1(self) -> TaskLog | None:
        sender = _format1.sender_of(self.task, *caller_of(self.scope))
        place, context_id = self.call.endpoint.place, self.origin.context_id
        tied, owned = [], []
        for index in await _format1.indexes(self.session, self.task, place, context_id, sender):
            origin = msgspec.convert(index.meta, Origin)
            turns = await _format1.turns_in(index)
            if not turns or not await self._fits(origin, sender):
                continue
            said = {turn.meta["call"]["message_id"] for turn in turns} | {origin.first_message_id}
            ids = [self.task[2], origin.context_id and context_id, *said & {*self.message_ids}]
            if any(map(is_unguessable, ids)):
                tied.append(index.id)
            elif origin.sender == sender and access.credentials(self.scope) is not None:
                owned.append(index.id)
        if len(found := tied or owned) != 1:
            return None
        return TaskLog(self.session, self.own_key or key_name("log", found[0]), found[0])

    async def _fits(self, origin: Origin, sender: str) -> bool:
        """Whether nothing shows the log to be another task's."""
        context_id, endpoint = self.origin.context_id, self.call.endpoint
        if origin.context_id and context_id and origin.context_id != context_id:
            return False
        if origin.sender != sender and not self._has_heard(origin.first_message_id):
            return False
        if origin.endpoint.place == endpoint.place:
            return True
        if not origin.endpoint.may_be_other_binding_of(endpoint):
            return False
        # In case it is another agent's after all, the caller must be let in there too.
        envelope, task_id = self.call.envelope, self.task[2]
        task = await self.agent.get_task(self.scope, origin.endpoint, envelope, task_id)
        return not isinstance(task, NoTask)

    def _has_heard(self, message_id: str) -> bool:
        """False if the task's history shows that it never got this message."""
        return not (message_id and self.message_ids) or message_id in self.message_ids


def _user_message_ids(task: Json) -> list[str]:
    history = task.get("history")
    return [
        text_field(message, "messageId")
        for message in (history if isinstance(history, list) else ())
        if is_from_user(text_field(message, "role"))
    ]
