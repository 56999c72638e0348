"""Finding a stream in the list, in Chromium."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from midstream.sse.wire import label
from tests.console.pages import button, rows
from tests.console.streams import STOP, chat, status, write
from tests.hub.support import Endless, items

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def write_many(hub, count):
    await asyncio.gather(*(write(hub, [chat("Hi"), STOP]) for _ in range(count)))


def titles(page):
    return page.locator(".row .title")


async def test_any_stream_is_found_by_page_state_topic_or_logged_id(page, server, served_hub):
    await write(served_hub, [chat("Hi")], "cut")
    await served_hub.topic("chat:ada").start(Endless())
    await served_hub.reserve("waiting")
    logged = await served_hub.topic("chat:bob").start(items(chat("Hi"), STOP))
    await write_many(served_hub, 100)
    await page.goto(server.console_url)
    nav = page.get_by_role("navigation")

    for number in 2, 3:
        await expect(rows(page)).to_have_count(50)
        await button(page, "Older").click()
        await expect(nav).to_contain_text(f"Page {number}")
    await expect(titles(page)).to_have_text(["chat:bob", "waiting", "chat:ada", "cut"])
    await expect(button(page, "Older")).to_be_disabled()
    await expect(rows(page).first).to_have_text(
        re.compile(rf"chat:bob\s+completed\s+{logged[:11]}… · m1\s.*2 events.*took \d", re.DOTALL)
    )

    await page.route("**/api/streams*", lambda route: route.abort())
    await button(page, "Newer").click()
    await expect(page.locator("#outage")).to_contain_text("cannot be reached")
    await expect(nav).to_contain_text("Page 3")
    await page.unroute("**/api/streams*")
    await expect(nav).to_contain_text("Page 2")

    for state, title in ("failed", "cut"), ("queued", "waiting"), ("running", "chat:ada"):
        await page.get_by_label("State").select_option(state)
        await expect(titles(page)).to_have_text([title])
    await page.get_by_role("searchbox").fill("chat:bob")
    await expect(nav).to_contain_text("No stream matches.")
    await page.get_by_label("State").select_option("")
    for search, title in (label(logged), "chat:bob"), ("chat:ada", "chat:ada"), ("wai", "waiting"):
        await page.get_by_role("searchbox").fill(search)
        await expect(titles(page)).to_have_text([title])
    await page.reload()
    await expect(titles(page)).to_have_text(["waiting"])


async def test_a_failed_task_is_found_behind_thousands_of_good_streams(page, server, served_hub):
    await write(served_hub, [status("FAILED", "No")], "task", kind="a2a:1.0")
    await write(served_hub, [chat("Hi")], "cut")
    await write_many(served_hub, 2100)
    await write(served_hub, [status("REJECTED")], "newest", kind="a2a:1.0")
    await page.goto(server.console_url)
    await page.get_by_label("State").select_option("failed")
    await expect(titles(page)).to_have_text(["newest", "cut", "task"])
    await expect(page.get_by_text("Looking through older streams")).to_be_hidden()
    await served_hub.delete("task")
    await served_hub.delete("newest")
    await expect(titles(page)).to_have_text(["cut"])
    await page.get_by_label("State").select_option("completed")
    await expect(rows(page).first).to_contain_text("completed")


async def test_rows_stand_still_under_the_pointer_and_stay_current(page, server, served_hub):
    async with served_hub.writer("open") as writer:
        await served_hub.reserve("other")
        await page.goto(server.console_url)
        row = rows(page).filter(has_text="open")
        await row.click()
        place = await row.bounding_box()

        await write_many(served_hub, 51)
        await served_hub.cancel("other")
        await expect(page.get_by_text("50+ new")).to_be_visible()
        await expect(rows(page).first).to_contain_text("The stream was cancelled.")
        assert await row.bounding_box() == place

        await page.get_by_role("tab", name="Answer").click()
        await expect(rows(page)).to_have_count(51)
        await writer.send("x")
        await expect(rows(page).last).to_contain_text("1 event")
    await expect(rows(page).last).to_contain_text("completed")
