"""Every answer that a request for a stream can get."""

import pytest

from midstream.asgi import Resumable
from midstream.hub import Hub
from tests.asgi.support import FINISH, App, Call
from tests.support.faults import Faults
from tests.support.waiting import eventually

UNKNOWN = "ms_" + "0" * 32


@pytest.fixture
def route():
    return App(b"data: a\n\ndata: b\n\n", headers=[*App().headers, (b"set-cookie", b"s=1")])


@pytest.fixture
def app(route, hub):
    return Resumable(route, hub)


@pytest.fixture
async def running(app, route):
    call = await Call(app, "?q=1", method="POST").received(2)
    yield call
    route.say(FINISH)
    await call
    assert route.calls == 1


@pytest.fixture
async def ended(running, route):
    route.say(FINISH)
    return await running


async def test_the_location_follows_the_requests_own_query(running):
    assert running.location == f"?q=1&midstream={running.stream_id}"
    assert running.headers["cache-control"] == "no-store"
    assert running.headers["set-cookie"] == "s=1"
    assert "Midstream-Location" in running.headers["access-control-expose-headers"]


async def test_the_location_holds_a_query_only_as_text(hub):
    call = await Call(Resumable(App(FINISH), hub), "a=%0D b\r\nX: #é")

    assert call.location == f"?a=%0D%20b%0D%0AX:%20%23%C3%A9&midstream={call.stream_id}"


async def test_a_get_replays_and_goes_on_live_without_the_first_headers(app, route, running):
    again = await Call(app, running.location).received(2)
    route.say(b"data: c\n\n", FINISH)

    assert (await again).body == (await running).body
    assert again.data == ["a", "b", "c"]
    assert again.headers["cache-control"] == "no-store"
    assert "set-cookie" not in again.headers


async def test_a_get_resumes_by_header_or_by_query_and_the_header_wins(app, ended):
    header = {"Last-Event-ID": f"{ended.stream_id}:0"}

    assert (await Call(app, ended.location, headers=header)).data == ["b"]
    assert (await Call(app, ended.location + "&after=0")).data == ["b"]
    assert (await Call(app, ended.location + "&after=1", headers=header)).data == ["b"]


async def test_the_apps_own_after_parameter_is_not_a_position(app, ended):
    assert (await Call(app, f"?after=1&midstream={ended.stream_id}")).data == ["a", "b"]


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE"])
async def test_any_request_resumes_by_its_last_event_id(app, ended, method):
    call = await Call(app, method=method, headers={"Last-Event-ID": f"{ended.stream_id}:0"})

    assert call.body == f"data: b\nid: {ended.stream_id}:1\n\n: end\n".encode()


async def test_options_always_reaches_the_app(hub):
    route = App(FINISH, status=204, headers=[])
    headers = {"Last-Event-ID": f"{UNKNOWN}:0"}

    call = await Call(
        Resumable(route, hub), f"midstream={UNKNOWN}", method="OPTIONS", headers=headers
    )

    assert (call.status, route.calls) == (204, 1)


async def test_delete_cancels_a_running_stream(app, route, running):
    deleted = await Call(app, running.location, method="DELETE")

    assert (deleted.status, deleted.body) == (204, b"")
    await route.told_to_stop.wait()
    assert (await running).error == "stream_cancelled"
    assert running.events[-1].id == f"{running.stream_id}:2"
    assert running.body.endswith(b"\n\n: end\n")


async def test_delete_leaves_an_ended_stream_as_it_is(app, ended):
    assert (await Call(app, ended.location, method="DELETE")).status == 204
    assert (await Call(app, ended.location)).body == ended.body


async def test_nothing_left_is_a_204(app, ended):
    call = await Call(app, ended.location + "&after=1")

    assert (call.status, call.body, call.headers["cache-control"]) == (204, b"", "no-store")
    assert call.headers["content-type"].startswith("text/event-stream")


@pytest.mark.parametrize(
    "request_",
    [
        {"query": f"midstream={UNKNOWN}"},
        {"query": f"midstream={UNKNOWN}", "method": "DELETE"},
        {"query": "midstream="},
        {"query": "midstream=never-written"},
        {"method": "POST", "headers": {"Last-Event-ID": f"{UNKNOWN}:3"}},
        {"method": "POST", "headers": {"Last-Event-ID": f"{UNKNOWN[:-1]}:3"}},
    ],
)
async def test_an_unknown_id_is_a_404(app, route, request_):
    call = await Call(app, **request_)

    assert (call.status, call.error, route.calls) == (404, "unknown_stream", 0)
    assert call.headers["cache-control"] == "no-store"


async def test_dropped_events_are_a_410():
    async with Hub(max_stream_bytes=2000) as hub:
        app = Resumable(App(b"data: %b\n\n" % (b"x" * 100) * 100, FINISH), hub)
        first = await Call(app)

        call = await Call(app, f"{first.location}&after=3")

    assert (call.status, call.error) == (410, "events_expired")


@pytest.mark.parametrize("last_event_id", [f"{UNKNOWN}:0", "{id}:2", "{id}:x", "{id}:-1", "7"])
async def test_an_id_that_is_not_in_the_log_is_a_400(app, running, last_event_id):
    headers = {"Last-Event-ID": last_event_id.format(id=running.stream_id)}

    call = await Call(app, running.location, headers=headers)

    assert (call.status, call.error) == (400, "invalid_event_id")


async def test_a_post_to_the_location_does_not_call_the_route_again(app, running):
    call = await Call(app, running.location, method="POST")

    assert (call.status, call.headers["allow"]) == (405, "GET, DELETE")


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {}, 503),
        ("GET", {"Sec-Fetch-Mode": "cors"}, 200),
        ("GET", {"User-Agent": "Mozilla/5.0"}, 200),
        ("DELETE", {"Sec-Fetch-Mode": "cors"}, 503),
    ],
)
async def test_an_unreachable_store_is_a_503_but_not_for_a_browser(method, headers, status):
    hub = Hub()
    Faults(hub).down = True
    async with hub:
        call = await Call(
            Resumable(App(), hub), f"midstream={UNKNOWN}", method=method, headers=headers
        )

    assert call.status == status
    if status == 503:
        assert (call.error, call.headers["retry-after"]) == ("store_unavailable", "1")
    else:
        assert (call.body, call.finished) == (b"", True)


@pytest.mark.parametrize("last_event_id", ["{id}:1, {id}:1", "{id}:1:1", "{id}", "{id}:end"])
async def test_a_damaged_id_does_not_run_the_route_again(app, running, last_event_id):
    headers = {"Last-Event-ID": last_event_id.format(id=running.stream_id)}

    call = await Call(app, method="POST", headers=headers)

    assert (call.status, call.error) == (400, "invalid_event_id")


EVENT_SOURCE = {
    "Accept": "text/event-stream",
    "Cache-Control": "no-cache",
    "Sec-Fetch-Mode": "cors",
}


async def test_only_an_event_source_gets_an_id_before_the_first_event(hub):
    route = App()
    app = Resumable(route, hub)
    first = Call(app, headers=EVENT_SOURCE)
    await eventually(lambda: first.body)
    await first.leave()
    assert first.body == f"id: {first.stream_id}:start\n\n".encode()
    route.say(b"data: a\n\n", FINISH)

    again = await Call(app, headers=EVENT_SOURCE | {"Last-Event-ID": f"{first.stream_id}:start"})
    by_fetch = await Call(app, first.location, headers=EVENT_SOURCE | {"Cache-Control": ""})

    assert (again.data, route.calls) == (["a"], 1)
    assert by_fetch.body.startswith(b"data: a\n")


async def test_googles_sdks_get_data_lines_alone_and_a_newline_as_the_heartbeat():
    async with Hub(heartbeat=0.01) as hub:
        route = App(b"event: e\ndata: a\n\n")
        call = Call(Resumable(route, hub), headers={"X-Goog-Api-Client": "google-genai-sdk/3"})
        await eventually(lambda: b"a\n\n\n" in call.body)
        route.say(FINISH)

        assert (await call).body.strip(b"\n") == b"data: a"
