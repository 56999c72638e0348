"""How long the app runs, and how its stream ends."""

import asyncio
import gc
from contextlib import suppress

import pytest
from fastapi import BackgroundTasks, FastAPI
from fastapi.sse import EventSourceResponse
from starlette.responses import StreamingResponse

from midstream.asgi import Resumable
from midstream.asgi.starlette import ReplyResponse
from midstream.hub import Hub
from tests.asgi.support import FINISH, SSE, App, Call
from tests.hub.support import Endless
from tests.support.faults import Faults
from tests.support.models import chat_frames
from tests.support.waiting import eventually

START = {"type": "http.response.start", "status": 200, "headers": SSE}


def part(body, *, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def state(hub, call):
    return (await hub.status(call.stream_id)).state


async def test_the_app_keeps_running_when_its_client_leaves(hub):
    route = App(b"data: a\n\n")
    app = Resumable(route, hub)
    first = await Call(app).received(1)

    await first.leave()
    route.say(b"data: b\n\n", FINISH)

    assert (await Call(app, first.location)).data == ["a", "b"]


async def test_the_app_outlives_a_request_that_is_cancelled_after_its_client_left(hub):
    route = App(b"data: a\n\n")
    app = Resumable(route, hub)
    first = await Call(app).received(1)

    first.incoming.put_nowait({"type": "http.disconnect"})
    await asyncio.sleep(0)
    first.task.cancel()
    await asyncio.wait([first.task])
    route.say(b"data: b\n\n", FINISH)

    assert (await Call(app, first.location)).data == ["a", "b"]


async def test_a_client_that_leaves_before_the_headers_stops_the_app_at_once(hub):
    route = App()

    call = await Call(Resumable(route, hub)).leave()

    await route.told_to_stop.wait()
    assert "midstream-location" not in (call.headers if call.messages else {})


async def test_a_stream_is_abandoned_only_with_no_reader_on_any_worker(shared_store_url):
    route = App(b"data: a\n\n")
    async with Hub(shared_store_url) as hub, Hub(shared_store_url) as other:
        first = await Call(Resumable(route, hub, abandon_after=0.3)).received(1)
        reader = await Call(Resumable(App(), other), first.location).received(1)
        assert (await other.status(first.stream_id)).readers >= 1
        await first.leave()

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(route.told_to_stop.wait(), 0.8)
        await reader.leave()

        await route.told_to_stop.wait()
        assert await state(hub, first) == "cancelled"


async def test_past_the_cap_a_readerless_stream_is_cancelled_at_once(hub):
    app = Resumable(lambda *call: App(b"data: a\n\n")(*call), hub, max_readerless=2)
    calls = [await Call(app).started() for _ in range(4)]
    await calls[0].leave()
    reader = await Call(app, calls[0].location).received(1)

    for call in calls[1:]:
        await call.leave()

    assert [await state(hub, call) for call in calls] == ["running"] * 3 + ["cancelled"]
    await reader.leave()


async def test_a_stalled_client_is_dropped_and_can_resume():
    route = App(b"data: a\n\n")
    async with Hub(stall_timeout=0.05) as hub:
        app = Resumable(route, hub)
        first = await Call(app).received(1)
        second = await Call(app, first.location).received(1)
        first.accepting.clear()
        second.accepting.clear()
        route.say(b"data: b\n\n")

        assert not (await first).finished
        assert not (await second).finished

        route.say(FINISH)
        assert (await Call(app, first.location)).data == ["a", "b"]


async def test_a_client_that_stalls_at_the_end_mark_is_dropped_too():
    route = App(b"data: a\n\n")
    async with Hub(stall_timeout=0.05) as hub:
        call = await Call(Resumable(route, hub)).received(1)
        call.accepting.clear()

        route.say(FINISH)

        assert not (await call).finished


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_an_app_that_raises_no_ordinary_exception_has_failed_too(hub, caplog, error):
    async def route(scope, receive, send):
        await send(START)
        raise error

    call = await Call(Resumable(route, hub))

    assert "source failed" in call.data[0]
    assert error.__name__ in caplog.text


async def test_the_disconnect_that_follows_a_whole_response_does_not_cancel_its_last_send(hub):
    app = Resumable(App(b"data: a\n\n", FINISH), hub)

    async def server(scope, receive, send):
        complete = asyncio.Event()

        async def disconnect_when_complete():
            await complete.wait()
            return {"type": "http.disconnect"}

        async def send_slowly(message):
            if message["type"] == "http.response.body" and not message.get("more_body"):
                complete.set()
                await asyncio.sleep(0.01)
            await send(message)

        await app(scope, disconnect_when_complete, send_slowly)

    first = await Call(server)

    assert first.finished
    assert (await Call(server, first.location)).finished


@pytest.mark.parametrize("last_step", [FINISH, RuntimeError()])
async def test_a_false_disconnect_after_a_cancelled_read_does_not_cut_the_response(hub, last_step):
    app = Resumable(App(b"data: a\n\n", last_step), hub)
    reads = []

    async def has_ended():
        return any(status.ended_at for status in await hub.streams())

    async def as_granian():
        reads.append(None)
        if len(reads) == 1:
            await asyncio.Event().wait()
        return {"type": "http.disconnect"}

    call = Call(lambda scope, _, send: app(scope, as_granian, send))
    call.accepting.clear()
    await eventually(has_ended)
    call.accepting.set()

    assert (await call).finished
    assert call.data[0] == "a"


async def test_an_app_that_gave_up_on_a_read_can_ask_again(hub):
    async def route(scope, receive, send):
        reading = asyncio.create_task(receive())
        await asyncio.sleep(0)
        await send(START)
        reading.cancel()
        await send(part(b"data: a\n\n"))
        await asyncio.wait([reading])
        await send(part(b"data: %b\n\n" % (await receive())["body"], more=False))

    call = await Call(Resumable(route, hub), method="POST", body=[]).received(1)
    call.upload(b"b", more=False)

    assert (await call).data == ["a", "b"]


async def test_an_exception_fails_the_stream_and_drops_a_half_written_frame(hub, caplog):
    call = await Call(Resumable(App(b"data: a\n\ndata: ha", RuntimeError("a secret")), hub))

    assert [(event.event, event.id) for event in call.events] == [
        (None, f"{call.stream_id}:0"),
        ("error", f"{call.stream_id}:1"),
    ]
    assert (call.error, call.finished) == ("stream_failed", True)
    assert b"a secret" not in call.body
    assert "a secret" in caplog.text
    assert call.stream_id not in caplog.text


async def test_an_app_that_returns_without_finishing_its_body_has_failed(hub):
    async def route(scope, receive, send):
        await send(START)
        await send(part(b"data: a\n\n"))

    assert (await Call(Resumable(route, hub))).error == "stream_failed"


async def test_an_exception_that_follows_a_cleanly_ended_body_fails_the_stream(hub):
    app = FastAPI()

    @app.middleware("http")
    async def passes(request, call_next):
        return await call_next(request)

    @app.get("/")
    async def route():
        async def events():
            yield "data: a\n\ndata: ha"
            raise RuntimeError

        return StreamingResponse(events(), media_type="text/event-stream")

    app.add_middleware(Resumable, hub=hub)
    call = await Call(app)

    assert (call.data[0], call.error, len(call.data)) == ("a", "stream_failed", 2)


async def test_background_tasks_do_not_hold_the_stream_open(hub):
    app = FastAPI()
    may_finish = asyncio.Event()

    @app.get("/")
    async def route(background: BackgroundTasks):
        background.add_task(may_finish.wait)
        return StreamingResponse(iter(["data: a\n\n"]), media_type="text/event-stream")

    call = Call(Resumable(app, hub))
    await eventually(lambda: call.finished)

    assert await state(hub, call) == "completed"
    assert not call.task.done()
    may_finish.set()
    await call


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_cancelling_closes_an_idle_generator(hub, spec_version):
    source = Endless("data: a\n\n")
    app = Resumable(StreamingResponse(source, media_type="text/event-stream"), hub)
    call = await Call(app, asgi={"spec_version": spec_version}).received(1)

    await hub.cancel(call.stream_id)

    await source.closed.wait()
    assert (await call).error == "stream_cancelled"


async def test_cancelling_closes_a_busy_generator_without_the_garbage_collector(hub):
    closed = asyncio.Event()

    async def busy():
        try:
            while True:
                yield "data: a\n\n"
                await asyncio.sleep(0)
        finally:
            closed.set()

    # The response refers to the generator, so only the cancellation can close it.
    app = Resumable(StreamingResponse(busy(), media_type="text/event-stream"), hub)
    call = await Call(app).received(1)

    await hub.cancel(call.stream_id)
    await call

    assert closed.is_set()


async def test_cancelling_stops_a_generator_that_never_waits(hub):
    async def endless():
        while True:
            yield f"data: {'a' * 1000}\n\n"

    app = Resumable(StreamingResponse(endless(), media_type="text/event-stream"), hub)
    call = await Call(app).started()

    await hub.cancel(call.stream_id)

    assert (await call).error == "stream_cancelled"


async def test_a_generator_that_raises_while_its_stream_is_being_created_fails_it(store_url):
    app = FastAPI()

    @app.get("/", response_class=EventSourceResponse)
    async def route():
        raise RuntimeError
        yield

    async with Hub(store_url) as hub:
        call = await Call(Resumable(app, hub))

    assert (call.status, call.error) == (200, "stream_failed")


async def test_cancelling_stops_an_app_that_never_listens(hub, caplog):
    async def route(scope, receive, send):
        await send(START)
        while True:
            await send(part(b"data: more\n\n"))
            await asyncio.sleep(0.001)

    call = await Call(Resumable(route, hub)).received(1)

    await hub.cancel(call.stream_id)

    assert (await call).error == "stream_cancelled"
    assert not caplog.records


async def echo(scope, receive, send):
    await send(START)
    while (message := await receive())["type"] == "http.request":
        more = message["more_body"]
        await send(part(b"data: %d\n\n" % len(message["body"]), more=more))
        if not more:
            break


async def test_an_app_can_read_its_request_while_it_answers(hub):
    sizes = [700_000, 1, 700_000, 700_000, 2]

    call = await Call(Resumable(echo, hub), method="POST", body=[b"x" * size for size in sizes])

    assert call.data == [str(size) for size in sizes]


async def test_a_stream_whose_request_was_cut_is_cancelled(hub):
    call = Call(Resumable(echo, hub), method="POST", body=[])
    call.upload(b"x", more=True)
    await call.received(1)

    await call.leave()

    assert await state(hub, call) == "cancelled"


async def test_a_server_that_cancels_the_request_fails_the_stream(hub):
    call = await Call(Resumable(App(b"data: a\n\n"), hub)).received(1)

    call.task.cancel()
    await asyncio.wait([call.task])

    assert "shut down" in (await hub.status(call.stream_id)).error


async def test_the_lifespans_shutdown_fails_streams_that_outlast_the_grace(hub):
    route = App(b"data: a\n\n")

    async def app_with_lifespan(scope, receive, send):
        await (receive() if scope["type"] == "lifespan" else route(scope, receive, send))

    app = Resumable(app_with_lifespan, hub, shutdown_grace=0.01)
    call = await Call(app).received(1)
    await call.leave()

    lifespan = Call(app, type="lifespan", body=[])
    lifespan.incoming.put_nowait({"type": "lifespan.shutdown"})
    await lifespan

    assert "shut down" in (await hub.status(call.stream_id)).error
    await route.told_to_stop.wait()


async def test_a_store_that_fails_in_mid_stream_gives_the_client_an_error():
    route = App(b"data: a\n\n")
    hub = Hub(lease=0.2)
    faults = Faults(hub)
    async with hub:
        call = await Call(Resumable(route, hub)).received(1)
        faults.down = True
        route.say(b"data: never committed\n\n")

        assert ((await call).error, len(call.data)) == ("stream_failed", 2)
        assert route.told_to_stop.is_set()


@pytest.mark.parametrize("last", ["data: [DONE]\n\n", "data: b\n\n"])
@pytest.mark.parametrize("has_inner_middleware", [False, True])
async def test_a_background_task_that_raises_does_not_fail_the_answer(
    hub, caplog, last, has_inner_middleware
):
    app = FastAPI()
    if has_inner_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.get("/")
    async def route(background: BackgroundTasks):
        background.add_task(lambda: 1 / 0)
        return StreamingResponse(iter(["data: a\n\n", last]), media_type="text/event-stream")

    call = await Call(Resumable(app, hub))

    assert (call.data, await state(hub, call)) == (["a", last[6:-2]], "completed")
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("check_endings", [True, False])
async def test_an_answer_that_stops_cleanly_before_it_is_whole_fails(check_endings):
    *whole, half = chat_frames(["a", "b"])[:3]
    async with Hub(check_endings=check_endings) as hub:
        call = await Call(Resumable(App(*whole, half[:30], FINISH), hub))

        assert await state(hub, call) == ("failed" if check_endings else "completed")
    if check_endings:
        assert (call.error, len(call.data)) == ("stream_failed", 3)


async def test_a_providers_own_error_is_the_streams_only_one(hub):
    error = b'data: {"error":{"message":"overloaded"}}\n\n'

    call = await Call(Resumable(App(chat_frames([])[0], error, RuntimeError()), hub))

    status = await hub.status(call.stream_id)
    assert (status.state, status.error, len(call.data)) == ("failed", "overloaded", 2)
    assert (await Call(Resumable(App(), hub), f"{call.location}&after=1")).status == 204


async def test_a_flood_without_events_lets_other_tasks_run(hub):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async def route(scope, receive, send):
        await send(START)
        for first in b"", b"data: a\n\n":
            before = turns
            await send(part(first + b": ping\n\n" * 200_000))
            for _ in range(2000):
                await send(part(b": ping\n\n" * 100))
            assert turns > before + 40
        await send(part(b"", more=False))

    counting = asyncio.create_task(count_turns())
    call = await Call(Resumable(route, hub))
    counting.cancel()

    assert call.data == ["a"]


async def test_a_request_that_is_cancelled_before_its_first_event_ends_whatever_the_app_does(hub):
    began = asyncio.Event()

    async def route(scope, receive, send):
        await send(START)
        began.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    call = Call(Resumable(route, hub))
    await began.wait()
    call.task.cancel()

    done, _ = await asyncio.wait([call.task], timeout=20)
    assert done


async def test_a_stalled_first_client_counts_as_gone():
    route = App(b"data: a\n\n")
    async with Hub(stall_timeout=0.3) as hub:
        first = await Call(Resumable(route, hub, abandon_after=0.01)).received(1)
        first.accepting.clear()
        route.say(b"data: b\n\n")

        await asyncio.wait_for(route.told_to_stop.wait(), 20)

        assert not first.task.done()
        first.accepting.set()
        assert (await first).error == "reader_dropped"


# A `StreamingResponse` that is cancelled makes a cycle of its own, which holds its `send`.
@pytest.mark.parametrize(
    ("by_middleware", "state"), [(True, "completed"), (False, "completed"), (False, "cancelled")]
)
async def test_an_ended_stream_leaves_no_garbage_to_collect(hub, by_middleware, state):
    async def frames():
        yield b"".join(chat_frames(["a", "b"]))
        if state == "cancelled":
            await asyncio.Event().wait()

    async def route(scope, receive, send):
        if by_middleware:
            response = StreamingResponse(frames(), media_type="text/event-stream")
        else:
            response = ReplyResponse(await hub.reply(await hub.start(frames(), encoded=True)))
        await response(scope, receive, send)

    app = Resumable(route, hub)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(3):
            call = await Call(app).received(1)
            if state == "cancelled":
                await hub.cancel(call.ids[0].rpartition(":")[0])
            await call
        gc.collect()
        # A function names its own module, and anything else its class's.
        modules = [str(getattr(each, "__module__", "")) for each in gc.garbage]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()

    assert [status.state for status in await hub.streams()] == [state] * 3
    assert [name for name in modules if name.startswith("midstream")] == []
