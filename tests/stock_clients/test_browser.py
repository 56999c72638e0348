"""`EventSource` and fetch-event-source in Chromium: their rows, and their own reconnecting."""

import asyncio
from pathlib import Path

import httpx2
import pytest
import pytest_asyncio

from tests.stock_clients.table import cases, check
from tests.support.browser import chromium
from tests.support.models import TEXT
from tests.support.node import bundle

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def in_page(servers):
    """Calls a function of page.js with a job, in a page of the job's origin if that has one."""
    script = bundle(Path(__file__).with_name("page.js"))
    async with chromium() as browser:
        pages = {url: await browser.new_page() for url in (servers.url, servers.cutting_url)}
        for url, page in pages.items():
            await page.goto(url)
            await page.add_script_tag(content=script, type="module")
            await page.wait_for_function("'read' in window")

        def call(function, job):
            page = pages.get(job["url"].rsplit("/", 3)[0], pages[servers.url])
            return page.evaluate(f"job => {function}(job)", job)

        yield call


async def test_the_table(servers, in_page):
    todo = list(cases("Chromium", ["event-source", "fetch-event-source"]))

    results = await asyncio.gather(*(in_page("read", case.job(servers)) for case in todo))

    check(servers, dict(zip(todo, results, strict=True)))


async def test_an_event_source_cut_before_its_first_event_resumes(servers, in_page):
    case = ("event-source", "cut-first", "stock")

    seen = await in_page("read", {"api": case[0], "url": "/".join([servers.url, *case])})

    first, *_ = servers.stage.bodies[case]
    assert b"data" not in b"".join(first)
    assert seen == {"text": TEXT, "reported": []}
    assert servers.stage.source.calls[case] == 1


@pytest.mark.parametrize("resumable", [False, True], ids=["stock", "resumableFetch"])
async def test_fetch_event_source_cut_at_every_byte(servers, in_page, resumable):
    url = f"{servers.url}/numbers/at-once"
    whole = httpx2.get(f"{url}/sample").content
    first, last = whole.index(b"\n\n"), whole.rindex(b"\n\n")
    lengths = [0, *range(first + 1, len(whole) + 1)]

    async def read(length):
        name = f"{resumable}-{length}"
        job = {"url": f"{url}/{name}", "length": length, "resumable": resumable}
        seen = await in_page("readWithCut", job)
        return {**seen, "calls": servers.stage.source.calls["numbers", "at-once", name]}

    results = dict(zip(lengths, await asyncio.gather(*map(read, lengths)), strict=True))

    def where(member, usual):
        return {length: seen[member] for length, seen in results.items() if seen[member] != usual}

    # It takes an id for read before the blank line, and without an id it can only ask again.
    skips = {first + 1: ["1"], last + 1: ["0"]}
    assert where("data", ["0", "1"]) == ({} if resumable else skips)
    assert where("calls", 1) == ({} if resumable else {0: 2})
    assert results[last + 2]["statuses"] == [200, 204]
