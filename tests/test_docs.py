"""The manual's examples run, its links lead somewhere, and its reference is current."""

import ast
import asyncio
import inspect
import re

import pytest

from midstream.asgi import Resumable
from midstream.hub import Hub
from scripts import api_reference
from tests.support.environment import ROOT
from tests.support.models import WORDS, MockModel, chat_frames
from tests.support.servers import serving

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def model_url():
    with serving(Resumable(MockModel(), Hub())) as url:
        yield url


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(text_of(page))], ids=lambda page: page.name
)
def test_the_examples_run(page, model_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    (tmp_path / "answer.sse").write_bytes(b"".join(chat_frames(WORDS)))
    namespace = {"__name__": "example"}

    with asyncio.Runner() as runner:
        for block in CODE.findall(text_of(page)):
            source = block.replace("http://127.0.0.1:8787", model_url)
            code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, namespace)):
                runner.run(result)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", text_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = text_of(ROOT / "README.md")

    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme
    ] == []


def test_the_api_reference_is_current():
    assert text_of(api_reference.PAGE) == api_reference.render(), "run `make docs`"
