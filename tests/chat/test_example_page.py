"""What the example's own page does besides the table: its login, its tabs, its model's faults."""

import pytest

from tests.chat.stage import BEGINNING, PASSWORD, QUESTION, WHOLE, Tab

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


async def test_a_model_that_breaks_off_cleanly_fails_its_answer(scene):
    tab = await scene.tab_in_mid_answer()

    scene.model.breaks_off = True
    scene.model.finish()

    await tab.shows(QUESTION, BEGINNING, note="broke off")
    await scene.saves((QUESTION, BEGINNING, "failed"))
