import pytest
from fastapi import FastAPI, Header, HTTPException

from midstream.asgi import Resumable
from midstream.asgi.starlette import ReplyResponse
from midstream.hub.interface import session_of
from tests.asgi.support import FINISH, App, Call
from tests.hub.support import Endless


@pytest.mark.parametrize("name", ["Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key"])
async def test_later_requests_need_the_first_ones_credentials(hub, name):
    route = App(b"data: private\n\n")
    app = Resumable(route, hub)
    first = await Call(app, headers={name: "hunter2"}).received(1)
    by_id = {"Last-Event-ID": f"{first.stream_id}:0"}

    for stranger in {}, {name: "other"}:
        assert (await Call(app, first.location, headers=stranger)).status == 404
        assert (await Call(app, first.location + "&after=99", headers=stranger)).status == 404
        assert (await Call(app, first.location, method="DELETE", headers=stranger)).status == 404
        assert (await Call(app, method="POST", headers=stranger | by_id)).status == 404
    route.say(FINISH)
    await first

    assert (await Call(app, first.location, headers={name: "hunter2"})).data == ["private"]
    assert "hunter2" not in (await (await session_of(hub)).stream(first.stream_id)).record.meta


async def test_a_key_in_the_query_travels_with_the_location(hub):
    app = Resumable(App(b"data: private\n\n", FINISH), hub)
    first = await Call(app, "alt=sse&key=hunter2")

    assert (await Call(app, first.location)).data == ["private"]
    assert (await Call(app, f"midstream={first.stream_id}")).status == 404
    assert (await Call(app, first.location.replace("hunter2", "other"))).status == 404


async def test_a_stream_begun_without_credentials_needs_none(hub):
    app = Resumable(App(b"data: open\n\n", FINISH), hub)
    first = await Call(app)

    assert (await Call(app, first.location, headers={"Authorization": "any"})).data == ["open"]


def user(scope):
    return scope.get("user")


async def user_looked_up(scope):
    return scope.get("user")


@pytest.mark.parametrize("owner", [user, user_looked_up])
@pytest.mark.parametrize("identity", ["ada", 0, b"\xff"])
async def test_an_owner_function_replaces_the_credentials(hub, owner, identity):
    app = Resumable(App(b"data: private\n\n", FINISH), hub, owner=owner)
    first = await Call(app, headers={"Authorization": "old"}, user=identity)

    rotated = await Call(app, first.location, headers={"Authorization": "new"}, user=identity)
    other = await Call(app, first.location, headers={"Authorization": "old"}, user="eve")
    nobody = await Call(app, first.location)

    assert (rotated.data, other.status, nobody.status) == (["private"], 404, 404)


def own_cookie(call):
    return call.headers["set-cookie"].partition(";")[0]


async def test_a_stream_begun_with_cookies_is_bound_to_that_client(hub):
    route = App(b"data: private\n\n")
    app = Resumable(route, hub)
    first = await Call(app, headers={"Cookie": "session=ann; theme=dark"}).received(1)
    others = await Call(Resumable(App(FINISH), hub), headers={"Cookie": "session=bob"})

    for cookies in "", "theme=dark", f"session=bob; theme=dark; {own_cookie(others)}":
        stranger = {"Cookie": cookies}
        assert (await Call(app, first.location, headers=stranger)).status == 404
        assert (await Call(app, first.location, method="DELETE", headers=stranger)).status == 404
    route.say(FINISH)

    assert "HttpOnly" in first.headers["set-cookie"]
    for cookies in "theme=dark;session=ann", f"session=rolled; _ga=1; {own_cookie(first)}":
        assert (await Call(app, first.location, headers={"Cookie": cookies})).data == ["private"]
    assert "ann" not in (await (await session_of(hub)).stream(first.stream_id)).record.meta


async def test_a_client_that_has_our_cookie_is_given_no_other(hub):
    app = Resumable(lambda *request: App(b"data: a\n\n", FINISH)(*request), hub)
    ours = {"Cookie": own_cookie(await Call(app, headers={"Cookie": "a=1"}))}

    second = await Call(app, headers=ours)

    assert "set-cookie" not in second.headers
    assert (await Call(app, second.location, headers=ours)).data == ["a"]
    assert (await Call(app, second.location)).status == 404


async def test_a_route_that_guards_a_hubs_stream_is_not_bypassed(hub):
    stream_id = await hub.start(Endless("private"))
    app = FastAPI()
    app.add_middleware(Resumable, hub=hub)

    @app.api_route("/", methods=["GET", "DELETE"])
    async def read(user: str = Header("")):
        if user != "ann":
            raise HTTPException(403)
        await hub.cancel(stream_id)
        return ReplyResponse(await hub.reply(stream_id))

    by_id = {"Last-Event-ID": f"{stream_id}:0"}
    assert (await Call(app, headers=by_id)).status == 403
    assert (await Call(app, f"midstream={stream_id}")).status == 403
    assert (await Call(app, f"midstream={stream_id}", method="DELETE")).status == 403
    assert (await hub.status(stream_id)).state == "running"

    own = await Call(app, headers={"User": "ann"})
    assert "midstream-location" not in own.headers
    assert (own.ids[0], own.body.count(b": end\n")) == (f"{stream_id}:0", 1)
    assert len(await hub.streams()) == 1
