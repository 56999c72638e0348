"""The client under the OpenAI and Anthropic SDKs in Node."""

from pathlib import Path

from midstream.asgi import Resumable
from midstream.hub import Hub
from tests.support.models import FRAMES, TEXT, MockModel
from tests.support.node import run_script
from tests.support.proxy import CLOSE, CUT, EARLY, RESET, FaultyProxy
from tests.support.servers import serving

SCRIPT = Path(__file__).with_name("sdks.js")
DIALECTS = ["chat", "responses", "anthropic"]


def test_cuts_at_every_stage_give_whole_answers_from_one_call_each(tmp_path):
    model = MockModel()
    faults = {"faults": (CUT, RESET, CLOSE), "after": (0, 1500), "early": (*EARLY, *[None] * 8)}
    with (
        serving(Resumable(model, Hub(f"sqlite:///{tmp_path}/streams.db"))) as url,
        FaultyProxy(url, **faults) as proxy,
    ):
        answers = run_script(SCRIPT, proxy.url)

    assert answers == {dialect: {"text": TEXT} for dialect in DIALECTS}
    assert model.finished == len(FRAMES)
    assert set(proxy.counts) & set(EARLY)
    assert proxy.counts.total() > 10
    assert proxy.methods["DELETE"] == 0


def test_a_providers_answer_that_is_cut_cleanly_raises():
    with (
        serving(MockModel()) as url,
        FaultyProxy(url, faults=(CLOSE,), after=(1500, 2500)) as proxy,
    ):
        answers = run_script(SCRIPT, proxy.url)

    assert list(answers) == DIALECTS
    for answer in answers.values():
        assert answer["error"] == "StreamTruncated"
        assert answer["text"]
        assert TEXT.startswith(answer["text"])
