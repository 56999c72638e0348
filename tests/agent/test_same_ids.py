"""Tasks that share an id, on agents that have no card and tell tenants apart by a header."""

import asyncio
import json
import secrets
import uuid

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from midstream.agent._identity import is_unguessable
from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from tests.agent.wire import Caller
from tests.support.servers import serving

TENANTS = ["ann", "bob", "cat", "dan", "eve", "fay", "gus"]


class OneTaskEach:
    """Every tenant's task is `t`, and its one chunk is the tenant's name.

    `context` is a template for the context id. `tells` says where it appears, and `history` where
    the messages do.
    """

    def __init__(self, context="c", tells=("stream", "get"), history=()):
        self.context, self.tells, self.history = context, tells, history
        self.said = {}

    async def __call__(self, scope, receive, send):
        await (await self.answer(Request(scope, receive)))(scope, receive, send)

    async def answer(self, request):
        if "well-known" in request.url.path:
            return Response(status_code=404)
        tenant = request.headers["x-tenant"]
        call = await request.json() if request.method == "POST" else {}

        def sealed(result):
            return (
                {"jsonrpc": "2.0", "id": call["id"], "result": result} if "id" in call else result
            )

        if message := call.get("params", call).get("message"):
            self.said.setdefault(tenant, []).append(message)
            if call.get("method") != "SendMessage":
                frames = [f"data: {json.dumps(sealed(one))}\n\n" for one in self.events(tenant)]
                return StreamingResponse(iter(frames), media_type="text/event-stream")
        if tenant not in self.said:
            return Response(status_code=404)
        return JSONResponse(sealed(self.task(tenant, "get", "INPUT_REQUIRED")))

    def task(self, tenant, where, state):
        task = {"id": "t", "status": {"state": f"TASK_STATE_{state}"}}
        if where in self.tells:
            task["contextId"] = self.context.format(tenant)
        return task | ({"history": self.said[tenant]} if where in self.history else {})

    def events(self, tenant):
        return [
            {"task": self.task(tenant, "stream", "WORKING")},
            {"artifactUpdate": {"taskId": "t", "artifact": {"parts": [{"text": tenant}]}}},
            {"statusUpdate": {"taskId": "t", "status": {"state": "TASK_STATE_INPUT_REQUIRED"}}},
        ]


def resumable(agent, store="memory://", **options):
    return serving(ResumableAgent(agent, Hub(store), **options), lifespan="off")


def tenant(url, name, binding="1.0-jsonrpc", token=None):
    caller = Caller(url, binding, token=token)
    caller.headers["x-tenant"] = name
    return caller


def tenant_of(scope):
    return dict(scope["headers"])[b"x-tenant"]


async def stories(url, token=None):
    """What each tenant gets of its task over either binding."""
    return [
        (await tenant(url, name, binding, token).subscribe("t", 0)).story
        for name in TENANTS
        for binding in ("1.0-jsonrpc", "1.0-rest")
    ]


OWN_STORIES = [f"{name} input-required" for name in TENANTS for _ in range(2)]
RANDOM_CONTEXT = "{}-" + str(uuid.UUID(int=0x5F0C91D2_7A3E_4B68_9C14_E02B7D8A6F35))


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ({}, {"task_key": tenant_of}),
        ({}, {"owner": tenant_of}),
        ({"context": RANDOM_CONTEXT}, {}),
        ({"history": ("get",)}, {}),
    ],
    ids=["task_key", "owner", "context id", "message id"],
)
async def test_each_proof_gives_every_tenant_its_own_log(agent, options):
    with resumable(OneTaskEach(**agent), **options) as url:
        for name in TENANTS:
            assert (await tenant(url, name, token="old").send("")).ids == ["t:0", "t:1", "t:2"]

        assert await stories(url, token="new") == OWN_STORIES
        assert (await tenant(url, "bob").send("", "t")).seqs == [3, 4, 5]
        assert (await tenant(url, "bob").subscribe("t", 0)).seqs == [1, 2, 3, 4, 5]


async def test_the_first_requests_credentials_are_proof_whatever_its_other_headers():
    with resumable(OneTaskEach()) as url:
        await tenant(url, "ann", token="hers").send("")
        again = tenant(url, "ann", "1.0-rest", token="hers")
        again.headers["x-other"] = "1"

        assert (await again.subscribe("t", 0)).story == "ann input-required"
        assert (await tenant(url, "ann", token="new").subscribe("t", 0)).story == "error"


@pytest.mark.parametrize("context", ["c", "of {}"])
async def test_without_a_proof_the_replay_is_refused_and_names_the_option(context):
    with resumable(OneTaskEach(context)) as url:
        await tenant(url, "ann").send("")

        [error] = (await tenant(url, "ann").subscribe("t", 0)).typed
        follow_up = await tenant(url, "ann").send("", "t")

    assert "task_key=" in error.message
    assert follow_up.seqs[0] > 10**15


@pytest.mark.parametrize("history", [(), ("get",), ("stream", "get")])
@pytest.mark.parametrize("tokens", [(None, None), ("hers", "his")])
async def test_a_task_that_was_never_streamed_does_not_get_its_namesakes_log(history, tokens):
    with resumable(OneTaskEach(history=history)) as url:
        await tenant(url, "ann", token=tokens[0]).send("")
        bob = tenant(url, "bob", token=tokens[1])
        await bob.send("", verb="send")

        assert (await bob.subscribe("t", 0)).story == "error"


async def test_tenants_behind_one_credential_never_get_each_others_events(tmp_path):
    with resumable(OneTaskEach(), f"sqlite:///{tmp_path}/hub.db") as url:
        callers = [tenant(url, name, token="gateway") for name in TENANTS]
        for task_id, seqs in (None, [0, 1, 2]), ("t", [3, 4, 5]):
            turns = await asyncio.gather(*(caller.send("", task_id) for caller in callers))
            assert [turn.ids for turn in turns] == [[f"t:{seq}" for seq in seqs]] * len(callers)
        for name, caller in zip(TENANTS, callers, strict=True):
            assert (await caller.subscribe("t", 3)).story == f"{name} input-required"
            caller.headers["x-other"] = "1"
            assert (await caller.subscribe("t", 3)).story == "error"


async def test_a_caller_who_may_choose_a_tasks_id_does_not_join_the_log_of_anothers():
    with resumable(OneTaskEach(), task_key=tenant_of) as url:
        await tenant(url, "ann").send("")
        assert (await tenant(url, "bob").send("", "t")).seqs == [0, 1, 2]
        for name in "ann", "bob":
            assert (await tenant(url, name).subscribe("t", 0)).story == f"{name} input-required"


async def test_two_agents_without_cards_that_give_out_one_id_are_kept_apart_by_host(tmp_path):
    store = f"sqlite:///{tmp_path}/hub.db"
    with resumable(OneTaskEach(), store) as first, resumable(OneTaskEach(), store) as second:
        one, other = tenant(first, "ann", token="hers"), tenant(second, "ann", token="hers")
        await one.send("")
        assert (await other.send("")).seqs == [0, 1, 2]
        await one.send("", "t")
        assert (await one.subscribe("t", 1)).seqs == [2, 3, 4, 5]
        assert (await other.subscribe("t", 1)).seqs == [2]


@pytest.mark.parametrize(
    "id",
    [
        "1",
        "task-20270102-153000-000123",
        "TenantAcmeTaskNumber0001",
        "65a1f0c2e4b0a1b2c3d4e5f6",  # a database's object id: a time and a counter
        "0" * 31 + "1",
        "00000000-0000-4000-8000-000000000001",
        str(uuid.uuid5(uuid.NAMESPACE_OID, "1")),
    ],
)
def test_these_ids_can_be_guessed(id):
    assert not is_unguessable(id)


def test_random_ids_cannot():
    for _ in range(200):
        for id in uuid.uuid4(), uuid.uuid4().hex, f"task_{uuid.uuid4()}", secrets.token_urlsafe(48):
            assert is_unguessable(str(id))
