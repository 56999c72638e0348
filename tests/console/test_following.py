"""Following a stream in Chromium, through cuts, reloads and outages."""

import asyncio
import re
from contextlib import AsyncExitStack, suppress

import pytest
from playwright.async_api import expect

from midstream import llm
from midstream.errors import StreamEnded
from midstream.server._replay import SAMPLE
from tests.console.pages import (
    answer,
    button,
    connection,
    open_stream,
    resumed_from,
    rows,
    timeline,
)
from tests.console.streams import STOP, call, chat, write
from tests.hub.support import Endless, collect
from tests.support.browser import hold_gets
from tests.support.proxy import CLOSE, CUT, FaultyProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

# A list of an element's texts from now on, since one may be gone before a busy machine looks.
_COLLECT_TEXTS = """(node) => {
    const texts = [];
    new MutationObserver(() => texts.push(node.textContent)).observe(node, { childList: true });
    return texts;
}"""
# A headless browser never hides a tab.
_SET_HIDDEN = """() => {
    Object.defineProperty(document, "hidden", { value: %s, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


async def test_a_newcomer_starts_the_sample_on_a_relay_and_cancels_it(page, server, served_hub):
    await page.goto(server.console_url)
    await expect(page.get_by_text("No streams yet.")).to_be_visible()
    await button(page, "Start the sample").dblclick(delay=50)
    await button(page, "Cancel stream").click()
    await button(page, "Keep it running").click()
    await expect(answer(page)).to_have_text(re.compile(r"\w+ \w+ \w+"))
    await button(page, "Cancel stream").click()
    await button(page, "Cancel it").click()
    await expect(page.locator(".verdict")).to_have_text("The stream was cancelled.")
    assert [status.state for status in await served_hub.streams()] == ["cancelled"]

    async with page.expect_download() as download:
        await button(page, "Download").click()
    saved, whole = llm.Reader(), llm.Reader()
    saved.push((await (await download.value).path()).read_bytes())
    whole.push(SAMPLE.read_bytes())
    assert saved.message.text == await answer(page).text_content()
    assert whole.message.text.startswith(saved.message.text)


async def test_the_answer_carries_on_after_a_cut_and_a_reload(page, server, served_hub):
    asked = resumed_from(page)
    async with served_hub.writer("é/1") as writer:
        await writer.send(chat("One"))
        await open_stream(page, server, "é/1")
        await expect(answer(page)).to_have_text("One")

        said = await connection(page).evaluate_handle(_COLLECT_TEXTS)
        await button(page, "Cut the connection").click()
        await writer.send(chat(" two"))
        await expect(answer(page)).to_have_text("One two")
        assert (await said.json_value())[0].startswith("Cut after event 0")
        await expect(timeline(page)).to_contain_text("1 reconnection")

        await writer.send(chat(" three"))
        await expect(answer(page)).to_have_text("One two three")
        await page.reload()
        await expect(connection(page)).to_have_text("Resumed by Last-Event-ID é/1:2")
        await writer.send(chat(" four"))
        await writer.send(STOP)
    await expect(answer(page)).to_have_text("One two three four")
    await expect(page.locator(".about")).to_contain_text("completed")
    await expect(timeline(page)).to_contain_text(re.compile(r"2 reconnections.*after event 2"))
    await expect(timeline(page)).to_contain_text(re.compile(r"First token after .*\s+\d gap"))
    assert [id and id[-4:] for id in asked] == [None, "/1:0", "/1:2"]
    assert await page.locator("svg line.resume").count() == 2
    assert (await page.locator("svg rect.resume").first.bounding_box())["width"] > 1


async def test_nothing_is_lost_or_doubled_when_the_network_breaks(page, server, served_hub):
    words = [f"{number} " for number in range(3000)]
    stream_id = await write(served_hub, [*map(chat, words), STOP])
    with FaultyProxy(server.url, faults=[CUT, CLOSE], after=(3000, 5000), limit=2) as proxy:
        await page.goto(f"{proxy.url}/_midstream/?token={server.token}#stream={stream_id}")
        await expect(page.locator(".facts")).to_contain_text("Stop reason")
        assert proxy.counts.total() == 2
    assert await answer(page).text_content() == "".join(words)


async def test_an_outage_is_told_and_ends_by_itself(page, server, served_hub):
    async with served_hub.writer() as writer:
        await writer.send(chat("Before"))
        await open_stream(page, server, writer.stream_id)
        await expect(answer(page)).to_have_text("Before")
        await page.context.set_offline(True)
        await button(page, "Cut the connection").click()
        await button(page, "Start the sample").click()
        await expect(page.locator("#failure")).to_contain_text("Could not start the sample.")
        await expect(page.locator("#outage")).to_contain_text("The server cannot be reached.")
        await expect(connection(page)).to_contain_text("Connection lost after event 0")
        await writer.send(chat(" and after"))
        await page.context.set_offline(False)
        await expect(answer(page)).to_have_text("Before and after")
        await expect(page.locator("#outage")).to_be_empty()
        await writer.send(STOP)


async def test_hiding_or_leaving_a_stream_stops_reading_it_and_a_deleted_one_says_so(
    page, server, served_hub
):
    async def readers():
        return (await served_hub.status("a")).readers

    async def no_readers():
        return not await readers()

    async with served_hub.writer("a"):
        await open_stream(page, server, "a")
        await expect(page.get_by_text("Waiting for the first event")).to_be_visible()
        await eventually(readers)
        for hidden, condition in ("true", no_readers), ("false", readers):
            await page.evaluate(_SET_HIDDEN % hidden)
            await eventually(condition)
        await page.evaluate("location.hash = 'stream=absent'")
        await expect(page.get_by_text("unknown, expired or deleted")).to_be_visible()
        await eventually(no_readers)


async def test_on_plain_http_only_the_tab_with_the_focus_stays_connected(page, server, served_hub):
    await page.add_init_script("delete Navigator.prototype.locks")
    await open_stream(page, server, await served_hub.start(Endless("x")))
    await expect(connection(page)).to_have_text("Live")
    await page.evaluate("document.hasFocus = () => false; dispatchEvent(new Event('blur'))")
    await expect(connection(page)).to_contain_text("Updated each second")


async def test_seven_tabs_follow_their_streams_and_can_cancel_them(page, server, served_hub):
    tabs = [page, *[await page.context.new_page() for _ in range(6)]]
    async with AsyncExitStack() as stack:
        writers = [await stack.enter_async_context(served_hub.writer(f"s{n}")) for n in range(7)]
        await asyncio.gather(*(open_stream(tab, server, f"s{n}") for n, tab in enumerate(tabs)))
        for piece, text in ("One", "One"), (" two", "One two"):
            for writer in writers:
                await writer.send(chat(piece))
            for tab in tabs:
                await expect(answer(tab)).to_have_text(text)
        statuses = await served_hub.streams()
        assert sum(status.readers for status in statuses) == 3
        assert sum(status.resume_count for status in statuses) == 0

        polling = next(tabs[int(status.stream_id[1])] for status in statuses if not status.readers)
        await expect(rows(polling).filter(has_text="2 events")).to_have_count(7)
        await button(polling, "Cancel stream").click()
        await button(polling, "Cancel it").click()
        await expect(polling.locator(".verdict")).to_have_text("The stream was cancelled.")
        for writer in writers:
            await served_hub.cancel(writer.stream_id)


async def test_the_cancel_dialog_names_its_stream_and_goes_with_it(page, server, served_hub):
    stream_id = await served_hub.topic("chat:ada").reserve()
    await open_stream(page, server, stream_id)
    await expect(page.locator(".about")).to_contain_text("queued")
    await button(page, "Cancel stream").click()
    await expect(page.get_by_role("dialog")).to_contain_text(f"{stream_id[:11]}… chat:ada")
    await write(served_hub, ["x"], stream_id)
    await expect(page.get_by_role("dialog")).to_be_hidden()
    await expect(page.get_by_role("heading", name=stream_id)).to_be_focused()


async def test_every_reconnection_is_counted(page, server, served_hub):
    stream_id = await write(served_hub, ["x", "y"])
    for _ in range(60):
        await collect(served_hub.events(stream_id, after=0))
    await open_stream(page, server, stream_id)
    await expect(timeline(page)).to_contain_text("60 reconnections")


async def test_a_page_of_events_that_fails_to_load_leaves_the_label(page, server, served_hub):
    await open_stream(page, server, await write(served_hub, range(150)))
    await page.get_by_role("tab", name="Events").click()
    pager = page.locator("#events .pager")
    await expect(pager).to_contain_text("Events 50 to 149")
    await page.route("**/api/events*", lambda route: route.abort())
    await button(page, "First").click()
    await expect(page.get_by_text("Could not load more.")).to_be_visible()
    await expect(pager).to_contain_text("Events 50 to 149")
    await page.unroute("**/api/events*")
    await expect(pager).to_contain_text("Events 0 to 99")
    await expect(page.get_by_text("Could not load more.")).to_be_hidden()


async def test_an_event_of_very_many_lines_is_named_as_left_out(page, server, served_hub):
    await open_stream(page, server, await write(served_hub, [chat("Hi"), "x\n" * 300_000, STOP]))
    await expect(answer(page)).to_have_text("Hi")
    await expect(page.get_by_text("Too large to show: 1 event.")).to_be_visible()


async def test_a_long_stream_with_a_huge_event_makes_a_small_page(page, server, served_hub):
    tiny = '{"choices":[{"delta":{"content":"word "}}]}'
    payloads = [chat("x" * 5_000_000), *[tiny] * 99_997, chat("end"), STOP]
    await open_stream(page, server, await write(served_hub, payloads))
    await expect(page.locator(".facts")).to_contain_text("Stop reason")
    text = await answer(page).text_content()
    assert text.endswith("word word end")
    assert len(text) <= 120_000
    omitted = 5_000_000 + 5 * 99_997 + 3 - len(text)
    await expect(page.get_by_text(f"The first {omitted:,} characters are not")).to_be_visible()

    await page.get_by_role("tab", name="Events").click()
    listed = page.locator(".events li")
    for pressed, first in [(None, 99_900), ("Earlier", 99_800), ("First", 0), ("Later", 100)]:
        if pressed:
            await button(page, pressed).click()
        await expect(listed.first).to_have_attribute("value", str(first))
        await expect(listed).to_have_count(100)
        if first == 0:
            await expect(listed.first).to_contain_text(re.compile(r"4,99\d,\d+ more bytes"))
    assert await page.locator("*").count() < 1000


async def test_many_large_parts_make_a_small_page_too(page, server, served_hub):
    calls = [call("write", "ab " * 10_000, index) for index in range(210)]
    await open_stream(page, server, await write(served_hub, [chat("Short"), *calls, STOP]))
    await expect(page.locator(".facts")).to_contain_text("Stop reason")
    await expect(page.get_by_text("more parts than are shown")).to_be_visible()
    texts = await answer(page).all_text_contents()
    assert (len(texts), texts[0]) == (200, "Short")
    assert all(texts)
    assert sum(map(len, texts)) <= 250_000


async def test_a_stream_that_takes_over_an_id_is_not_joined_to_the_last(page, server, served_hub):
    with suppress(StreamEnded):
        async with served_hub.writer("job") as writer:
            await writer.send(chat("Pay "))
            await open_stream(page, server, "job")
            await expect(answer(page)).to_have_text("Pay ")
            # Only the resume can then tell that this is another stream.
            await page.route("**/api/status?*", lambda route: route.abort())
            # An earlier resume would find the old stream, or none.
            taken_over = await hold_gets(page, "**/api/updates?*")
            await button(page, "Cut the connection").click()
            await served_hub.delete("job")
    await write(served_hub, [chat("Do not "), chat("pay."), STOP], "job")
    async with page.expect_response("**/api/updates?*"):
        taken_over.set()
    await expect(page.locator("#detail").get_by_text("Loading…")).to_be_visible()
    await page.unroute("**/api/status?*")
    await expect(answer(page)).to_have_text("Do not pay.")

    # An ended stream has no connection, so here only its status can.
    await served_hub.delete("job")
    await expect(page.get_by_text("This stream is unknown, expired or deleted.")).to_be_visible()
    await write(served_hub, [chat("Wait."), STOP], "job")
    await expect(answer(page)).to_have_text("Wait.")
