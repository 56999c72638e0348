import asyncio

import pytest
import pytest_asyncio
from playwright.async_api import expect

from midstream.hub import Hub
from tests.console.streams import asking
from tests.support.browser import chromium
from tests.support.serve import Serve
from tests.support.servers import free_port

expect.set_options(timeout=30_000)


@pytest.fixture
async def hub(request):
    """A hub in memory, with the limits that an indirect parameter gives."""
    async with Hub(**getattr(request, "param", {})) as opened:
        yield opened


@pytest.fixture
async def client(hub):
    async with asking(hub) as opened:
        yield opened


@pytest.fixture(scope="session")
def server():
    """A relay with two workers, whose upstream is down."""
    with Serve("--upstream", f"http://127.0.0.1:{free_port()}", "--workers", 2) as started:
        yield started


@pytest_asyncio.fixture(loop_scope="module")
async def served_hub(server):
    """A hub on the server's store, which starts empty."""
    async with Hub(server.store) as opened:
        await asyncio.gather(*(opened.delete(old.stream_id) for old in await opened.streams(5000)))
        yield opened


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, served_hub):
    """A fresh tab. A script's error, a breach of the policy or a second origin fails the test."""
    context = await browser.new_context(viewport={"width": 1200, "height": 740})
    page = await context.new_page()
    faults, origins = [], set()
    context.on("weberror", lambda raised: faults.append(raised.error.stack))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    await context.close()
    assert faults == []
    assert len(origins) == 1
