"""The page in Chromium: its token, its safety, and its use by keyboard and on a phone."""

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from midstream.hub import Hub
from midstream.server._admin import admin_app
from midstream.server._metrics import Metrics
from midstream.sse import Event
from tests.console.pages import answer, button, connection, open_stream, rows
from tests.console.streams import STOP, call, chat, write
from tests.support.servers import serving

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = '<img src="http://127.0.0.1:1/" onerror="document.title=1"><script>x()</script> &amp;'


async def test_the_token_leaves_the_address_and_outlives_a_reload(page, server, served_hub):
    await write(served_hub, ["x"])
    requests = []
    page.on("request", lambda request: requests.append(request))
    await page.goto(server.console_url)
    await expect(rows(page)).to_have_count(1)
    await page.reload()
    await expect(rows(page)).to_have_count(1)
    assert page.url == f"{server.url}/_midstream/"
    assert await page.evaluate("navigation.entries().map((entry) => entry.url)") == [page.url]
    for request in requests[1:]:
        assert server.token not in request.url
        assert not request.headers.get("referer")


async def test_a_missing_or_wrong_token_is_asked_for(page, server, served_hub):
    await page.goto(f"{server.url}/_midstream/#stream={await write(served_hub, [chat('Hi')])}")
    field, refusal = page.get_by_label("Token"), page.get_by_text("The server refused that token")
    await expect(field).to_be_focused()
    await expect(refusal).to_be_hidden()
    await page.keyboard.type("wröng\n")
    await expect(refusal).to_be_visible()
    await expect(field).to_be_focused()
    await page.keyboard.insert_text(f"Console: {server.console_url} ")
    await page.keyboard.press("Enter")
    await expect(answer(page)).to_have_text("Hi")


async def test_it_works_behind_a_prefix(page):
    inner = admin_app(Hub(), Metrics(shared=False), "t&é")

    async def strip_prefix(scope, receive, send):
        path = scope["path"].removeprefix(scope["root_path"])
        await inner({**scope, "path": path, "root_path": ""}, receive, send)

    with serving(Starlette(routes=[Mount("/a/b", strip_prefix)])) as url:
        await page.goto(f"{url}/a/b/_midstream?token=t%26%C3%A9")
        await button(page, "Start the sample").click()
        await expect(answer(page)).not_to_be_empty()
        assert page.url.startswith(f"{url}/a/b/_midstream/#")
        await page.goto("about:blank")


async def test_markup_stays_text(page, server, served_hub):
    payloads = [
        chat(MARKUP, reasoning_content=MARKUP) | {"model": MARKUP},
        call(MARKUP, MARKUP),
        Event("{}", event=MARKUP),
        {"error": {"message": MARKUP}},
    ]
    await open_stream(page, server, await write(served_hub, payloads, MARKUP))
    await expect(answer(page)).to_have_text([MARKUP] * 3)
    for place in ".row", ".about h2", ".part.code h3", ".facts", ".verdict":
        await expect(page.locator(place)).to_contain_text(MARKUP)
    await page.get_by_role("tab", name="Events").click()
    await expect(page.locator(".events b")).to_have_text(MARKUP)
    await expect(page.locator(".events .data").first).to_contain_text("<script>x()</script>")
    assert await page.locator("main img, main script").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")


async def test_all_of_it_works_by_keyboard_and_updates_leave_the_focus(page, server, served_hub):
    async def press(keys, focused):
        for key in keys.split():
            await page.keyboard.press(key)
        await expect(focused).to_be_focused()

    async with served_hub.writer("running") as writer:
        await writer.send(chat("Hi"))
        await write(served_hub, ["x"], "newer")
        await page.goto(server.console_url)
        await expect(rows(page)).to_have_count(2)
        row = rows(page).filter(has_text="1 event").last
        await press("Tab Tab Tab Tab ArrowDown", row)
        await write(served_hub, [], "newest")
        await expect(rows(page).first).to_contain_text("newest")
        await press("Enter", row)
        await expect(connection(page)).to_have_text("Live")

        await press("Tab Space", button(page, "Cut the connection"))
        await expect(connection(page)).not_to_have_text("Live")
        await press("Tab Tab ArrowRight", page.get_by_role("tab", name="Events", selected=True))
        await expect(page.locator(".events li")).to_have_count(1)
        await press("Shift+Tab Enter", button(page, "Keep it running"))
        await press("Escape", button(page, "Cancel stream"))
        await press("Enter Tab Enter", page.get_by_role("heading", name="running"))
    assert (await served_hub.status("running")).state == "cancelled"


async def test_a_phone_never_scrolls_sideways(page, server, served_hub):
    async def assert_fits():
        assert await page.evaluate(_STICKING_OUT) == []

    wide = "w" * 400
    payloads = [chat(wide, reasoning_content=wide) | {"model": wide}, call(wide, wide), STOP]
    await write(served_hub, [*payloads, {"error": {"message": wide}}], wide)
    await page.set_viewport_size({"width": 375, "height": 667})
    await page.goto(f"{server.url}/_midstream/")
    await expect(page.get_by_label("Token")).to_be_visible()
    await assert_fits()
    await page.goto(server.console_url)
    await expect(rows(page)).to_have_count(1)
    await assert_fits()
    await rows(page).click()
    await expect(page.get_by_role("heading", name=wide, exact=True)).to_be_focused()
    await expect(page.locator(".verdict")).to_contain_text(wide)
    await assert_fits()
    await page.get_by_role("tab", name="Events").click()
    await expect(page.locator(".events li")).to_have_count(4)
    await assert_fits()
    await page.get_by_role("link", name="All streams").click()
    await expect(rows(page)).to_be_focused()


async def test_the_colours_follow_the_system(page, server):
    await page.goto(server.console_url)
    brightness = {}
    for scheme in "light", "dark":
        await page.emulate_media(color_scheme=scheme)
        brightness[scheme] = await page.evaluate(_BRIGHTNESS)
    assert brightness == {"light": [True, False], "dark": [False, True]}


# What reaches past the window, or is wider inside than out without ending in an ellipsis.
_STICKING_OUT = """[...document.querySelectorAll("html, body, body *:not(svg *)")].filter((node) =>
    node.getBoundingClientRect().right > innerWidth ||
    (node.scrollWidth > node.clientWidth + 8 && getComputedStyle(node).textOverflow !== "ellipsis")
).map((node) => node.outerHTML.slice(0, 80))"""

# Whether the background and the text are bright.
_BRIGHTNESS = r"""["backgroundColor", "color"].map((name) =>
    getComputedStyle(document.body)[name].match(/\d+/)[0] > 128)"""
