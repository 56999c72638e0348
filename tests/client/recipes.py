"""The manual's recipes, with the real frameworks. `make recipes` installs those and runs this."""

import ast
import io
import re
from functools import partial

import httpx2
import pytest

from midstream.asgi import Resumable
from midstream.hub import Hub
from midstream.sse.wire import generate_id
from tests.support.environment import ROOT
from tests.support.models import TEXT
from tests.support.proxy import BEFORE_HEADERS, CLOSE, CUT, FaultyProxy
from tests.support.servers import serving

PAGE = (ROOT / "docs/client.md").read_text(encoding="utf-8")
RECIPES = re.findall(r"^(.*):\n\n```python recipe\n((?s:.*?))^```", PAGE, re.MULTILINE)

# Left to themselves, the frameworks would send traces and fetch tables.
ENVIRONMENT = {
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_API_KEY": "unused",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def test_every_recipe_is_found():
    assert len(RECIPES) == PAGE.count("```python recipe") > 0


@pytest.mark.parametrize(("name", "source"), RECIPES, ids=[name for name, _ in RECIPES])
async def test_a_cut_answer_is_whole_and_asked_once(name, source, model, tmp_path, monkeypatch):
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    printed = io.StringIO()
    namespace = {"print": partial(print, file=printed)}
    with (
        serving(Resumable(model, Hub(f"sqlite:///{tmp_path}/streams.db"))) as url,
        FaultyProxy(
            url, faults=[CUT, CLOSE], after=(500, 3000), early=[BEFORE_HEADERS, None], seed=1
        ) as proxy,
    ):
        # A store can say that a key is unused only if it was open before the request was sent.
        httpx2.get(url, params={"midstream": generate_id()})
        source = source.replace("http://127.0.0.1:8787", proxy.url)
        await eval(compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)

    assert printed.getvalue() == TEXT
    assert model.calls.total() == 1
    assert proxy.counts[BEFORE_HEADERS] > 0 < proxy.counts[CUT] + proxy.counts[CLOSE]
