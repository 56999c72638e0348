"""Tasks that share an id, on agents that have no card and tell tenants apart by a header."""

import asyncio
import json

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from midstream.asgi import ResumableAgent
from midstream.hub import Hub
from tests.agent.wire import Caller
from tests.support.servers import serving

TENANTS = ["ann", "bob", "cat", "dan", "eve", "fay", "gus"]


class OneTaskEach:
    """Every tenant's task is `t`, and its one chunk is the tenant's name.

    `context` is a template for the context id, and `tells` says where it appears.
    """

    def __init__(self, context="c", tells=("stream", "get"), history=False):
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
        return task | ({"history": self.said[tenant]} if self.history else {})

    def events(self, tenant):
        return [
            {"task": self.task(tenant, "stream", "WORKING")},
            {"artifactUpdate": {"taskId": "t", "artifact": {"parts": [{"text": tenant}]}}},
            {"statusUpdate": {"taskId": "t", "status": {"state": "TASK_STATE_INPUT_REQUIRED"}}},
        ]


def resumable(agent, store="memory://"):
    return serving(ResumableAgent(agent, Hub(store)), lifespan="off")


def tenant(url, name, binding="1.0-jsonrpc", token="old"):
    caller = Caller(url, binding, token=token)
    caller.headers["x-tenant"] = name
    return caller


@pytest.mark.parametrize("tells", [("stream",), ("get",), ()])
async def test_a_context_id_need_not_be_in_both_the_stream_and_the_task(tells):
    with resumable(OneTaskEach(tells=tells)) as url:
        await tenant(url, "ann").send("")
        renewed = tenant(url, "ann", token="new")
        assert (await renewed.send("", "t")).seqs == [3, 4, 5]
        assert (await renewed.subscribe("t", 0)).seqs == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("tells", [("stream", "get"), ("stream",), ("get",)])
@pytest.mark.parametrize("context", ["c", "of {}"])
async def test_tenants_that_only_a_header_tells_apart_get_their_own_events(context, tells):
    with resumable(OneTaskEach(context, tells)) as url:
        for name in TENANTS:
            assert (await tenant(url, name).send("")).ids == ["t:0", "t:1", "t:2"]
        for number, name in enumerate(TENANTS):
            own = f"{name} input-required"
            old, new, *by_rest = [
                (await tenant(url, name, binding, token).subscribe("t", 0)).story
                for binding in ("1.0-jsonrpc", "1.0-rest")
                for token in ("old", "new")
            ]
            assert {old, new, *by_rest} <= {own, "error"}
            # Later namesakes are filed under their context id, which this agent then withholds.
            assert old == own or (tells == ("stream",) and number > 2)
            assert new == (own if context != "c" and len(tells) == 2 else "error")


async def test_tasks_of_one_id_that_begin_at_once_are_kept_apart(tmp_path):
    with resumable(OneTaskEach(), f"sqlite:///{tmp_path}/hub.db") as url:
        callers = [tenant(url, name) for name in TENANTS]
        for task_id, seqs in (None, [0, 1, 2]), ("t", [3, 4, 5]):
            turns = await asyncio.gather(*(caller.send("", task_id) for caller in callers))
            assert [turn.ids for turn in turns] == [[f"t:{seq}" for seq in seqs]] * len(callers)
        for name, caller in zip(TENANTS, callers, strict=True):
            assert (await caller.subscribe("t", 3)).story == f"{name} input-required"


async def test_a_caller_who_may_choose_a_tasks_id_does_not_join_the_log_of_anothers():
    with resumable(OneTaskEach()) as url:
        await tenant(url, "ann").send("")
        assert (await tenant(url, "bob").send("", "t")).seqs == [0, 1, 2]
        for name in "ann", "bob":
            assert (await tenant(url, name).subscribe("t", 0)).story == f"{name} input-required"


async def test_a_task_that_was_never_streamed_is_told_from_its_namesake_by_its_history():
    with resumable(OneTaskEach(history=True)) as url:
        await tenant(url, "ann").send("")
        await tenant(url, "bob").send("", verb="send")
        assert (await tenant(url, "bob").subscribe("t", 0)).story == "error"
        renewed = await tenant(url, "ann", token="new").subscribe("t", 0)
        assert renewed.story == "ann input-required"


@pytest.mark.parametrize("hosts", [("one.test", "other.test"), ("same.test", "same.test")])
async def test_two_agents_without_cards_that_give_out_one_id_are_kept_apart(tmp_path, hosts):
    store = f"sqlite:///{tmp_path}/hub.db"
    with resumable(OneTaskEach(), store) as first, resumable(OneTaskEach(), store) as second:
        one, other = tenant(first, "ann"), tenant(second, "ann")
        one.headers["host"], other.headers["host"] = hosts
        await one.send("")
        assert (await other.send("")).seqs == [0, 1, 2]
        await one.send("", "t")
        assert (await one.subscribe("t", 1)).seqs == [2, 3, 4, 5]
        assert (await other.subscribe("t", 1)).seqs == [2]
