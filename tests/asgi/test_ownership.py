import pytest

from midstream.asgi import Resumable
from midstream.hub.interface import session_of
from tests.asgi.support import FINISH, App, Call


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
