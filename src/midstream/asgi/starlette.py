"""For routes of Starlette and FastAPI, one of which must be installed."""

from starlette.responses import Response

from midstream.asgi.delivery import deliver_body
from midstream.asgi.messages import Receive, Scope, Send
from midstream.hub import Reply

__all__ = ["ReplyResponse"]


class ReplyResponse(Response):
    """What a route returns to send a `Reply`: `ReplyResponse(await hub.reply(...))`.

    It holds less memory for each reader than a `StreamingResponse`, and lets go of an idle one as
    soon as it leaves. Headers, cookies and `background` can be set as on any response.
    """

    def __init__(self, reply: Reply) -> None:
        self.status_code = reply.status
        self.background = None
        self.init_headers(reply.headers)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        await deliver_body(self._reply, scope, receive, send)
        if self.background is not None:
            await self.background()
