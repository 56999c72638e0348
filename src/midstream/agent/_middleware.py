"""The middleware that makes an A2A agent's streams resumable."""

import logging
from collections.abc import Callable

from midstream.asgi._agent._asking import Agent
from midstream.asgi._agent._calls import Body, Call, parse_call
from midstream.asgi._agent._exchange import CallExchange, CallMeta, TurnExchange
from midstream.asgi._agent._resuming import Resumer, refuse_call
from midstream.asgi._delivery import deliver
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._ownership import Owner, credentials
from midstream.asgi._request import Target, find_target, header
from midstream.asgi._resumable import Resumable
from midstream.asgi._types import App, Receive, Scope, Send
from midstream.hub import Hub, Reply
from midstream.hub._feed import unknown
from midstream.hub._reply import REFUSABLE
from midstream.hub._session import Session
from midstream.sse import resume_from
from midstream.stores.contract import Record
from midstream.stores.limits import MIB

logger = logging.getLogger("midstream.asgi")


class ResumableAgent(Resumable):
    """Gives an A2A server's events the ids `<task_id>:<seq>`, and replays from `Last-Event-ID`.

    It takes protocol 1.0 and 0.3, over JSON-RPC and HTTP+JSON, and leaves other requests alone.
    Before a replay by task id, the agent must answer the caller's `GetTask` with that task.

    - `name`: keeps this agent's logs apart from others' on the hub, and must be the same on every
      worker. The default is the name on the agent's card.
    - `max_request_bytes`: how much of a request's body is read to see what it calls. The stream of
      a larger request is resumable by its location only.

    The rest is as for `Resumable`, except that `abandon_after` and `max_readerless` apply only to
    subscriptions: a task's turn is logged to its end.
    """

    def __init__(
        self,
        app: App,
        hub: Hub,
        *,
        name: str | None = None,
        include: Callable[[Scope], bool] | None = None,
        owner: Owner = credentials,
        max_request_bytes: int = 64 * MIB,
        abandon_after: float | None = 600,
        max_readerless: int = 10_000,
        shutdown_grace: float = 5,
    ) -> None:
        super().__init__(
            app,
            hub,
            include=include,
            owner=owner,
            replace_ids=True,
            abandon_after=abandon_after,
            max_readerless=max_readerless,
            shutdown_grace=shutdown_grace,
        )
        self._agent = Agent(app, name)
        self._max_request_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "POST") or not self._includes(scope):
            await super().__call__(scope, receive, send)
            return
        target = find_target(scope)
        body, call = Body(receive), None
        if target is None or not target.by_location:
            is_post = scope["method"] == "POST"
            fields = await body.read_object(self._max_request_bytes) if is_post else None
            call = parse_call(scope, fields)
        if call is not None:
            await self._serve(call, target, scope, body.receive, send)
        elif body.too_large and target is None:
            logger.warning("A request is over max_request_bytes, so its events get no task ids")
            await super()._call_app(scope, body.receive, send)
        else:
            await super().__call__(scope, body.receive, send)

    async def _serve(
        self, call: Call, target: Target | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        last_event_id = header(scope, b"last-event-id")
        position = resume_from(last_event_id) if call.subscribes else None
        if position is not None and position[0] == call.task_id:
            target = None  # whatever the task's id looks like
        if target is None and position is None:
            exchange = (
                CallExchange(self._host, call, scope, receive, send)
                if call.subscribes
                else TurnExchange(self._host, self._agent, call, scope, receive, send)
            )
            await exchange.run(self.app)
            return
        interrupt = Interrupt()
        resumer = Resumer(self._host, self._agent, scope, interrupt)
        try:
            if target is None:
                reply = await resumer.replay(call, last_event_id)
            else:
                _, record = await self._find(scope, target.stream_id)
                if (stored := CallMeta.of(record)) is None:
                    raise unknown(target.stream_id)
                reply = await resumer.resume(target, record, stored, call)
        except REFUSABLE as error:
            reply = refuse_call(error, call, scope, self._host.hub._limits)
        await deliver(reply, receive, send, interrupt)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def _cancel(self, session: Session, stream_id: str, record: Record) -> None:
        # A turn is its task's log, which others may read, and only CancelTask ends a task.
        if (stored := CallMeta.of(record)) is None or stored.call.subscribes:
            await super()._cancel(session, stream_id, record)

    async def _resume(
        self, session: Session, scope: Scope, target: Target, record: Record, interrupt: Interrupt
    ) -> Reply:
        if (stored := CallMeta.of(record)) is None:
            return await super()._resume(session, scope, target, record, interrupt)
        resumer = Resumer(self._host, self._agent, scope, interrupt)
        return await resumer.resume(target, record, stored)
