"""Who gets a task's events."""

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Mount

from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from tests.agent.wire import Caller
from tests.support.agents import BINDINGS, Desk, agent_app
from tests.support.servers import serving


@pytest.mark.parametrize("token", ["mallory", None])
async def test_someone_whom_the_agent_refuses_gets_no_event(url, binding, token):
    alice = Caller(url, binding, token="alice")
    first = await alice.send("1 ask")
    task_id = first.task_id
    replay = await alice.subscribe(task_id, 0)
    generated = first.location.params["midstream"]
    stranger = Caller(url, binding, token=token)
    by_task = [
        *[await Caller(url, other, token=token).subscribe(task_id, 0) for other in BINDINGS],
        await stranger.subscribe(task_id),
        await stranger.send("1", task_id),
    ]
    assert all("not found" in answer.typed[0].message for answer in by_task)
    by_stream = [
        await stranger.request("GET", first.location),
        await stranger.request("GET", replay.location),
        await stranger.request("GET", f"{url}/rpc?midstream={task_id}", first.ids[0]),
        await stranger.request("DELETE", first.location),
    ]
    assert [answer.status for answer in by_stream] == [404] * 4
    others = [
        await stranger.subscribe(task_id, f"{generated}:0"),
        await stranger.subscribe((await stranger.send("ask")).task_id, first.ids[0]),
        await stranger.request("GET", f"{url}/rpc", first.ids[0]),
    ]
    for answer in by_task + by_stream + others:
        assert answer.story in ("error", "")
        assert not set(answer.ids) & set(first.ids)
    assert (await alice.send("1", task_id)).seqs == [4, 5, 6]


async def test_the_agent_decides_so_a_new_token_of_the_same_user_will_do(url, binding):
    first = await Caller(url, binding, token="alice.1").send("1")
    renewed = Caller(url, binding, token="alice.2")
    replay = await renewed.subscribe(first.task_id, 0)
    assert replay.events == first.events[1:]
    assert (await renewed.request("GET", replay.location, first.ids[1])).events == first.events[2:]


class Doorman:
    """Once it has an `answer`, gives that in the agent's place."""

    def __init__(self, app):
        self.app = app
        self.answer = None

    async def __call__(self, scope, receive, send):
        await (self.answer or self.app)(scope, receive, send)


async def raising(scope, receive, send):
    raise RuntimeError("the task store is down")


async def silent(scope, receive, send):
    pass


async def test_a_refusal_is_passed_on_and_anything_unclear_is_one(desk, binding):
    doorman = Doorman(agent_app(desk))
    with serving(ResumableAgent(doorman, Hub("memory://"))) as url:
        caller = Caller(url, binding)
        task_id = (await caller.send("1")).task_id
        ticket = (await caller.subscribe(task_id, 0)).location

        doorman.answer = PlainTextResponse("Who?", 401, {"WWW-Authenticate": "Bearer"})
        for answer in await caller.subscribe(task_id, 0), await caller.request("GET", ticket):
            assert (answer.status, answer.body) == (401, b"Who?")
            assert answer.response.headers["www-authenticate"] == "Bearer"

        other = {"id": "another", "status": {"state": "completed"}}
        for doorman.answer in (
            raising,
            silent,
            PlainTextResponse("<html>Please log in</html>"),
            PlainTextResponse("", 302, {"Location": "/login"}),
            JSONResponse({"result": None}),
            JSONResponse({"result": other} if caller.jsonrpc else other),
            StreamingResponse(iter(lambda: ": ping\n\n", None), media_type="text/event-stream"),
        ):
            [error] = (await caller.subscribe(task_id, 0)).typed
            assert error.data[0]["reason"] == "TASK_UNVERIFIED"
        doorman.answer = silent
        assert (await caller.request("GET", ticket)).status == 503


async def assert_kept_apart(one, other):
    """Both give their task the id `same`, and the callers make the context ids the same too."""
    first = await one.send("1 ask", context_id="same")
    second = await other.send("2 note ask", context_id="same")
    assert first.ids[0] == second.ids[0] == "same:0"
    assert (await one.subscribe("same", 0)).events == first.events[1:]
    assert (await other.subscribe("same", 0)).events == second.events[1:]


@pytest.mark.parametrize("bindings", [BINDINGS[:1] * 2, BINDINGS[1:2] * 2, BINDINGS[:2]])
async def test_two_tenants_never_see_each_others_tasks(tmp_path, bindings):
    tenants = {
        name: agent_app(Desk(tmp_path / name), task_id="same") for name in ("acme", "globex")
    }

    async def by_tenant(scope, receive, send):
        # The SDK runs one task per id, whoever owns it, so each tenant needs a handler.
        message = await receive()
        is_acme = b"acme" in message["body"] or "acme" in scope["path"]
        messages = [message]

        async def again():
            return messages.pop() if messages else await receive()

        await tenants["acme" if is_acme else "globex"](scope, again, send)

    with serving(ResumableAgent(by_tenant, Hub("memory://")), lifespan="off") as url:
        acme, globex = (
            Caller(url, binding, tenant=name)
            for binding, name in zip(bindings, tenants, strict=True)
        )
        await assert_kept_apart(acme, globex)


async def test_a_tenant_reads_its_task_by_either_binding_and_no_other_tenant_does(url):
    first = await Caller(url, "1.0-jsonrpc", tenant="acme").send("1")
    replay = await Caller(url, "1.0-rest", tenant="acme").subscribe(first.task_id, 0)
    assert replay.results == first.results[1:]
    for binding in BINDINGS[:2]:
        for tenant in "globex", None:
            answer = await Caller(url, binding, tenant=tenant).subscribe(first.task_id, 0)
            assert answer.story == "error"


@pytest.mark.parametrize("told_by", ["card", "name"])
async def test_two_agents_on_one_hub_never_see_each_others_tasks(tmp_path, told_by):
    def agent(name):
        card_name, name = (name, None) if told_by == "card" else ("twin", name)
        app = agent_app(Desk(tmp_path / f"{card_name}{name}"), name=card_name, task_id="same")
        return ResumableAgent(app, Hub(f"sqlite:///{tmp_path}/hub.db"), name=name)

    with serving(agent("one")) as one, serving(agent("other")) as other:
        await assert_kept_apart(Caller(one), Caller(other))


@pytest.mark.parametrize("wrapped", ["each", "together"])
async def test_two_agents_in_one_app_never_see_each_others_tasks(tmp_path, wrapped):
    hub = Hub("memory://")
    apps = {name: agent_app(Desk(tmp_path / name), task_id="same") for name in "ab"}
    if wrapped == "each":
        apps = {name: ResumableAgent(app, hub) for name, app in apps.items()}
    app = Starlette(routes=[Mount(f"/{name}", app) for name, app in apps.items()])
    with serving(app if wrapped == "each" else ResumableAgent(app, hub)) as url:
        await assert_kept_apart(Caller(f"{url}/a"), Caller(f"{url}/b"))


async def test_a_task_of_the_same_id_in_another_context_has_no_access(tmp_path):
    def agent(name):
        app = agent_app(Desk(tmp_path / name), task_id="1")
        return ResumableAgent(app, Hub(f"sqlite:///{tmp_path}/hub.db"))

    with serving(agent("one")) as one, serving(agent("other")) as other:
        await Caller(one).send("1")
        await Caller(other).send("1", verb="send")
        assert (await Caller(other).subscribe("1", 0)).story == "error"
