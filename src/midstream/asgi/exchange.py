"""One request to the app, whose response may turn out to be a stream.

The app runs in a task of its own, so that it can outlive the request. What its `send` does depends
on the exchange's phase:

    ASKING ──► PASSING
       │
       ▼
    OPENING ──► AWAITING ──► RECORDING ──► SETTLING
       │           │
       └───────────┴──► HANDED_BACK

- ASKING: the app has not begun its response.
- PASSING: the response is no stream of ours, and goes straight to the client.
- OPENING: it is an event stream. Its bytes are held back while a second task waits briefly for the
  first event and then creates the stream, unless a key has reserved one.
- AWAITING: the stream exists and the client has its location, but the first event is still to come.
- RECORDING: events go to the log. The second task is now the stream's first reader, so a first
  response and a resume are the same code.
- SETTLING: the body is whole. Some middleware ends a body cleanly and only then raises the route's
  exception, so the stream completes when the app returns, or after a second.
- HANDED_BACK: the app sets its own ids, or the store is down. The client gets the app's own bytes.

From OPENING on, or from the start where the answer can be found without its headers, a third task
watches for the client's leaving, and the app hears of it only when the stream ends.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic

from midstream.asgi import access
from midstream.asgi._asking_once import Reservation
from midstream.asgi._frameworks import is_from_background_task, send_as_body, was_drained
from midstream.asgi._running import Running
from midstream.asgi.delivery import Interrupt, connect, finish, send_chunks, start_message
from midstream.asgi.incoming import Incoming
from midstream.asgi.messages import (
    App,
    Headers,
    Message,
    Scope,
    Send,
    as_text,
    audience,
    headers_of,
    is_event_stream,
    location,
)
from midstream.errors import InvalidStore, StoreUnavailable
from midstream.formats import Format, Intake, announced_format, expected_format
from midstream.hub import Hub, Reply
from midstream.hub.interface import (
    ABANDONED,
    SHUT_DOWN,
    Appender,
    Meta,
    Recorder,
    Session,
    came_from_outside,
    checks_endings,
    limits_of,
    located,
    session_of,
    source_failed,
)
from midstream.sse import wire
from midstream.sse.fields import parse_frame

logger = logging.getLogger("midstream.asgi")

# An app that leaves its stream unfinished may put the reason, for the operator, in its scope.
CAUSE = "midstream.cause"
# An app that learns its stream's `Format` from the request's body may put that in its scope.
FORMAT = "midstream.format"
# An app that has this key in its scope finds `Recorder.push` there once events go to the log. It
# may call that in place of `send`, and sends an empty part of the body whenever it returns true.
DIRECT_RECORD = "midstream.record"

# The headers wait this long for the first event, which shows whether the app sets its own ids.
_HEADER_WAIT = 0.2
_SETTLE_TIME = 1.0
# Starlette acts on a disconnect by cancelling its task. If that happens while it waits in `send`,
# the route's generator stays open until it is collected. So `send` does not wait at first.
_QUICK_REFUSALS = 100
_PREAMBLE_BYTES = 4096
_LONGEST_PATH = 200

_LISTENING_SPECS = {"2.0", "2.1", "2.2", "2.3"}
_HUB_MARK = wire.HEARTBEAT_HEADER.lower().encode()
# They describe the app's bytes, which are not the ones that go out.
_BODY_HEADERS = {b"content-length", b"transfer-encoding", b"etag"}


class Phase(Enum):
    ASKING = auto()
    PASSING = auto()
    OPENING = auto()
    AWAITING = auto()
    RECORDING = auto()
    SETTLING = auto()
    HANDED_BACK = auto()


@dataclass(frozen=True)
class Plan:
    """What is particular to one kind of request."""

    app: App
    replace_ids: bool = False
    format: Format | None = None  # or else the response shows it
    meta: Meta = field(default_factory=dict)
    # The stream is logged to its end, even if its client leaves at once and nobody reads it.
    is_kept: bool = False
    # Awaited with the first event's frame before that is logged.
    before_first_event: Callable[[Appender, bytes], Awaitable[None]] | None = None
    # Called for a response that sets its own ids, and is handed back for that.
    on_own_ids: Callable[[], object] | None = None

    def meta_for(self, scope: Scope) -> Meta:
        path = scope["path"][:_LONGEST_PATH].encode(errors="replace").decode()
        return {**self.meta, "path": path, "kind": self.format and self.format.kind}


class Exchange:
    # These are set from OPENING on, and the last two once there is a stream.
    _app_start: Message
    _recorder: Recorder
    _sent_so_far: bytearray
    _first_event: asyncio.Event
    _opened: asyncio.Event
    _interrupt: Interrupt
    _session: Session
    _appender: Appender | None = None

    _serving: asyncio.Task[bool] | None = None
    _watching: asyncio.Task[None] | None = None
    _settling: asyncio.TimerHandle | None = None
    # The request's task raises it. In a task of its own, a `SystemExit` would stop the loop.
    _error: BaseException | None = None
    _is_stopped = False  # the server has cancelled the request, or opening the stream has raised
    _has_location = False  # the client was sent ours
    _body_is_whole = False
    _at_line_start = True
    _preamble_limit = _PREAMBLE_BYTES
    _refusals = 0

    def __init__(
        self,
        hub: Hub,
        owner: access.Owner | None,
        running: Running,
        plan: Plan,
        scope: Scope,
        incoming: Incoming,
        send: Send,
        reservation: Reservation | None,
    ) -> None:
        self._hub = hub
        self._owner = owner
        self._running = running
        self._plan = plan
        self._scope = scope
        self._request = dict(scope)  # as a resume would show it, before routers change it
        self._incoming = incoming
        self._client = send
        self._reservation = reservation
        self._phase = Phase.ASKING
        self._outlives_client = plan.is_kept or reservation is not None
        # From ASGI 2.4 on, Starlette stops listening for a disconnect and waits for `send` to
        # raise. An idle stream would then not notice that it was cancelled.
        if scope.get("asgi", {}).get("spec_version", "2.0") not in _LISTENING_SPECS:
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}

    # In the request's task.

    async def run(self) -> None:
        loop, context = _running_loop(), copy_context()
        self._request_task = asyncio.current_task()
        self._began = loop.create_future()  # done once OPENING begins or the app has finished
        if self._reservation is not None:
            self._adopt(self._reservation.session, self._reservation.appender)
        if self._outlives_client:
            self._watch_client()
        self._app_task = loop.create_task(self._run_app(), name="midstream app", context=context)
        self._running.tasks.add(self._app_task)
        try:
            await self._began
            if self._serving is not None:
                if not await asyncio.shield(self._serving):
                    return
                await asyncio.wait([self._app_task])
        except BaseException as error:
            # Some servers cancel a request whose client has left. The stream outlives that.
            is_streamed = self._phase not in (Phase.PASSING, Phase.HANDED_BACK)
            is_wanted = is_streamed and (self._outlives_client or self._has_location)
            if isinstance(error, Exception) or not (is_wanted and self._incoming.client_gone):
                await self._stop()
            raise
        finally:
            if self._watching is not None and not self._incoming.client_gone:
                self._watching.cancel()
                self._watching = None  # its `CancelledError` leads back here, which is a cycle
        for variable, value in context.items():
            variable.set(value)
        if self._error is not None:
            raise self._error

    async def _stop(self) -> None:
        self._is_stopped = True
        if self._appender is not None:
            self._appender.break_off(SHUT_DOWN)
        tasks = [task for task in (self._app_task, self._serving) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._running.tasks.discard(self._app_task)  # which may never have begun
        if isinstance(self._error, Exception):
            raise self._error

    # In the task that watches the client.

    def _watch_client(self) -> None:
        self._incoming.hold()
        self._watching = self._watching or asyncio.create_task(self._notice_leaving())

    async def _notice_leaving(self) -> None:
        incoming = self._incoming
        await incoming.until_client_leaves()
        if self._serving is not None:
            self._interrupt.fire()
            self._first_event.set()
        if self._phase is Phase.ASKING and not (self._outlives_client and incoming.body_is_whole):
            incoming.release()
        elif self._phase in (Phase.ASKING, Phase.PASSING, Phase.HANDED_BACK):
            self._go_on_alone()

    def _go_on_alone(self) -> None:
        """The first client is gone."""
        if self._phase in (Phase.PASSING, Phase.HANDED_BACK):
            self._incoming.release()
        elif self._appender is None:
            pass
        elif self._incoming.body_was_cut or not (self._outlives_client or self._has_location):
            self._appender.end(ABANDONED)  # it cannot finish, or nobody can find it
        elif not self._plan.is_kept:
            self._running.detach(self._session, self._appender)

    # In the task that opens the stream and then reads it for the first client.

    async def _serve(self) -> bool:
        """Returns whether the request is to wait for the app."""
        try:
            cookies = await self._open()
        except Exception:
            self._is_stopped = True
            self._app_task.cancel()
            raise
        if self._appender is None:
            return True
        reply = self._session.stream_of(self._appender).reply(0, audience(self._request))
        connect(reply, self._scope, self._interrupt, self._request_task)
        reply.outlet.stalled = self._go_on_alone
        is_whole, self._has_location = False, not self._incoming.client_gone
        with suppress(OSError):
            # Also to a client that has left, since middleware further out expects a response.
            await self._client(self._first_start(reply, self._appender.stream_id, cookies))
            if self._has_location:
                async with self._interrupt:
                    is_whole = await send_chunks(reply.body, self._client)
        if self._phase is Phase.HANDED_BACK:
            return True
        if is_whole:
            await finish(self._client)
        else:
            self._go_on_alone()
        return is_whole

    async def _open(self) -> Headers:
        """Leave OPENING, and return the headers that bind the stream to its client."""
        if not self._plan.replace_ids:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEADER_WAIT):
                    await self._first_event.wait()
        reservation = self._reservation
        headers = await reservation.begin(self._owner, self._request) if reservation else []
        is_wanted = self._outlives_client or not self._incoming.client_gone
        if self._appender is None and is_wanted and not self._has_own_ids():
            try:
                headers = await self._create_stream()
            except (StoreUnavailable, InvalidStore) as error:
                logger.error("A response goes out without being resumable: %s", error)
        if self._appender is None or self._has_own_ids():
            await self._hand_back()
        else:
            self._appender.began_at = monotonic()
            if reservation is not None:
                self._appender.describe(kind=self._kind())
            self._phase = Phase.AWAITING
        self._opened.set()
        return headers

    async def _create_stream(self) -> Headers:
        stream_id = wire.generate_id()
        ownership, headers = await access.claim(self._owner, self._request, stream_id)
        meta = {**self._plan.meta_for(self._request), **ownership, "kind": self._kind()}
        session = await session_of(self._hub)
        self._adopt(session, await session.begin(stream_id, meta))
        return headers

    def _kind(self) -> str:
        """The kind that the response has shown, or else the one that its client expects."""
        first_event, shown = self._recorder.next_frame, self._recorder.intake.judge.format.kind
        return shown or expected_format(self._incoming.body_ends, first_event).kind

    def _adopt(self, session: Session, appender: Appender) -> None:
        self._session, self._appender = session, appender
        self._running.add(appender)
        appender.on_stop = self._stream_stopped
        if not appender.accepting:
            self._stream_stopped()

    def _stream_stopped(self) -> None:
        reservation = self._reservation if self._phase is Phase.ASKING else None
        if reservation is not None and reservation.is_lost and not self._incoming.client_gone:
            self._take_reservation()  # the request goes on as though it had no key
            self._outlives_client = self._plan.is_kept
        else:
            self._incoming.release()

    def _first_start(self, reply: Reply, stream_id: str, cookies: Headers) -> Message:
        located(reply, location(self._request.get("query_string", b""), stream_id))
        start = start_message(reply)
        replaced = _BODY_HEADERS | {name for name, _ in start["headers"]}
        replaced.discard(b"access-control-expose-headers")
        kept = [pair for pair in headers_of(self._app_start) if pair[0] not in replaced]
        return {**start, "headers": [*kept, *start["headers"], *cookies]}

    # In the app's task, though `_open` may hand the response back too.

    async def _run_app(self) -> None:
        try:
            try:
                await self._plan.app(self._scope, self._incoming.receive, self._send)
            except BaseException as error:
                self._error = error
            if self._phase is not Phase.PASSING:
                await self._conclude()
        finally:
            self._running.tasks.discard(self._app_task)
            if not self._began.done():
                self._began.set_result(None)

    async def _send(self, message: Message) -> None:
        phase, is_body = self._phase, message["type"] == "http.response.body"
        if phase is Phase.RECORDING and is_body and (recorder := self._recorder).appender.accepting:
            if recorder.push(message.get("body", b"")):
                await recorder.drain()
            if not message.get("more_body"):
                self._settle()
        elif phase is Phase.PASSING:
            await self._client(message)
        elif phase is Phase.ASKING:
            await self._start(message)
        elif not is_body and phase is not Phase.HANDED_BACK:
            await send_as_body(message, self._send)
        elif not self._opened.is_set() and (self._has_first_event() or phase is not Phase.OPENING):
            await self._opened.wait()
            await self._send(message)
        elif phase is Phase.HANDED_BACK:
            await self._pass_on(message)
        elif phase is Phase.OPENING or (phase is Phase.AWAITING and self._is_accepting()):
            await self._hold_back(message)
        else:
            await self._refuse()

    async def _start(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if type(message.get("headers")) is not list:  # it may be good for one pass only
                message = {**message, "headers": list(message.get("headers", ()))}
            headers = message["headers"]
            is_stream = is_event_stream(message, headers)
            # A route that serves a hub's reply has guarded it, and it is resumable already.
            by_hub = is_stream and any(name.lower() == _HUB_MARK for name, _ in headers)
            if (
                is_stream
                and not by_hub
                and (self._outlives_client or not self._incoming.client_gone)
            ):
                self._begin_opening(message)
                return
            self._phase = Phase.PASSING
            if self._reservation is not None:
                await asyncio.shield(self._give_up_key(message if by_hub else message["status"]))
            if self._incoming.client_gone:
                self._go_on_alone()
        await self._client(message)

    def _begin_opening(self, start: Message) -> None:
        known = self._plan.format or self._scope.get(FORMAT)
        intake = Intake(
            known or announced_format(as_text(headers_of(start))),
            max_event_bytes=limits_of(self._hub).max_event_bytes,
            check_endings=checks_endings(self._hub),
        )
        self._phase, self._app_start, self._recorder = Phase.OPENING, start, Recorder(intake)
        self._sent_so_far = bytearray()
        self._first_event, self._opened = asyncio.Event(), asyncio.Event()
        self._interrupt = Interrupt()
        self._watch_client()
        self._serving = asyncio.create_task(self._serve(), name="midstream reader")
        if not self._began.done():
            self._began.set_result(None)

    async def _hold_back(self, message: Message) -> None:
        """Take bytes that come before the first event, or with it."""
        recorder, sent, chunk = self._recorder, self._sent_so_far, message.get("body", b"")
        sent += chunk
        self._body_is_whole = not message.get("more_body")
        await recorder.peek(chunk)
        if self._has_first_event():
            self._first_event.set()
            await self._opened.wait()
            await self._leave_awaiting()
        elif len(sent) > self._preamble_limit and not sent.endswith(b"\r"):
            if len(tail := recorder.intake.tail) < len(sent) // 2:
                sent[:] = tail  # the rest was pings
            self._preamble_limit = 2 * len(sent) + _PREAMBLE_BYTES

    def _is_accepting(self) -> bool:
        return self._appender is not None and self._appender.accepting

    def _has_first_event(self) -> bool:
        """Or else an end without one."""
        return bool(self._recorder.next_frame or self._recorder.intake.fault or self._body_is_whole)

    def _has_own_ids(self) -> bool:
        intake = self._recorder.intake
        if self._plan.replace_ids:
            return False
        if intake.own_ids is None and self._body_is_whole:
            return bool(parse_frame(intake.tail).id)  # an only event may lack its blank line
        return bool(intake.own_ids)

    async def _leave_awaiting(self) -> None:
        recorder, appender = self._recorder, self._appender
        if self._phase is not Phase.AWAITING or appender is None or not self._has_first_event():
            return
        self._opened.clear()  # any other `send` must wait meanwhile
        try:
            if self._has_own_ids():
                await self._hand_back()
                return
            if (kind := self._kind()) != appender.meta.get("kind"):
                appender.describe(kind=kind)
            if self._plan.before_first_event is not None and (frame := recorder.next_frame):
                await self._plan.before_first_event(appender, frame)
        finally:
            self._opened.set()
        self._phase, self._sent_so_far = Phase.RECORDING, bytearray()
        recorder.attach(appender)
        if DIRECT_RECORD in self._scope:
            self._scope[DIRECT_RECORD] = recorder.push
        await recorder.drain()
        if self._body_is_whole:
            self._settle()

    async def _hand_back(self) -> None:
        was_served = self._phase is Phase.AWAITING
        self._phase = Phase.HANDED_BACK
        if self._has_own_ids() and self._plan.on_own_ids is not None:
            self._plan.on_own_ids()
        appender = self._appender
        if was_served and self._serving is not None:
            self._interrupt.fire()
            await asyncio.wait([self._serving])
        if self._reservation is not None:
            await self._give_up_key(200)
        elif appender is not None:
            appender.on_stop = self._appender = None
            await self._session.discard(appender.stream_id)
        if self._incoming.client_gone:
            self._incoming.release()
        if not self._has_location:
            await self._client(self._app_start)
        sent, self._sent_so_far = bytes(self._sent_so_far), bytearray()
        if sent or self._body_is_whole:
            more_body = not self._body_is_whole
            await self._pass_on(
                {"type": "http.response.body", "body": sent, "more_body": more_body}
            )

    async def _pass_on(self, message: Message) -> None:
        if body := bytes(message.get("body", b"")):
            self._at_line_start = body.endswith((b"\n", b"\r"))
        # A client that was given a location takes a body without the end mark for cut.
        if self._has_location and not message.get("more_body"):
            mark = wire.END if self._at_line_start else b"\n" + wire.END
            message = {**message, "body": body + mark}
        await self._client(message)

    async def _give_up_key(self, answer: int | Message) -> None:
        """The answer is no stream of ours: it has this status, or begins a hub's reply."""
        incoming = self._incoming
        if (reservation := self._take_reservation()) is None:
            return
        if incoming.listening and incoming.client_gone and not incoming.body_is_whole:
            await reservation.never_arrived()  # the app asked for the body, and got a disconnect
        elif isinstance(answer, int):
            await reservation.answered(answer)
        else:
            await reservation.handed_on(as_text(headers_of(answer)))

    def _take_reservation(self) -> Reservation | None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None:
            self._appender = None
        return reservation

    def _settle(self) -> None:
        recorder = self._recorder
        self._phase = Phase.SETTLING
        if was_drained(headers_of(self._app_start)) and not recorder.intake.ended:
            recorder.appender.break_off(SHUT_DOWN)
        elif recorder.intake.ended:
            recorder.complete()
        else:
            self._settling = asyncio.get_running_loop().call_later(_SETTLE_TIME, recorder.complete)
        self._incoming.release()  # as a server does once a response is complete

    async def _refuse(self) -> None:
        self._refusals += 1
        if self._incoming.listening and self._refusals <= _QUICK_REFUSALS:
            return
        await asyncio.sleep(0)  # lets an app that listens for its disconnect act on it
        if not self._incoming.listening:
            raise ConnectionResetError("the stream has ended")

    async def _conclude(self) -> None:
        """The app's call is over, so its stream must end."""
        error = self._error
        is_stopped = self._is_stopped or (error is not None and came_from_outside(error))
        if self._phase is Phase.ASKING:
            if self._appender is None or self._appender.accepting or is_stopped:
                if isinstance(error, Exception) and self._began.cancelled() and not is_stopped:
                    logger.error("The app raised after its client had left", exc_info=error)
                await self._give_up_key(500)
                return
            # It was cancelled before it had an answer, which a client that still waits must hear.
            self._begin_opening({"type": "http.response.start", "status": 200})
        self._first_event.set()
        if not is_stopped:
            await self._opened.wait()
            await self._leave_awaiting()  # if the `send` with the first event was cancelled
        if (appender := self._appender) is None or self._phase is Phase.HANDED_BACK:
            return
        self._error = None
        if self._settling is not None:
            self._settling.cancel()
        is_whole, name = self._phase is Phase.SETTLING, wire.label(appender.stream_id)
        if is_stopped:
            appender.break_off(SHUT_DOWN)
        elif error is not None:
            # Once told to stop, apps commonly do so by raising.
            level = logging.ERROR if appender.accepting or is_whole else logging.DEBUG
            logger.log(level, "The app of stream %s raised", name, exc_info=error)
            if not (is_whole and is_from_background_task(error)):
                appender.break_off(source_failed(error))
        elif appender.accepting and not is_whole:
            logger.error("The app left stream %s unfinished", name)
            appender.break_off(source_failed(self._scope.get(CAUSE, "the app left it unfinished")))
        if appender.accepting:
            self._recorder.complete()


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("midstream needs a server that runs on asyncio, not trio") from None
