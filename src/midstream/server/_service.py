"""One worker's ASGI app, put together from its parts."""

from dataclasses import asdict

from midstream.asgi.dispatch import Dispatcher, Options
from midstream.asgi.exchange import Plan
from midstream.asgi.messages import App, Receive, Scope, Send
from midstream.hub import Hub, Observer
from midstream.server._admin import PREFIX, admin_app
from midstream.server._guard import Guard
from midstream.server._http import error_response
from midstream.server._metrics import Metrics
from midstream.server._relay import Relay
from midstream.server._replay import Replay
from midstream.server._upstream import Upstream
from midstream.server.settings import ServerSettings

# Beside another program's store, this server must not evict that program's streams.
_ONLOOKER = {"max_store_bytes": 2**60}


def make_hub(settings: ServerSettings, observer: Observer | None = None) -> Hub:
    limits = asdict(settings.limits)
    if not (settings.upstream or settings.recording):
        limits |= _ONLOOKER
    return Hub(settings.store, **limits, check_endings=settings.check_endings, observer=observer)


def _source(settings: ServerSettings) -> App:
    if settings.upstream is not None:
        return Relay(
            Upstream(settings.upstream), settings.max_body_bytes, settings.limits.max_event_bytes
        )
    if settings.recording:
        return Replay(settings.recording, settings.rate)
    return error_response(404, "not_found", f"This server has only {PREFIX}/.")


class Service:
    """`app` is what the server runs. Make it on the server's event loop."""

    def __init__(self, settings: ServerSettings, *, public: bool) -> None:
        self.metrics = metrics = Metrics(shared=settings.workers > 1)
        self.hub = make_hub(settings, metrics)
        self._source = _source(settings)
        options = Options(
            abandon_after=settings.abandon_after,
            max_readerless=settings.max_readerless,
            shutdown_grace=0,
        )
        plan = Plan(self._source, replace_ids=True)
        self._streams = Dispatcher(self._source, self.hub, options, plan)
        # Beside another program's store, streams are read only with the token.
        self._outside = self._streams if settings.upstream or settings.recording else self._source
        self._admin = admin_app(self.hub, metrics, settings.token)
        self.app: App = Guard(
            self._route, settings.allow_hosts, settings.allow_origins, public=public
        )

    @property
    def busy(self) -> bool:
        """Whether an answer is being made here, with or without a client. Readers do not count."""
        return self._streams.busy

    async def stop_answering(self) -> None:
        """Fail the streams that are written here, and break off the upstream's other answers."""
        await self._streams.shut_down()
        if isinstance(self._source, Relay):
            await self._source.close()

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = f"{scope['path']}/".startswith(f"{PREFIX}/")
        await (self._admin if own else self._outside)(scope, receive, send)
