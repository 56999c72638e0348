"""One request to the app, whose response may turn out to be a stream."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import msgspec

from midstream.asgi._capture import Capture, OwnIds
from midstream.asgi._extensions import send_as_body
from midstream.asgi._first_response import FirstResponse
from midstream.asgi._host import Host
from midstream.asgi._inbox import Inbox
from midstream.asgi._interrupt import Interrupt
from midstream.asgi._ownership import Meta, owner_hash
from midstream.asgi._recording import Recording
from midstream.asgi._request import location
from midstream.asgi._response import first_start, headers_of, is_event_stream
from midstream.asgi._types import App, Headers, Message, Receive, Scope, Send
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub import Reply
from midstream.hub._appender import Appender
from midstream.hub._endings import ABANDONED, SHUT_DOWN
from midstream.hub._reply import feed_reply
from midstream.hub._session import Session
from midstream.sse.wire import generate_id

logger = logging.getLogger("midstream.asgi")

_LISTENING_SPECS = {"2.0", "2.1", "2.2", "2.3"}


class Exchange:
    """Runs the app in a task of its own, so that it can outlive the request.

    The app's task writes to the log, and the request's task is the stream's first reader.
    """

    _session: Session
    _app_start: Message

    def __init__(self, host: Host, scope: Scope, receive: Receive, send: Send) -> None:
        self._host = host
        self._scope = scope
        self._request = dict(scope)  # as a resume would show it, before routers change it
        # From ASGI 2.4 on, Starlette stops listening for a disconnect and waits for `send` to
        # raise. An idle stream would then not notice that it was cancelled.
        if scope.get("asgi", {}).get("spec_version", "2.0") not in _LISTENING_SPECS:
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}
        self._inbox = Inbox(receive)
        self._send = send
        self._route: Send = self._on_start  # where the app's next message goes
        self._start_was_cancelled = False
        self._recording: Recording | None = None
        self._response: FirstResponse | None = None
        # The request's task raises it. In a task of its own, a `SystemExit` would stop the loop.
        self._error: BaseException | None = None
        self._began = asyncio.Event()  # the response is a stream, or the app has finished

    async def run(self, app: App) -> None:
        context = copy_context()
        task = _running_loop().create_task(
            self._run_app(app), name="midstream app", context=context
        )
        self._host.tasks.add(task)
        task.add_done_callback(self._host.tasks.discard)
        try:
            await self._began.wait()
            if self._response is not None and not await self._serve(self._response, task):
                return
        except BaseException:
            # Some servers cancel a request whose client has left. The stream outlives that.
            if self._recording is not None and self._inbox.client_gone:
                self._let_run(self._recording)
            else:
                await self._stop(task)
            raise
        for variable, value in context.items():
            variable.set(value)
        if self._error is not None:
            raise self._error

    async def _serve(self, response: FirstResponse, task: asyncio.Task[None]) -> bool:
        """Serve the first client and wait for the app, unless it is left running alone."""
        watcher = asyncio.create_task(self._watch_client(response))
        try:
            if not await response.serve() and self._recording is not None:
                self._let_run(self._recording)
                return False
            await asyncio.wait([task])
            return True
        finally:
            watcher.cancel()

    async def _watch_client(self, response: FirstResponse) -> None:
        await self._inbox.until_client_leaves()
        response.interrupt.fire()
        if self._recording is None:
            self._inbox.release()

    def _let_run(self, recording: Recording) -> None:
        assert self._response is not None
        if not self._response.started or self._inbox.body_was_cut:
            recording.appender.end(ABANDONED)  # nobody can resume it, or it cannot finish
        elif recording.appender.accepting:
            self._host.detach(self._session, recording.appender)

    async def _stop(self, task: asyncio.Task[None]) -> None:
        if self._recording is not None:
            self._recording.appender.end(SHUT_DOWN)
        task.cancel()
        await asyncio.wait([task])
        if isinstance(self._error, Exception):
            raise self._error

    # From here on, in the app's task.

    async def _run_app(self, app: App) -> None:
        try:
            await self._call_app(app)
        except BaseException as error:
            if self._recording is None:
                self._error = error
            else:
                self._recording.app_raised(error)
        else:
            if self._recording is not None:
                self._recording.app_returned()
        finally:
            self._began.set()

    async def _call_app(self, app: App) -> None:
        try:
            await app(self._scope, self._inbox.receive, self._dispatch)
        except Exception:
            # FastAPI runs a generator beside its response, and cancels the start if that raises.
            # A server would have begun by then, so the outcome must not hang on the store's speed.
            if self._start_was_cancelled and self._route == self._on_start:
                await self._on_start(self._app_start)
            raise

    def _dispatch(self, message: Message) -> Awaitable[None]:
        if message["type"] != "http.response.body" and self._recording is not None:
            return send_as_body(message, self._dispatch)
        return self._route(message)

    async def _on_start(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._app_start = message = {**message, "headers": list(message.get("headers", ()))}
            headers = headers_of(message)
            if is_event_stream(message, headers) and not self._inbox.client_gone:
                try:
                    await self._begin(headers)
                    return
                except (StoreUnavailable, InvalidStore) as error:
                    logger.error("A response goes out without being resumable: %s", error)
                except asyncio.CancelledError:
                    self._start_was_cancelled = True
                    raise
            self._route = self._send
        await self._send(message)

    async def _begin(self, headers: Headers) -> None:
        host, stream_id = self._host, generate_id()
        meta = self._meta(await owner_hash(host.owner, self._request, stream_id))
        self._session = session = await host.hub._session()
        appender, _ = await session.begin(stream_id, msgspec.json.encode(meta).decode())
        host.add(appender)
        capture = self._capture(appender)
        self._recording = recording = Recording(appender, capture, self._inbox, headers)
        interrupt = Interrupt()
        reply = self._reply(appender, interrupt)
        start = first_start(reply, headers, location(self._request, stream_id))
        self._response = response = FirstResponse(self._send, start, reply, interrupt)
        if capture.undecided:
            self._route = partial(self._before_first_event, recording, response)
        else:
            self._route = recording.send
            response.release_headers()
        self._began.set()

    def _meta(self, owner: str) -> Meta:
        return Meta(owner)

    def _capture(self, appender: Appender) -> Capture:
        limit = self._session.limits.max_event_bytes
        return Capture(appender, limit, replace_ids=self._host.replace_ids)

    def _reply(self, appender: Appender, interrupt: Interrupt) -> Reply:
        return feed_reply(self._session, appender.feed, interrupt.fire)

    async def _before_first_event(
        self, recording: Recording, response: FirstResponse, message: Message
    ) -> None:
        try:
            await recording.send(message)
        except OwnIds as own:
            await self._hand_over(recording, response, {**message, "body": own.sent})
        else:
            if not recording.capture.undecided or not message.get("more_body"):
                self._route = recording.send
                response.release_headers()

    async def _hand_over(
        self, recording: Recording, response: FirstResponse, sent: Message
    ) -> None:
        """Give the connection back to an app that turns out to set its own ids."""
        self._host.warn_of_ids()
        self._recording = None
        self._route = response.hand_over(self._app_start)
        if not self._inbox.client_gone:
            recording.appender.on_stop = None
        try:
            await self._route(sent)
        finally:
            recording.appender.end(ABANDONED)
        with suppress(StoreUnavailable):
            await self._session.delete(recording.appender.feed.stream_id)


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("midstream needs a server that runs on asyncio, not trio") from None
