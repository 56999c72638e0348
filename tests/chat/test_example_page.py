"""What the example's own page does besides the table: its login, its tabs, its controls."""

import asyncio

import pytest

from tests.chat.stage import BEGINNING, PASSWORD, QUESTION, WHOLE, Tab
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")

SET_HIDDEN = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture
def layout():
    return Tab.LAYOUTS[0]


async def test_a_newcomer_on_a_phone_signs_up_and_finds_the_chat_after_signing_in_again(scene):
    tab = await scene.tab(await scene.device([], viewport={"width": 360, "height": 640}))
    page, name = tab.page, "<i>new</i>"

    async def enter(button, password=PASSWORD, name=name):
        await page.get_by_label("Name").fill(name)
        await page.get_by_label("Password").fill(password)
        await tab.button(button).click()

    await enter("Create account", name="FIRST")
    await page.get_by_text("That name is taken.").wait_for()
    await enter("Create account")
    scene.model.finish()
    await tab.ask()
    await tab.shows(QUESTION, WHOLE)
    await tab.button("Chats").click()
    await tab.button("New chat").click()
    await tab.shows()
    await tab.button("Chats").click()
    await page.get_by_text(name).wait_for()
    await tab.button("Sign out").click()

    await enter("Sign in", "another password")
    await page.get_by_text("The name or the password is wrong.").wait_for()
    await enter("Sign in")
    await tab.button("Chats").click()
    await page.get_by_role("link", name=QUESTION).click()

    await tab.shows(QUESTION, WHOLE)
    assert await page.evaluate("[document.cookie, document.body.scrollWidth]") == ["", 360]
    (cookie,) = await page.context.cookies()
    stored = (scene.workers.folder / "chat.db").read_bytes()
    assert PASSWORD.encode() not in stored
    assert cookie["value"].encode() not in stored


async def test_hidden_tabs_leave_the_connections_to_the_visible_one(scene):
    tabs = [await scene.tab_in_mid_answer()]
    for _ in range(6):  # Chromium has six connections to a host.
        await tabs[-1].page.evaluate(SET_HIDDEN, True)
        tabs.append(await scene.tab())
        await tabs[-1].shows(QUESTION, BEGINNING, note="running")

    await tabs[-1].button("Stop").click()
    await tabs[-1].shows(QUESTION, BEGINNING, note="Stopped")
    await tabs[0].page.evaluate(SET_HIDDEN, False)

    await tabs[0].shows(QUESTION, BEGINNING, note="Stopped")


async def test_a_refused_question_stays_in_its_box_under_the_running_answer(scene):
    late = await scene.tab()
    await late.box.fill("And mine?")
    await scene.tab_in_mid_answer()

    await late.box.press("Enter")

    await late.shows(QUESTION, BEGINNING, note="running")
    assert await late.box.input_value() == "And mine?"
    assert (
        await late.page.get_by_role("status").text_content() == "Another answer is still running."
    )


async def test_a_window_keeps_nothing_of_a_user_who_has_left_in_another(scene):
    device = await scene.device([])
    await device.request.post("/users", data={"name": "alice", "password": PASSWORD})
    scene.model.finish()
    idle, other = await scene.tab(device), await scene.tab(device)
    await idle.ask()
    await idle.shows(QUESTION, WHOLE)

    async def enter(button, name):
        await other.page.get_by_label("Name").fill(name)
        await other.page.get_by_label("Password").fill(PASSWORD)
        await other.button(button).click()
        await idle.page.get_by_text(name).wait_for()

    # Her session ends without a sign-out, as when it expires.
    await idle.box.fill("Her draft")
    await device.clear_cookies()
    await other.page.reload()
    await enter("Create account", "bob")
    assert (await idle.read(), await idle.box.input_value()) == ([[], ""], "")

    await idle.ask("His own")
    await idle.shows("His own", WHOLE)
    await other.button("Sign out").click()
    await idle.button("Sign in").wait_for()
    await idle.shows()

    await enter("Sign in", "alice")
    await idle.shows(QUESTION, WHOLE)


@pytest.mark.parametrize("load", ["slow", "failing"])
async def test_the_controls_wait_for_a_conversation_to_load(scene, load):
    scene.model.finish()
    tab, earlier = await scene.tab(), scene.chat
    await tab.ask("Earlier")
    await tab.shows("Earlier", WHOLE)
    await scene.next_chat(tab)
    await tab.ask()
    await tab.shows(QUESTION, BEGINNING, note="running")
    due = asyncio.Event()

    async def hold(route):
        if load == "failing" and not due.is_set():
            await route.abort()
        else:
            await due.wait()
            await route.continue_()

    await tab.page.route(f"**/chats/{earlier}", hold)
    async with tab.page.expect_request(f"**/chats/{earlier}"):
        await tab.page.go_back()

    assert await tab.read() == [[], ""]  # No Stop for the answer that was left.
    await tab.box.fill("Later")
    await tab.box.press("Enter")
    assert (await tab.read(), await tab.box.input_value()) == ([[], ""], "Later")

    due.set()
    scene.model.finish()
    await tab.button("Send").click()
    await tab.shows("Earlier", WHOLE, "Later", WHOLE)
    await eventually(lambda: scene.workers.saved(scene.chat) == [(QUESTION, WHOLE, "completed")])
