"""The middleware that makes an app's event streams resumable."""

import logging
from collections.abc import Callable
from functools import cache, partial

from midstream.asgi.access import Owner
from midstream.asgi.dispatch import Dispatcher, Options
from midstream.asgi.exchange import Plan
from midstream.asgi.messages import App, Receive, Scope, Send
from midstream.hub import Hub

logger = logging.getLogger("midstream.asgi")

_OWN_IDS = (
    "The app sets its own event ids, so those responses are left alone and cannot be resumed "
    "through midstream. Pass replace_ids=True to replace the ids."
)


class Resumable:
    """Makes the `200 text/event-stream` responses of an ASGI app resumable.

    Put it inside the app's CORS and authentication middleware, so that they apply to resumes.

    - `include`: a function of the ASGI scope that says which requests' responses to take.
    - `owner`: a function of the scope, sync or async, whose result a later request must share with
      the first; `None` as the result leaves the stream open to whoever knows its id. The default
      is the request's credentials, or else the client that sent its cookies.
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
        owner: Owner | None = None,
        replace_ids: bool = False,
        abandon_after: float | None = Options.abandon_after,
        max_readerless: int = Options.max_readerless,
        shutdown_grace: float = Options.shutdown_grace,
    ) -> None:
        self.app = app
        options = Options(include, owner, abandon_after, max_readerless, shutdown_grace)
        plan = Plan(app, replace_ids, on_own_ids=cache(partial(logger.warning, _OWN_IDS)))
        self._dispatcher = Dispatcher(app, hub, options, plan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._dispatcher(scope, receive, send)
