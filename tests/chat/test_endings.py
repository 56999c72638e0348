"""However the model ends an answer, each client shows and the app saves whether it is whole."""

import pytest

from tests.chat.stage import BEGINNING, QUESTION, Tab
from tests.support.models import frame

pytestmark = pytest.mark.asyncio(loop_scope="session")

DONE = b"data: [DONE]\n\n"
REFUSAL = "I cannot help."


def chunk(reason=None, **delta):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
    return frame({**head, "choices": choices}, ensure_ascii=True)


# The model's beginning and ending, and the text and the state that they make.
ENDINGS = {
    "eos": (None, [chunk("eos"), DONE], BEGINNING, "completed"),
    "a split emoji": (
        [chunk(role="assistant"), chunk(content="Hi \ud83d")],
        [*(chunk(content=text) for text in ("\ude00", "\ud83d", "\ude01!")), chunk("stop")],
        "Hi 😀😁!",
        "completed",
    ),
    "a clean cut": (None, [], BEGINNING, "failed"),
    "error": (None, [chunk("error"), DONE], BEGINNING, "failed"),
    "length": (None, [chunk("length"), DONE], BEGINNING, "failed"),
    "content_filter": (None, [chunk("content_filter"), DONE], BEGINNING, "failed"),
    "a refusal": (
        [chunk(role="assistant"), chunk(content=REFUSAL[:2], refusal=REFUSAL[2:5])],
        [chunk(refusal=REFUSAL[5:]), chunk("stop"), DONE],
        REFUSAL,
        "failed",
    ),
}

RUN = """async ([url, question]) => {
    let text = "", state;
    await askWithAgUi(url, question, {
        onTextMessageContentEvent: ({ event }) => void (text += event.delta),
        onRunFinishedEvent: () => void (state = "completed"),
        onRunErrorEvent: () => void (state = "failed"),
    });
    return [text, state];
}"""


def play(model, ending):
    beginning, model.ending, text, state = ENDINGS[ending]
    model.beginning = beginning or model.beginning
    model.finish()
    return text, state


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_page_says_whether_the_answer_is_whole_live_and_after_a_reload(scene, ending):
    text, state = play(scene.model, ending)
    note = "incomplete" if state == "failed" else ""
    tab = await scene.tab()

    await tab.ask()

    await tab.shows(QUESTION, text, note=note)
    await scene.saves((QUESTION, text, state))
    await tab.page.reload()
    await tab.shows(QUESTION, text, note=note)


@pytest.mark.usefixtures("react_bundle")
@pytest.mark.parametrize("layout", Tab.LAYOUTS[1:], ids=["AG-UI"])
async def test_ag_uis_run_finishes_only_if_the_answer_is_whole(scene):
    page, chat = (await scene.tab()).page, scene.chat
    for number, ending in enumerate(ENDINGS):
        scene.chat = f"{chat}-{number}"
        scene.model.reset()
        text, state = play(scene.model, ending)

        assert await page.evaluate(RUN, [scene.url, QUESTION]) == [text, state], ending
        await scene.saves((QUESTION, text, state))
