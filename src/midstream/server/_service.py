"""One worker's ASGI app, put together from its parts."""

from midstream.asgi.dispatch import Dispatcher, Options
from midstream.asgi.exchange import Plan
from midstream.asgi.messages import App, Receive, Scope, Send
from midstream.hub import Hub, Observer
from midstream.server._admin import PREFIX, admin_app
from midstream.server._guard import Guard
from midstream.server._metrics import Metrics
from midstream.server._relay import Relay
from midstream.server._replay import Replay
from midstream.server._settings import Settings
from midstream.server._upstream import Upstream


def make_hub(settings: Settings, observer: Observer | None = None) -> Hub:
    return Hub(
        settings.store,
        retention=settings.retention,
        lease=settings.lease,
        heartbeat=settings.heartbeat,
        stall_timeout=settings.stall_timeout,
        max_event_bytes=settings.max_event_bytes,
        max_stream_bytes=settings.max_stream_bytes,
        max_memory_bytes=settings.max_memory_bytes,
        observer=observer,
    )


class Service:
    """`app` is what the server runs. Make it on the server's event loop."""

    def __init__(self, settings: Settings, *, public: bool) -> None:
        self.metrics = metrics = Metrics(shared=settings.workers > 1)
        self.hub = make_hub(settings, metrics)
        self._source = (
            Replay(settings.recording, settings.rate)
            if settings.upstream is None
            else Relay(Upstream(settings.upstream), settings.max_body_bytes)
        )
        options = Options(
            abandon_after=settings.abandon_after,
            max_readerless=settings.max_readerless,
            shutdown_grace=0,
        )
        self._streams = Dispatcher(Plan(self._source, replace_ids=True), self.hub, options)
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
        await (self._admin if own else self._streams)(scope, receive, send)
