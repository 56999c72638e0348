"""The benchmark's bookkeeping: failures, saved results, the page, and the streams that it sends."""

import dataclasses
import json
import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from benchmarks import report
from benchmarks.__main__ import environment, save, suite_names
from benchmarks.harness import (
    Contender,
    Options,
    Row,
    Spoiled,
    compare,
    cost,
    geometric_mean,
    in_parts,
)
from benchmarks.load.events import produce
from benchmarks.load.lineup import Lineup
from midstream.hub import Hub

QUICK = Options(quick=True)


def works():
    return sum(range(10_000))


def breaks():
    raise ConnectionError("a 500")


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (works, breaks, "peer failed: ConnectionError: a 500"),
        (breaks, works, "midstream failed: ConnectionError: a 500"),
        (works, list, "peer and midstream disagree"),
    ],
)
def test_a_failing_contender_is_named_in_its_row_and_in_the_mean(ours, theirs, reason):
    contenders = Contender("midstream", ours), [Contender("peer", theirs)]
    row = compare(QUICK, "work", "case", *contenders, amount=1)
    assert row == Spoiled("work", "case", reason)
    assert geometric_mean([Row("work", "other", 2, "ms", "peer", 1), row]).reason == reason


def test_a_server_that_cannot_start_spoils_only_its_own_rows():
    @contextmanager
    def server(figures):
        yield iter(figures)

    starters = {
        "ours": lambda: server([3, 2]),
        "absent": lambda: pytest.skip("not installed"),
        "peer": lambda: server([4, 5]),
    }
    with Lineup(starters) as lineup:
        cpu = lineup.race(2, next, run=lambda workload, server: workload(server))
    assert cost("work", "case", cpu["ours"], "µs", "peer", cpu["peer"]).ratio == 2
    spoiled = cost("work", "case", cpu["ours"], "µs", "absent", cpu["absent"])
    assert spoiled.reason == "absent failed: Skipped: not installed"


def test_a_part_that_breaks_off_does_not_stop_the_next():
    row = Row("work", "case", 1, "ms")

    def part(options):
        yield row
        breaks()

    assert [type(each) for each in in_parts(QUICK, part, part)] == [Row, Spoiled] * 2


def test_a_rerun_replaces_its_suite_and_keeps_the_others(tmp_path):
    path = tmp_path / "results.json"
    for suite, result in ("one", {"run": 1}), ("two", {"run": 1}), ("one", {"run": 2}):
        save(path, suite, result)
    assert json.loads(path.read_text()) == {"one": {"run": 2}, "two": {"run": 1}}


async def test_generated_answers_pass_the_ending_check():
    async with Hub() as hub:
        stream_id = await hub.start(produce(7, 5, rate=0))
        assert len([event async for event in hub.events(stream_id)]) == 5
        assert (await hub.status(stream_id)).state == "completed"


def result(*rows, build="compiled"):
    saved = [dataclasses.asdict(row) | {"ratio": row.ratio} for row in rows]
    return environment() | {"build": build, "quick": False, "scale": 1, "rows": saved}


def test_the_page_shows_wins_losses_and_gaps_but_no_goals(tmp_path):
    def decoding(rate):
        return Row("decode", "geometric mean", rate, "events/s", "a <peer>", 100, goal=3)

    loss = Row("midstream serve", "7 streams at 50/s", 8, "µs", "nginx", 2, 0.36, True)
    results = {"decoding": result(decoding(400)), "relay": result(loss)}
    other = {"decoding": result(decoding(150), build="interpreted")}
    path = shutil.copy(report.DOCS / "performance.md", tmp_path / "performance.md")

    missing = report.write(path, results, [other])

    page, drawing = path.read_text(), path.with_suffix(".svg").read_text()
    assert "usual streams | 400 events/s | a <peer> | 100 | 4.0x |" in page
    assert f"interpreted on Python {environment()['python']} | 150 events/s" in page
    assert "| `serve`, 7 streams at 50/s | 8 µs | nginx | 2 | **0.25x** |" in page
    assert "| Encoding SSE | Not measured |" in page
    assert "Encoding SSE" in missing
    assert "goal" not in (page + drawing).lower()
    bars = [bar.get("class") for bar in ElementTree.fromstring(drawing).iterfind("{*}rect[@class]")]
    assert bars == ["ahead", "ahead", "behind"]


def test_results_of_two_builds_are_not_reported_as_one():
    with pytest.raises(SystemExit, match="one build"):
        report.build_of({"decoding": result(), "encoding": result(build="interpreted")})


def test_every_suite_but_the_commands_has_a_row_on_the_page():
    chosen = {suite for rows in report.CHOSEN.values() for _, suite, _ in rows}
    assert chosen == set(suite_names()) - {"command"}
