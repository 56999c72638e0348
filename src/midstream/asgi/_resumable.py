"""The middleware that makes an app's event streams resumable."""

from collections.abc import Callable

from midstream.asgi._delivery import deliver
from midstream.asgi._exchange import Exchange
from midstream.asgi._host import Host
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._ownership import Owner, credentials, may_read
from midstream.asgi._request import Target, find_target, hide_stream_id, is_browser
from midstream.asgi._types import App, Message, Receive, Scope, Send
from midstream.hub import Hub, Reply
from midstream.hub._endings import CANCELLED
from midstream.hub._feed import unknown
from midstream.hub._reply import REFUSABLE, error_reply, plain_reply, position, refusal, resume
from midstream.hub._session import Session
from midstream.sse.wire import is_generated
from midstream.stores.contract import Record


class Resumable:
    """Makes the `200 text/event-stream` responses of an ASGI app resumable.

    Put it inside the app's CORS and authentication middleware, so that they apply to resumes.

    - `include`: a function of the ASGI scope that says which requests' responses to take.
    - `owner`: a function of the scope, sync or async, whose result a later request must share with
      the first; `None` as the result leaves the stream open to whoever knows its id. The default
      is the request's credentials.
    - `replace_ids`: also take responses that set their own event ids, and replace those.
    - `abandon_after`: seconds without a reader on any worker until a stream is cancelled.
    - `max_readerless`: past so many streams without a reader, one whose client leaves is cancelled.
    - `shutdown_grace`: seconds that the lifespan's shutdown waits for streams whose client left.
    """

    def __init__(
        self,
        app: App,
        hub: Hub,
        *,
        include: Callable[[Scope], bool] | None = None,
        owner: Owner = credentials,
        replace_ids: bool = False,
        abandon_after: float | None = 600,
        max_readerless: int = 10_000,
        shutdown_grace: float = 5,
    ) -> None:
        self.app = app
        self._include = include
        self._host = Host(hub, owner, replace_ids, abandon_after, max_readerless, shutdown_grace)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, self._noticing_shutdown(receive), send)
        elif scope["type"] != "http":
            await self.app(scope, receive, send)
        elif (target := find_target(scope)) and (target.looks_generated or self._includes(scope)):
            interrupt = Interrupt()
            reply = await self._answer(scope, target, interrupt)
            hide_stream_id(scope)
            await deliver(reply, receive, send, interrupt)
        elif scope["method"] not in ("HEAD", "OPTIONS") and self._includes(scope):
            await self._call_app(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _includes(self, scope: Scope) -> bool:
        return self._include is None or self._include(scope)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._host, scope, receive, send).run(self.app)

    def _noticing_shutdown(self, receive: Receive) -> Receive:
        async def notice() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await self._host.shut_down()
            return message

        return notice

    async def _answer(self, scope: Scope, target: Target, interrupt: Interrupt) -> Reply:
        stream_id, method = target.stream_id, scope["method"]
        cancels = method == "DELETE" and target.by_location
        if not (method == "GET" or cancels or target.last_event_id):
            reply = error_reply(405, "method_not_allowed", "Use GET or DELETE.")
            reply.headers["Allow"] = "GET, DELETE"
            return reply
        try:
            session, record = await self._find(scope, stream_id)
            if cancels:
                await self._cancel(session, stream_id, record)
                return plain_reply(204)
            return await self._resume(session, scope, target, record, interrupt)
        except REFUSABLE as error:
            return refusal(error, self._host.hub._limits, browser=is_browser(scope))

    async def _find(self, scope: Scope, stream_id: str) -> tuple[Session, Record]:
        """The stream, if it is one that the sender of this request may read."""
        if not is_generated(stream_id):
            raise unknown(stream_id)
        session = await self._host.hub._session()
        record = await session.record(stream_id)
        if not await may_read(self._host.owner, scope, stream_id, record.meta):
            raise unknown(stream_id)
        return session, record

    async def _cancel(self, session: Session, stream_id: str, record: Record) -> None:
        await session.end(stream_id, CANCELLED)

    async def _resume(
        self, session: Session, scope: Scope, target: Target, record: Record, interrupt: Interrupt
    ) -> Reply:
        seq = position(target.stream_id, target.last_event_id)
        return resume(session, target.stream_id, record, seq, interrupt.fire)
