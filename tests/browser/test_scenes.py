"""What the shared table cannot script: long waits, a page's origin, and Node's own ways."""

from pathlib import Path

import pytest

from tests.support.node import run_script

WHOLE = f"data: a\nid: ms_{'5f' * 16}:0\n\n: end\n"
OUTCOMES = {
    "dropped after an hour of heartbeats": WHOLE,
    "cut an hour after a look-up": WHOLE,
    "lost an hour after it was sent again": WHOLE,
    "a bad certificate": "TypeError",
    "a caller's id that is not ASCII": "data: tâche:3\n\n: end\n",
    "a Request aborted after a collection": "AbortError",
    "half of the headers on plain HTTP": "StreamTruncated",
}


@pytest.fixture(scope="module")
def outcomes():
    return run_script(Path(__file__).with_name("scenes.js"))


@pytest.mark.parametrize("scene", OUTCOMES)
def test_scene(outcomes, scene):
    assert outcomes[scene] == OUTCOMES[scene]
