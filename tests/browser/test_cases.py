"""The table of cases that the Python clients run too, in one Node process."""

import json
from pathlib import Path

import pytest

from tests.support.node import run_script
from tests.support.scripts import CASES, Result, ScriptedServer

# How the request is passed, and how the caller stops.
STYLES = ["a URL, closing the body", "a Request, aborting"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    with ScriptedServer() as server:
        plays = {(case["name"], style): server.play(case) for case in CASES for style in STYLES}
        orders = [
            {"request": play.request, "options": play.options, "stop": play.stop}
            | {"heldUrl": play.held_url, "asRequest": style == STYLES[1]}
            for (_, style), play in plays.items()
        ]
        path = tmp_path_factory.mktemp("cases") / "plays.json"
        path.write_text(json.dumps(orders))
        results = run_script(Path(__file__).with_name("play_cases.js"), path)
        yield {key: (plays[key], result) for key, result in zip(plays, results, strict=True)}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", [case["name"] for case in CASES])
def test_case(played, name, style):
    play, result = played[name, style]
    play.check(Result(**result))
