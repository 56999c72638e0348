"""Pages on another loopback origin, in real Chromium."""

import asyncio

import pytest
from starlette.responses import HTMLResponse

from tests.server.scripted import Asking
from tests.server.streams import error_of
from tests.support.proxy import CLOSE, CUT, FaultyProxy
from tests.support.servers import serving

EVENT_SOURCE = """url => new Promise(resolve => {
    const source = new EventSource(url), received = [];
    source.onmessage = event => window.began = received.push(event.data);
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(received);
})"""

FETCH_AND_RESUME = """async url => {
    const headers = {Authorization: "Bearer k", "Content-Type": "application/json"};
    const first = await fetch(url, {method: "POST", headers, body: "{}"});
    const location = new URL(first.headers.get("Midstream-Location"), url);
    await first.body.cancel();
    headers["Last-Event-ID"] = location.searchParams.get("midstream") + ":0";
    return (await fetch(location, {headers})).text();
}"""


@pytest.fixture
async def site(page):
    with serving(HTMLResponse("<!doctype html><title>A page</title>"), lifespan="off") as url:
        await page.goto(url)
        yield page


async def test_a_plain_event_source_resumes_through_cuts_and_stops_at_the_end(
    site, relay, upstream
):
    sent = [f"token {number} é" for number in range(60)]
    with FaultyProxy(relay.url, faults=[CUT, CLOSE], after=(150, 500)) as proxy:
        received = asyncio.create_task(site.evaluate(EVENT_SOURCE, f"{proxy.url}/events"))
        call = (await asyncio.to_thread(upstream.call)).stream(b"retry: 10\n")
        call.send(f"data: {sent[0]}\n\n".encode())
        # Only an EventSource that has had an event can say which stream it was reading.
        await site.wait_for_function("window.began")
        for payload in sent[1:]:
            call.send(f"data: {payload}\n\n".encode())
            await asyncio.sleep(0.005)
        call.end()
        assert await received == sent
    assert proxy.counts.total() >= 5


async def test_fetch_finds_the_location_and_resumes(site, relay, upstream):
    text = asyncio.create_task(site.evaluate(FETCH_AND_RESUME, f"{relay.url}/v1/chat"))
    (await asyncio.to_thread(upstream.call)).stream(b"data: one\n\n", b"data: two\n\n").end()
    assert "data: two" in await text
    assert "data: one" not in await text


SNOOPING_PAGE = b"""<script>
    async function attempt(action) {
        try { return await action(); } catch (error) { return error.name; }
    }
    window.found = Promise.all([
        attempt(() => JSON.stringify({...sessionStorage, ...localStorage})),
        attempt(() => open("/_midstream/").document.title),
        attempt(() => fetch("/_midstream/health").then(response => response.status)),
        attempt(() => navigator.serviceWorker.register("/worker.js").then(() => "registered")),
    ]);
</script>"""


@pytest.mark.parametrize("headers", [["Content-Type: text/html"], []], ids=["typed", "sniffed"])
async def test_a_relayed_page_has_no_way_to_the_console(page, upstream, relay, headers):
    await page.route("**/favicon.ico", lambda route: route.abort())
    await page.goto(relay.console_url)
    assert relay.token in await page.evaluate("JSON.stringify({...sessionStorage})")
    loading = asyncio.create_task(page.goto(f"{relay.url}/page"))
    (await asyncio.to_thread(upstream.call)).answer(SNOOPING_PAGE, *headers)
    await loading
    found = await page.evaluate("window.found")
    assert found == ["SecurityError", "SecurityError", "TypeError", "SecurityError"]


def test_a_service_worker_is_not_relayed(relay, upstream):
    asking = Asking(relay, "/worker.js", "Service-Worker: script")
    assert error_of(asking) == (403, "forbidden_worker")
