"""Which index is a task's.

A task's id need not be unique: tenants, and agents that cannot be told apart by name, may each
count from 1. So an index has a row of names that it may take, and remembers whose task it is for.
Where that leaves a doubt, the task is taken to have no log.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import msgspec

from midstream.a2a.types import is_from_user
from midstream.a2a.versions import Json
from midstream.asgi._agent._asking import Agent, Refusal, caller_of
from midstream.asgi._agent._calls import Call, Endpoint, text_field
from midstream.asgi._agent._index import Claim, Index
from midstream.asgi._types import Scope
from midstream.hub._session import Session

# These differ between two requests of one sender, and say nothing of who that is.
_INCIDENTAL_HEADERS = (
    *(b"connection", b"keep-alive", b"user-agent", b"cache-control", b"pragma", b"sec-fetch-"),
    *(b"traceparent", b"tracestate", b"baggage", b"sentry-trace", b"x-b3-", b"x-amzn-trace-id"),
    *(b"x-request-id", b"x-correlation-id", b"x-forwarded-for", b"x-real-ip", b"via"),
)


class Origin(msgspec.Struct, frozen=True):
    """Whose task an index is for. It is the index's `meta`, so a new field needs a default."""

    endpoint: Endpoint
    sender: str  # a hash of the request's query and headers, its host and credentials among them
    instance: str  # as in `Agent`
    context_id: str  # this and the next are empty if the agent did not say
    first_message_id: str


@dataclass(frozen=True)
class Locator:
    """Finds the index of a task that the agent has shown to the sender of one request."""

    session: Session
    agent: Agent
    scope: Scope
    call: Call
    key: tuple[str, str, str]  # the agent's name, where it is mounted, and the task's id
    origin: Origin
    message_ids: list[str]

    @classmethod
    async def of(
        cls, session: Session, agent: Agent, scope: Scope, call: Call, task_id: str, shown: Json
    ) -> Self:
        """`shown` is the task, or the first event of one of its turns."""
        key = await agent.name(scope), scope.get("root_path", ""), task_id
        query, headers = caller_of(scope)
        telling = sorted(pair for pair in headers if not pair[0].startswith(_INCIDENTAL_HEADERS))
        said = _user_message_ids(shown)
        origin = Origin(
            call.endpoint,
            _digest(key, query, telling),
            agent.instance,
            text_field(shown, "contextId"),
            said[0] if said else "",
        )
        return cls(session, agent, scope, call, key, origin, said)

    async def find(self) -> Index | None:
        """The task's index, if it has one."""
        index, _ = await self._survey(self.call.endpoint, is_new=False)
        return index

    async def claim(self, patience: float, *, is_new: bool) -> Claim | None:
        """As `Index.claim`. A task that `is_new` never joins the log of someone else's."""
        # Nearly every new task gets the first name, so that is tried without looking.
        index, vacant = None, self._index() if is_new else None
        while vacant is None or (claim := await vacant.create()) is None:
            index, vacant = await self._survey(self.call.endpoint, is_new=is_new)
            if index is not None:
                return await index.claim(patience)
            if vacant is None:
                return None
        return claim

    async def _survey(
        self, endpoint: Endpoint, *, is_new: bool
    ) -> tuple[Index | None, Index | None]:
        """The task's index at `endpoint`, and the first one of its row that does not exist."""
        row = self._row(endpoint)
        pages = await self.session.log.read([(index.stream_id, 0) for index in row], 0)
        vacant = next((index for page, index in zip(pages, row, strict=True) if not page), None)
        taken = [(page.record, index) for page, index in zip(pages, row, strict=True) if page]
        taken.sort(key=lambda pair: pair[0].created_at, reverse=True)
        here: list[Index] = []
        senders_own: list[Index] = []
        elsewhere = None
        for record, index in taken:
            origin = msgspec.json.decode(record.meta, type=Origin)
            if not self._may_be_of(origin):
                continue
            if origin.endpoint.place != endpoint.place:
                elsewhere = origin.endpoint
                continue
            here.append(index)
            if origin.sender == self.origin.sender:
                if origin.instance == self.origin.instance:
                    return index, vacant
                senders_own.append(index)
        if is_new:
            return None, vacant
        if likeliest := senders_own or here:
            return likeliest[0] if len(likeliest) == 1 else None, vacant
        if elsewhere and endpoint is self.call.endpoint and await self._is_also_at(elsewhere):
            return (await self._survey(elsewhere, is_new=False))[0], vacant
        return None, vacant

    def _row(self, endpoint: Endpoint) -> list[Index]:
        """The names that the index may take, in order.

        The first leaves the endpoint out, since the path of an agent's one binding says nothing of
        the other's. The next come in pairs: a request may lack the context id or come with other
        headers, and then miss the later names, but it still sees that there is more than one task.
        """
        place, context_id = endpoint.place, self.origin.context_id
        groups = [(place, ""), (place, context_id)] if context_id else [(place, "")]
        pairs = [self._index(*group, half) for group in groups for half in (0, 1)]
        return [self._index(), *pairs, self._index(place, self.origin.sender)]

    def _index(self, *names: object) -> Index:
        # The id is not of the generated form, so no request can name it.
        meta = msgspec.json.encode(self.origin).decode()
        return Index(self.session, "a2a_" + _digest(self.key, *names), meta)

    def _may_be_of(self, origin: Origin) -> bool:
        ours = self.origin
        if origin.context_id and ours.context_id and origin.context_id != ours.context_id:
            return False
        if origin.sender == ours.sender or not (origin.first_message_id and self.message_ids):
            return True
        return origin.first_message_id in self.message_ids

    async def _is_also_at(self, other: Endpoint) -> bool:
        if not other.may_be_other_binding_of(self.call.endpoint):
            return False
        # In case it is another agent's after all, the caller must be let in there too.
        task = await self.agent.get_task(self.scope, other, self.call.envelope, self.key[-1])
        return not isinstance(task, Refusal)


def _user_message_ids(task: Json) -> list[str]:
    history = task.get("history")
    return [
        text_field(message, "messageId")
        for message in (history if isinstance(history, list) else ())
        if is_from_user(text_field(message, "role"))
    ]


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:40]
