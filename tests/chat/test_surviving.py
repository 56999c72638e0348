"""The guide's table, in Chromium against two workers, for the example's page and for `useChat`."""

import asyncio
import os
import re

import httpx2
import pytest

from tests.chat.stage import BEGINNING, PASSWORD, QUESTION, WHOLE
from tests.support.browser import hold_gets
from tests.support.proxy import CLOSE, CUT, EARLY, RESET, STALL
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")

COMPLETED = (QUESTION, WHOLE, "completed")
STREAM = re.compile("/stream")
MOMENTS = ["running", "saving", "saved", "over"]


async def ends_whole(scene, *tabs):
    scene.model.finish()
    for tab in tabs:
        await tab.shows(QUESTION, WHOLE)
    await scene.saves(COMPLETED)


async def test_the_answer_goes_on_when_the_browser_is_back_online(scene):
    # Offline mode refuses new connections, and leaves it to the proxy to cut the open one.
    scene.proxy.faults, scene.proxy.after, scene.proxy.limit = [RESET], (1500, 1500), 1
    tab = await scene.tab_in_mid_answer()

    await tab.page.context.set_offline(True)
    async with tab.page.expect_event("requestfailed", lambda sent: "DISCONNECTED" in sent.failure):
        scene.model.finish()
    await scene.saves(COMPLETED)
    assert (await tab.read())[1] == "running"
    await tab.page.context.set_offline(False)

    await ends_whole(scene, tab)


async def test_the_answer_goes_on_after_the_network_has_silently_died(scene):
    proxy = scene.proxy
    proxy.faults, proxy.after, proxy.limit = [STALL], (1500, 1500), 1
    tab = await scene.tab_in_mid_answer()

    proxy.backends = []
    proxy.requests.clear()
    scene.model.finish()
    await eventually(lambda: sum("last-event-id" in seen.headers for seen in proxy.requests) > 2)
    proxy.backends = scene.workers.urls

    await ends_whole(scene, tab)


async def test_cuts_at_any_byte_lose_and_repeat_no_word(scene):
    scene.proxy.faults, scene.proxy.after = [CUT, RESET, CLOSE], (0, 400)
    tab = await scene.tab_in_mid_answer()

    await ends_whole(scene, tab)

    assert scene.proxy.counts.total() > 10


async def test_a_reload_a_second_tab_and_a_second_device_catch_up_and_follow(scene):
    first = await scene.tab_in_mid_answer()

    await first.page.reload()
    tabs = first, await scene.tab(), await scene.tab(await scene.device())

    for tab in tabs:
        await tab.shows(QUESTION, BEGINNING, note="running")
    await ends_whole(scene, *tabs)


@pytest.mark.parametrize("history_at", MOMENTS)
async def test_a_reload_just_as_it_ends_shows_the_answer_once(scene, history_at):
    """A page loads its history and then asks for the stream, each at any moment of the ending."""
    tab = await scene.tab()
    for stream_at in MOMENTS[max(1, MOMENTS.index(history_at)) :]:
        await reload_across(scene, tab, history_at, stream_at)
        await scene.next_chat(tab)


async def reload_across(scene, tab, history_at, stream_at):
    model = scene.model
    await tab.ask()
    await tab.shows(QUESTION, BEGINNING, note="running")
    model.held = {"saving", "saved"}

    async def is_over():
        return (await tab.page.request.get(f"{scene.url}/stream")).status == 204

    async def go_on_to(moment):
        model.held -= set(MOMENTS[: MOMENTS.index(moment)])
        if moment != "running":
            model.finish()
            await eventually(is_over if moment == "over" else lambda: moment in model.reached)

    await go_on_to(history_at)
    due = await hold_gets(tab.page, STREAM)
    await tab.page.reload()
    await tab.page.get_by_text(QUESTION).last.wait_for()
    await go_on_to(stream_at)
    due.set()

    await tab.page.wait_for_load_state("networkidle")
    await tab.shows(QUESTION, WHOLE)
    await tab.page.unroute_all()
    await go_on_to("over")
    await scene.saves(COMPLETED)


@pytest.mark.parametrize("pressed_in", [0, 1], ids=["the tab that asked", "a tab that resumed"])
async def test_stop_ends_the_model_and_every_tab_and_saves_the_part(scene, pressed_in):
    scene.proxy.backends = scene.workers.urls[:1]
    tabs = await scene.tab_in_mid_answer(), await scene.tab()
    await tabs[1].shows(QUESTION, BEGINNING, note="running")
    scene.proxy.backends = scene.workers.urls[1:]

    await tabs[pressed_in].button("Stop").click()

    await eventually(lambda: scene.model.abandoned)
    await scene.saves((QUESTION, BEGINNING, "cancelled"))
    await tabs[0].shows(QUESTION, BEGINNING, note="Stopped")
    await tabs[1].shows(QUESTION, BEGINNING, note="Stopped")
    await tabs[1].page.reload()
    await tabs[1].shows(QUESTION, BEGINNING, note="Stopped")


async def test_a_closed_tab_has_its_answer_finished_and_saved(scene):
    tab = await scene.tab_in_mid_answer()

    await tab.page.close()
    await ends_whole(scene)

    await (await scene.tab()).shows(QUESTION, WHOLE)


async def test_switching_conversations_stops_no_answer_and_keeps_no_connection(scene):
    tab = await scene.tab_in_mid_answer()

    for _ in range(7):  # Chromium has six connections to a host.
        await tab.page.goto(f"{tab.path}#another")
        await tab.shows()
        await tab.page.go_back()
        await tab.shows(QUESTION, BEGINNING, note="running")

    await ends_whole(scene, tab)
    assert "DELETE" not in scene.proxy.methods


async def test_a_double_click_asks_once(scene):
    tab = await scene.tab()
    await tab.box.fill(QUESTION)

    await tab.button("Send").dblclick()

    await tab.shows(QUESTION, BEGINNING, note="running")
    await ends_whole(scene, tab)


async def test_a_question_that_is_asked_as_the_page_loads_has_its_answer_shown_once(scene):
    due = await hold_gets(await scene.device(), STREAM)
    tab = await scene.tab_in_mid_answer()

    due.set()

    await ends_whole(scene, tab)


async def test_a_page_takes_no_question_before_it_has_joined_the_running_answer(scene):
    tab = await scene.tab_in_mid_answer()
    due = await hold_gets(tab.page, STREAM)

    await tab.page.reload()

    await tab.shows(QUESTION, note="running")
    due.set()
    await ends_whole(scene, tab)


async def test_of_two_tabs_that_submit_at_once_one_is_refused(scene):
    tabs = await scene.tab(), await scene.tab()
    for tab in tabs:
        await tab.box.wait_for()  # One that is still loading would follow the other's answer.

    await asyncio.gather(*(tab.ask() for tab in tabs))

    async def one_is_told():
        return any([await tab.page.get_by_text("still running").count() for tab in tabs])

    await eventually(one_is_told)
    await ends_whole(scene)


async def test_a_question_that_is_cut_before_the_headers_is_answered_once(scene):
    tab, proxy = await scene.tab(), scene.proxy
    await tab.box.wait_for()

    for asked, fault in enumerate(EARLY, 1):
        scene.model.reset()
        proxy.early, proxy.limit = [fault], asked
        await tab.ask()

        earlier = [QUESTION, WHOLE] * (asked - 1)
        await tab.shows(*earlier, QUESTION, BEGINNING, note="running")
        scene.model.finish()
        await tab.shows(*earlier, QUESTION, WHOLE)
        assert len(scene.model.prompts) == proxy.counts[fault] == 1
    await eventually(lambda: scene.workers.saved(scene.chat) == [COMPLETED] * len(EARLY))


async def statuses_for(scene, cookies):
    """Of every request that names the running answer. None of them may show a word of it."""
    ask = next(seen for seen in scene.proxy.requests if "idempotency-key" in seen.headers)
    stream_id = scene.workers.stream_id(scene.chat)
    requests = [
        ("GET", "", {}),
        ("GET", "/stream", {}),
        ("GET", f"/stream?midstream={stream_id}", {}),
        ("GET", "/stream", {"Last-Event-ID": f"{stream_id}:0"}),
        ("GET", "/stream", {"Idempotency-Key": ask.headers["idempotency-key"]}),
        ("POST", "/stream", {"Last-Event-ID": f"{stream_id}:0"}),
        ("DELETE", f"/stream?midstream={stream_id}", {}),
    ]
    statuses = []
    async with httpx2.AsyncClient(cookies={c["name"]: c["value"] for c in cookies}) as client:
        for method, path, headers in requests:
            body = {"question": "And mine?"} if method == "POST" else None
            response = await client.request(method, scene.url + path, headers=headers, json=body)
            assert "ivers" not in response.text
            statuses.append(response.status_code)
    return statuses


async def test_another_user_gets_no_event(scene):
    tab, stranger = await scene.tab_in_mid_answer(), await scene.device(cookies=[])
    await stranger.request.post("/users", data={"name": os.urandom(8).hex(), "password": PASSWORD})

    assert await statuses_for(scene, await stranger.cookies()) == [200, 204, *[404] * 4, 204]

    await ends_whole(scene, tab)


async def test_a_logout_ends_the_open_streams_of_that_session_alone(scene):
    laptop = await scene.device(cookies=[])
    await laptop.request.post("/session", data={"name": "first", "password": PASSWORD})
    cookies = await laptop.cookies()
    tabs = await scene.tab_in_mid_answer(laptop), await scene.tab(laptop)
    phone = await scene.tab(await scene.device())
    for tab in (*tabs, phone):
        await tab.shows(QUESTION, BEGINNING, note="running")

    await laptop.request.delete("/session")
    await ends_whole(scene, phone)

    for tab in tabs:
        if tab.kind == "example":
            await tab.button("Sign in").wait_for()
            await tab.shows()
        else:
            await tab.shows(QUESTION, BEGINNING, note="401")
    assert await statuses_for(scene, cookies) == [401] * 7


async def test_a_killed_worker_leaves_its_words_and_an_error_and_the_chat_goes_on(scene):
    scene.proxy.backends = scene.workers.urls[:1]
    tab = await scene.tab_in_mid_answer()
    scene.proxy.backends = scene.workers.urls

    scene.workers.kill_first()
    reloaded_at_once = await scene.tab()

    await tab.shows(QUESTION, BEGINNING, note="incomplete")
    await reloaded_at_once.shows(QUESTION, BEGINNING, note="incomplete")
    await (await scene.tab()).shows(QUESTION, BEGINNING, note="incomplete")
    scene.model.finish()
    await tab.ask("And then?")
    await tab.shows(QUESTION, BEGINNING, "And then?", WHOLE)
    await scene.saves((QUESTION, BEGINNING, "failed"), ("And then?", WHOLE, "completed"))
    prompt = [message["content"] for message in scene.model.prompts[1]]
    assert prompt == [QUESTION, BEGINNING, "And then?"]
