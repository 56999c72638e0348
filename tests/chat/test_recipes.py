"""The recipes that test_surviving.py does not cover, and the guide's copies of the code."""

import os
import re
import sys
from pathlib import Path

import pytest

from midstream.client import Client
from tests.chat.stage import BEGINNING, PASSWORD, QUESTION, WHOLE, Tab
from tests.support.environment import ROOT
from tests.support.models import TEXT, MockModel
from tests.support.node import run_script
from tests.support.proxy import BEFORE_HEADERS, CLOSE, CUT, FaultyProxy
from tests.support.serve import Serve
from tests.support.servers import free_port, running, serving
from tests.support.waiting import eventually

EXAMPLE = ROOT / "examples/chat"

START_RUN = """([url, question]) => {
    window.run = askWithAgUi(url, question, {
        onTextMessageContentEvent({ event, agent }) {
            document.title += event.delta;
            window.agent = agent;
        },
    });
}"""


@pytest.fixture
def layout(react_bundle):
    return Tab.LAYOUTS[1]


@pytest.mark.asyncio(loop_scope="session")
async def test_ag_uis_agent_gets_its_answer_through_cuts(scene):
    page = (await scene.tab()).page
    await page.get_by_label("Question").wait_for()
    scene.proxy.faults, scene.proxy.after = [CUT, CLOSE], (0, 800)
    scene.model.finish()

    await page.evaluate(START_RUN, [scene.url, QUESTION])
    run = await page.evaluate("run")

    assert [message["content"] for message in run["newMessages"]] == [WHOLE]
    assert scene.proxy.counts.total() > 5
    await scene.saves((QUESTION, WHOLE, "completed"))


@pytest.mark.asyncio(loop_scope="session")
async def test_ag_uis_abort_stops_the_model_and_saves_the_part(scene):
    page = (await scene.tab()).page
    await page.evaluate(START_RUN, [scene.url, QUESTION])
    await page.wait_for_function("document.title.includes('1run')")

    await page.evaluate("agent.abortRun()")

    await eventually(lambda: scene.model.abandoned)
    await scene.saves((QUESTION, BEGINNING, "cancelled"))


@pytest.mark.asyncio(loop_scope="session")
async def test_ag_uis_question_in_parts_is_saved_as_its_text(scene):
    page = (await scene.tab()).page
    image = {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}
    parts = [{"type": "text", "text": QUESTION[:6]}, image, {"type": "text", "text": QUESTION[6:]}]
    scene.model.finish()

    await page.evaluate(START_RUN, [scene.url, parts])
    run = await page.evaluate("run")

    assert [message["content"] for message in run["newMessages"]] == [WHOLE]
    await scene.saves((QUESTION, WHOLE, "completed"))


@pytest.mark.parametrize("messages", [[], [{"id": "1", "role": "assistant", "parts": []}]])
@pytest.mark.parametrize(
    ("route", "run"),
    [
        ("ai-sdk", {"trigger": "submit-message", "id": "1"}),
        ("ag-ui", {"threadId": "1", "runId": "1", "tools": [], "context": []}),
    ],
)
def test_a_run_without_a_question_is_refused(workers, cookies, route, run, messages):
    with Client(cookies={cookie["name"]: cookie["value"] for cookie in cookies}) as client:
        url = f"{workers.urls[0]}/chats/unasked/{route}"
        response = client.post(url, json={**run, "messages": messages})

    assert (response.status_code, response.text) == (422, '{"detail":"There is no question."}')


def test_the_openai_sdk_in_node_gets_its_answer_through_cuts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    model, faults = MockModel(), {"faults": [CUT, CLOSE], "early": [BEFORE_HEADERS, None, None]}
    with (
        serving(model) as upstream,
        Serve("--upstream", upstream) as relay,
        FaultyProxy(relay.url, after=(0, 1000), **faults) as proxy,
    ):
        assert run_script(Path(__file__).with_name("ask_openai.js"), f"{proxy.url}/v1") == TEXT

    assert proxy.counts.total() > 5
    assert model.calls.total() == 1


def test_the_example_runs_as_it_is_on_its_sample(tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "examples.chat.app:app", "--port", port]
    variables = os.environ | {"CHAT_DATA": str(tmp_path), "UPSTREAM": "", "STORE": ""}
    with (
        running(command, port, cwd=ROOT, env=variables),
        Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client,
    ):
        assert "resumableFetch" in client.get("/midstream/client.js").text
        client.post("/users", json={"name": "first", "password": PASSWORD})
        with client.stream("POST", "/chats/1/stream", json={"question": QUESTION}) as response:
            assert next(response.iter_lines()) == 'data: {"type":"text-delta","delta":"This"}'
        assert [turn["question"] for turn in client.get("/chats/1").json()] == [QUESTION]
        as_json = {"Content-Type": "application/json"}
        refused = client.post("/chats/2/stream", content=r'{"question":"\ud800"}', headers=as_json)
        assert (refused.status_code, refused.json()["detail"][:9]) == (422, "question:")


def test_the_guides_code_is_that_of_the_example():
    guide = (ROOT / "docs/chat.md").read_text(encoding="utf-8")
    paths = [path for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".js", ".jsx")]
    sources = [path.read_text(encoding="utf-8") for path in paths]
    blocks = re.findall(r"^```(?:py|jsx?)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)

    assert len(blocks) > 5
    assert [block for block in blocks if not any(block in source for source in sources)] == []


def test_the_example_names_midstream_on_ten_lines_at_most():
    code = "".join(path.read_text(encoding="utf-8") for path in EXAMPLE.glob("*.py"))
    code = re.sub(r'""".*?"""|#[^\n]*', "", code, flags=re.DOTALL)
    imported = ", ".join(re.findall(r"^from midstream\S* import (.*)", code, re.MULTILINE))
    names = "|".join(["midstream", "hub", *imported.split(", ")])

    assert 0 < len(re.findall(rf"^.*\b({names})\b", code, re.MULTILINE)) <= 10
