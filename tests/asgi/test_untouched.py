"""Everything that is not a stream goes through as though the middleware were not there."""

import asyncio
from contextvars import ContextVar

import pytest
from starlette.requests import Request

from midstream.asgi import Resumable
from midstream.hub import Hub
from tests.asgi.support import FINISH, SSE, App, Call
from tests.support.faults import Faults


@pytest.mark.parametrize(
    ("response", "request_"),
    [
        ({"headers": [(b"Content-Type", b"application/json")]}, {}),
        ({"headers": []}, {"headers": {"Last-Event-ID": "the-apps-own:3"}}),
        ({"status": 429}, {}),
        ({"headers": [*SSE, (b"content-encoding", b"gzip")]}, {}),
        ({}, {"method": "HEAD"}),
        ({}, {"path": "/excluded", "query": "midstream=the-apps-own"}),
        ({}, {"type": "websocket"}),
    ],
)
async def test_other_responses_are_the_same_message_for_message(hub, response, request_):
    def route():
        return App(b": ping\n\n", b"data: a\n\n", FINISH, **response)

    app = Resumable(route(), hub, include=lambda scope: scope["path"] != "/excluded")

    assert (await Call(app, **request_)).messages == (await Call(route(), **request_)).messages


async def test_a_resume_is_served_though_include_would_not_take_it(hub):
    route = App(b"data: a\n\n", FINISH)
    app = Resumable(route, hub, include=lambda scope: scope["method"] == "POST")
    first = await Call(app, method="POST")

    assert (await Call(app, first.location)).data == ["a"]


async def test_with_the_store_down_a_stream_passes_through_and_that_is_logged(caplog):
    hub = Hub()
    Faults(hub).down = True
    async with hub:
        call = await Call(Resumable(App(b"data: a\n\n", FINISH), hub))

    assert (call.messages[0]["headers"], call.body) == (SSE, b"data: a\n\n")
    assert "without being resumable" in caplog.text


async def test_an_exception_outside_a_stream_reaches_the_server(hub):
    with pytest.raises(KeyError):
        await Call(Resumable(App(KeyError(), headers=[]), hub))


async def test_cancelling_the_request_cancels_the_app(hub):
    began, cleaned_up = asyncio.Event(), []

    async def route(scope, receive, send):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned_up.append(True)

    call = Call(Resumable(route, hub))
    await began.wait()
    call.task.cancel()
    await asyncio.wait([call.task])

    assert call.task.cancelled()
    assert cleaned_up


async def test_context_variables_pass_both_ways(hub):
    variable = ContextVar("variable")
    seen = []

    async def route(scope, receive, send):
        variable.set(variable.get() + " and back")

    async def outer(scope, receive, send):
        variable.set("there")
        await Resumable(route, hub)(scope, receive, send)
        seen.append(variable.get())

    await Call(outer)

    assert seen == ["there and back"]


async def test_a_route_can_poll_for_a_disconnect(hub):
    answers = []

    async def route(scope, receive, send):
        request = Request(scope, receive)
        assert await request.body() == b"ab"
        answers.append(await request.is_disconnected())
        call.incoming.put_nowait({"type": "http.disconnect"})
        answers.append(await request.is_disconnected())

    call = Call(Resumable(route, hub), method="POST", body=[b"a", b"b"])
    await call

    assert answers == [False, True]


async def test_a_route_that_exits_does_not_stop_the_servers_loop(hub):
    async def route(scope, receive, send):
        raise SystemExit(2)

    async def server(*call):
        with pytest.raises(SystemExit):
            await Resumable(route, hub)(*call)

    await Call(server)


def test_a_server_that_does_not_run_on_asyncio_is_told_so():
    request = Resumable(App(), Hub())({"type": "http", "method": "GET", "headers": []}, None, None)

    with pytest.raises(RuntimeError, match="asyncio, not trio"):
        request.send(None)
