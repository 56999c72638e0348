"""Idempotency keys: one request, one call of the app."""

import asyncio
import json

import pytest

from midstream import StoreFull
from midstream.asgi import Resumable, ResumableAgent
from midstream.hub import Hub, Observer
from midstream.hub.interface import session_of
from midstream.sse.wire import generate_key
from tests.asgi.support import FINISH, SSE, App, Call
from tests.support.faults import Faults
from tests.support.waiting import eventually

ANN = {"Authorization": "ann", "Idempotency-Key": "1"}
JSON = [(b"content-type", b"application/json")]


class Slow:
    """Holds the headers back until `may_answer`, and then is an `App`."""

    def __init__(self, *script, **options):
        self.script, self.options = script, options
        self.may_answer = asyncio.Event()
        self.told_to_stop = asyncio.Event()
        self.calls = 0

    async def __call__(self, scope, receive, send):
        self.calls += 1
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.request":
            waits = [asyncio.create_task(each) for each in (self.may_answer.wait(), receive())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        if self.may_answer.is_set():
            await App(*self.script, **self.options)(scope, receive, send)
        else:
            self.told_to_stop.set()


def quick(*script, **options):
    route = Slow(*script or (b"data: a\n\n", FINISH), **options)
    route.may_answer.set()
    return route


def post(app, headers, body=b"question", query="", **scope):
    parts = [body] if isinstance(body, bytes) else body
    length = {"Content-Length": str(len(body))} if isinstance(body, bytes) else {}
    return Call(app, query, method="POST", headers=headers | length, body=parts, **scope)


def look_up(app, headers, age=0, query=""):
    return Call(
        app,
        f"{query}&midstream=key&midstream_age={age}".lstrip("&"),
        headers=headers,
    )


@pytest.fixture
def own():
    return {"Idempotency-Key": generate_key()}


@pytest.fixture
async def hubs(shared_store_url):
    async with Hub(shared_store_url) as one, Hub(shared_store_url) as other:
        yield one, other


async def test_racing_repeats_on_two_workers_call_the_app_once(hubs):
    route = Slow(b"data: a\n\ndata: b\n\n", FINISH)
    apps = [Resumable(route, hub) for hub in hubs]
    calls = [post(app, ANN) for app in apps * 10]
    await eventually(lambda: sum(bool(call.messages) for call in calls) == 19)

    route.may_answer.set()

    assert len({(await call).body for call in calls}) == 1
    assert len({call.location for call in calls}) == 1
    assert (calls[0].data, route.calls, len(await hubs[0].streams())) == (["a", "b"], 1, 1)


async def test_the_app_runs_on_when_its_client_leaves_before_the_headers(store_url):
    route = Slow(b"data: a\n\n", FINISH)
    async with Hub(store_url) as hub:
        app = Resumable(route, hub)
        first = post(app, ANN)
        await eventually(lambda: route.calls)
        first.incoming.put_nowait({"type": "http.disconnect"})
        await asyncio.sleep(0)
        first.task.cancel()  # as some servers do
        await asyncio.wait([first.task])

        route.may_answer.set()

        assert ((await post(app, ANN)).data, route.calls) == (["a"], 1)


async def test_a_request_that_nobody_comes_back_for_is_abandoned(hub):
    route = Slow()
    first = post(Resumable(route, hub, abandon_after=0.01), ANN)
    await eventually(lambda: route.calls)

    await first.leave()

    assert route.told_to_stop.is_set()


@pytest.mark.parametrize("body", [b"question", [b"x" * 700_000] * 3], ids=["small", "in parts"])
async def test_a_repeat_needs_the_same_body(hub, body):
    app = Resumable(route := quick(), hub)
    await post(app, ANN, body)

    other = await post(app, ANN, b"another" if isinstance(body, bytes) else [*body, b"x"])

    assert (other.status, other.error) == (422, "key_reused")
    assert ((await post(app, ANN, body)).data, route.calls) == (["a"], 1)


@pytest.mark.parametrize(
    ("first", "second", "joins"),
    [
        (ANN, ANN | {"Traceparent": "x", "X-Stainless-Retry-Count": "1"}, True),
        (ANN, ANN | {"Authorization": "bob"}, False),
        (ANN | {"X-User": "ann"}, ANN | {"X-User": "bob"}, False),
        (ANN | {"Cookie": "user=ann"}, ANN | {"Cookie": "user=bob"}, False),
        (ANN | {"Host": "one"}, ANN | {"Host": "other"}, False),
        ({"Idempotency-Key": "1"}, {"Idempotency-Key": "1"}, False),
        (
            {"Idempotency-Key": "1", "Cookie": "a=1"},
            {"Idempotency-Key": "1", "Cookie": "a=1"},
            False,
        ),
    ],
)
async def test_a_key_that_can_be_guessed_counts_only_for_a_known_sender(hub, first, second, joins):
    app = Resumable(route := quick(), hub)

    assert (await post(app, first)).data == (await post(app, second)).data == ["a"]

    assert route.calls == (1 if joins else 2)


async def test_with_an_owner_the_other_headers_do_not_matter(hub):
    app = Resumable(route := quick(), hub, owner=lambda scope: scope.get("user"))
    key = {"Idempotency-Key": "1"}

    await post(app, key | {"Cookie": "a=1"}, user="ann")
    await post(app, key | {"Cookie": "a=2"}, user="ann")
    assert route.calls == 1
    for other in (
        {"user": "bob"},
        {"user": "ann", "path": "/b"},
        {"user": "ann", "query": "q"},
        {},
        {},
    ):
        await post(app, key, **other)

    assert route.calls == 6


async def test_a_clients_key_counts_whatever_the_cookies_but_not_for_another_owner(hub, own):
    app = Resumable(route := quick(), hub)
    await post(app, own | {"Cookie": "session=old"})

    repeat = await post(app, own | {"Cookie": "session=new"})

    assert (await Call(app, repeat.location, headers=own)).data == repeat.data == ["a"]
    assert route.calls == 1
    assert (await post(app, own | {"Authorization": "bob"})).location != repeat.location


async def test_an_answer_that_is_no_stream_frees_the_key_and_counts_as_no_stream(store_url):
    class Counter(Observer):
        def stream_ended(self, state):
            counted.append(state)

    counted = []
    route = Slow(b"{}", FINISH, status=429, headers=JSON)
    async with Hub(store_url, heartbeat=0.01, observer=Counter()) as hub:
        app = Resumable(route, hub)
        first = post(app, ANN)
        await eventually(lambda: route.calls)
        waiting = await post(app, ANN).started()

        route.may_answer.set()

        assert ((await first).status, first.body) == (429, b"{}")
        assert (await waiting).error == "key_answered"
        assert "429" in waiting.data[0]
        assert ((await post(app, ANN)).status, route.calls) == (429, 2)

        async def lists_nothing():
            return await hub.streams() == []

        await eventually(lists_nothing)
    assert counted == []


async def test_those_who_wait_get_an_error_if_the_first_ones_worker_dies(shared_store_url):
    dying, route = Hub(shared_store_url, lease=0.5), Slow(b"data: a\n\n", FINISH)
    faults = Faults(dying)
    async with dying, Hub(shared_store_url, lease=0.5) as hub:
        first = post(Resumable(route, dying), ANN)
        await eventually(lambda: route.calls)
        faults.down = True

        waiting = await post(Resumable(route, hub), ANN)

        assert (waiting.error, route.calls) == ("stream_failed", 1)
        await eventually(lambda: not dying._sessions[asyncio.get_running_loop()]._appenders)
        route.may_answer.set()
        assert (await first).data == ["a"]  # its own client is still served, without the store


async def test_a_look_up_finds_the_stream_pending_and_then_answered(hubs, own):
    route = Slow(b"data: a\n\n", FINISH)
    one, other = (Resumable(route, hub) for hub in hubs)
    first = post(one, own, query="q=1")
    await eventually(lambda: route.calls)

    pending = await look_up(other, own, query="q=1")
    route.may_answer.set()
    await first
    found = await look_up(other, own, query="q=1")

    assert (pending.status, pending.error) == (202, "key_pending")
    assert (found.body, found.location, route.calls) == (first.body, first.location, 1)


async def test_a_look_up_learns_that_the_answer_was_no_stream(hubs, own):
    app = Resumable(quick(b"{}", FINISH, headers=JSON), hubs[0])
    await post(app, own)

    answered = await look_up(app, own)

    assert (answered.status, answered.error) == (409, "key_answered")
    assert "200" in json.loads(answered.body)["error"]["message"]


async def test_unused_bars_a_late_original(hubs, own):
    route = quick()
    one, other = (Resumable(route, hub) for hub in hubs)

    for _ in range(2):
        assert (await look_up(one, own)).error == "key_unused"

    assert ((await post(other, own)).status, route.calls) == (409, 0)
    assert await hubs[0].streams() == []


async def test_a_look_up_and_its_original_never_both_go_ahead(hubs):
    for _ in range(20):
        route, own = quick(), {"Idempotency-Key": generate_key()}
        original = post(Resumable(route, hubs[0]), own)
        found = await look_up(Resumable(route, hubs[1]), own)
        await original

        assert route.calls == (found.status != 404 or found.error != "key_unused")


@pytest.mark.parametrize("length", ["100", "9" * 9])
async def test_a_request_that_was_cut_while_it_was_sent_is_unused(hubs, own, length):
    app = Resumable(route := Slow(), hubs[0])
    cut = Call(app, method="POST", headers=own | {"Content-Length": length}, body=[])
    cut.upload(b"half", more=True)
    await eventually(cut.incoming.empty)
    await cut.leave()

    async def is_unused():
        return (await look_up(app, own)).error == "key_unused"

    await eventually(is_unused)
    assert route.calls == route.told_to_stop.is_set()


async def test_unused_is_never_said_where_a_mark_could_be_missing(hubs, own):
    route = quick(b"{}", FINISH, status=405, headers=JSON)
    app = Resumable(route, hubs[0])
    await post(Resumable(quick(), hubs[0]), logged_in := {"Idempotency-Key": generate_key()})

    assert (await look_up(Resumable(route, Hub()), own)).error == "unknown_stream"
    assert (await look_up(app, own, age=3000)).error == "unknown_stream"
    assert (await look_up(app, own, age="nan")).error == "unknown_stream"
    assert (await look_up(app, ANN)).error == "unknown_stream"
    assert (await look_up(app, logged_in | {"Authorization": "new"})).error == "unknown_stream"
    excluding = Resumable(route, hubs[0], include=lambda scope: scope["method"] != "POST")
    assert (await look_up(excluding, own)).status == 405


async def test_in_an_outage_only_a_key_that_nobody_looks_up_reaches_the_app(own):
    hub = Hub()
    Faults(hub).down = True
    async with hub:
        app = Resumable(route := quick(), hub)

        refused, asked = await post(app, own), await look_up(app, own | {"Sec-Fetch-Mode": "cors"})
        assert (refused.status, refused.error, route.calls) == (503, "key_unused", 0)
        assert (asked.status, asked.error) == (503, "store_unavailable")
        passed = await post(app, ANN)
        assert (passed.messages[0]["headers"], passed.data) == (SSE, ["a"])


async def test_stopping_by_key_stops_the_app_before_its_headers_or_bars_it(hubs, own):
    route, early = Slow(), {"Idempotency-Key": generate_key()}
    one, other = (Resumable(route, hub) for hub in hubs)
    first = post(one, own)
    await eventually(lambda: route.calls)

    for headers in own, early:
        assert (await Call(other, "midstream=key&midstream_stop=1", headers=headers)).status == 204

    assert (await first).error == "stream_cancelled"
    assert route.told_to_stop.is_set()
    assert ((await post(one, early)).status, route.calls) == (409, 1)


async def test_a_key_adds_one_commit_before_the_first_event_and_no_key_none(own):
    async def commits(headers):
        made = []
        hub = Hub()
        new_store = hub._new_store

        def counting():
            store = new_store()
            for name in "create", "bind", "write":
                call = getattr(store, name)
                setattr(
                    store, name, lambda what, name=name, call=call: made.append(name) or call(what)
                )
            return store

        hub._new_store = counting
        async with hub:
            call = await post(Resumable(quick(b"data: a\n\n"), hub), headers).received(1)
            counted = list(made)
            await call.leave()
        return counted

    assert await commits({}) == ["create", "write"]
    assert await commits(own) == ["create", "bind", "write"]


@pytest.mark.parametrize(
    "wrap", [ResumableAgent, lambda *given: Resumable(*given, owner=lambda scope: scope["user"])]
)
async def test_a_request_that_ran_without_a_reservation_is_not_unused(hubs, own, wrap):
    app = wrap(route := quick(b"{}", FINISH, headers=JSON), hubs[0])
    assert (await post(app, own)).status == 200

    asked = await Call(app, "midstream=key&midstream_age=0", headers=own, user="ann")

    assert (asked.error, route.calls) == ("unknown_stream", 1)


@pytest.mark.parametrize("headers", [ANN, {"Idempotency-Key": generate_key()}])
async def test_a_repeat_that_meets_a_full_store_does_not_run_again(hub, headers):
    async def refuse(creation):
        raise StoreFull

    app = Resumable(route := quick(), hub)
    await post(app, headers)
    (await session_of(hub)).store.create = refuse

    repeat = await post(app, headers)

    assert (repeat.status, repeat.error, route.calls) == (503, "store_unavailable", 1)


async def test_a_route_that_ignores_a_cut_body_has_run(hubs, own):
    may_answer = asyncio.Event()

    async def route(scope, receive, send):
        await may_answer.wait()
        await send({"type": "http.response.start", "status": 201})
        await send({"type": "http.response.body"})

    app = Resumable(route, hubs[0])
    cut = Call(app, method="POST", headers=own, body=[])
    cut.upload(b"half", more=True)
    cut.incoming.put_nowait({"type": "http.disconnect"})
    await eventually(cut.incoming.empty)
    may_answer.set()
    await cut

    assert (await look_up(app, own)).error == "key_answered"


async def test_a_stream_belongs_to_the_user_whom_its_route_signed_in(hub, own):
    async def route(scope, receive, send):
        scope["session"]["user"] = "ann"
        await App(b"data: private\n\n", FINISH)(scope, receive, send)

    app = Resumable(route, hub, owner=lambda scope: scope["session"].get("user"))
    first = await post(app, own, session={})

    assert (await Call(app, first.location, session={"user": "bob"})).status == 404
    assert (await Call(app, first.location, session={})).status == 404
    assert (await Call(app, first.location, session={"user": "ann"})).data == ["private"]
    assert (await Call(app, first.location, headers=own, session={})).data == ["private"]


async def test_a_middleware_inside_another_on_the_same_hub_keeps_its_own_marks(hubs, own):
    app = Resumable(Resumable(route := quick(), hubs[0]), hubs[0])

    first, repeat, found = await post(app, own), await post(app, own), await look_up(app, own)

    assert (first.data, repeat.body, found.body, route.calls) == (["a"], first.body, first.body, 1)
