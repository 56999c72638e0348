"""`serve --replay` and `--sample`."""

import os
import random
import re
import subprocess
import time

import pytest

from midstream.llm import read
from midstream.server._replay import SAMPLE, load_recording
from midstream.server.settings import CannotServe
from midstream.sse import Decoder, decode
from tests.server.scripted import Asking
from tests.server.streams import data, outcome
from tests.support.environment import ROOT, program, shared
from tests.support.serve import Serve

LIMIT = 2**20


def contents(events):
    return [(event.event, event.data) for event in events]


@pytest.fixture(scope="module")
def sample():
    with Serve("--sample", "--rate", 2000) as server:
        yield server


def read_with_drops(server, offsets):
    """One stream's events, over connections that are dropped after each of `offsets` bytes."""
    events = []
    asking = Asking(server, "/v1/chat/completions", method="POST", body=b"{}")
    location = asking.location
    for offset in offsets:
        with asking:
            events += Decoder().push(asking.response.read(offset))
        asking = Asking(server, location, *(f"Last-Event-ID: {last.id}" for last in events[-1:]))
    events += decode([asking.body()])
    assert [event.id for event in events] == [
        f"{location.rpartition('=')[2]}:{seq}" for seq in range(len(events))
    ]
    return events


def test_the_sample_joins_exactly_wherever_it_is_dropped(sample):
    expected = contents(decode([SAMPLE.read_bytes()]))
    every_offset_in_two_events = list(range(600))
    for offsets in (every_offset_in_two_events[start::3] for start in range(3)):
        assert contents(read_with_drops(sample, offsets)) == expected


@pytest.mark.parametrize("folder", ["chat", "responses"])
def test_a_real_recording_joins_exactly_wherever_it_is_dropped(folder):
    path = max(shared(f"recordings/{folder}").glob("openai-*.sse"), key=os.path.getsize)
    recorded = path.read_bytes()
    choose = random.Random(0)
    with Serve("--replay", path, "--rate", 5000) as server:
        for _ in range(4):
            offsets = [choose.randrange(len(recorded) // 25) for _ in range(40)]
            assert contents(read_with_drops(server, offsets)) == contents(decode([recorded]))


def test_an_untidy_recording_is_served_clean_at_its_rate(tmp_path):
    lines = ["\ufeff: hello", "", "retry: 9", "", "id: 1", "event: a", "data: é", "data: 2", "", ""]
    lines += [": ping", ""] * 100 + ["id: own", "data: 3", "", "data: 4"]
    (tmp_path / "a.sse").write_bytes("\r\n".join(lines).encode())
    with Serve("--replay", tmp_path / "a.sse", "--rate", 5, "--store", "memory://") as server:
        began_at = time.monotonic()
        asking = Asking(server)
        body = asking.body().decode().replace(asking.stream_id, "s")
        assert 0.39 < time.monotonic() - began_at < 15  # pings would take 20 s
    assert body == (
        "retry: 9\nevent: a\ndata: é\ndata: 2\nid: s:0\n\n"
        "data: 3\nid: s:1\n\ndata: 4\nid: s:2\n\n: end\n"
    )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"", "not an event stream"),
        (b'{"data": 1}\n', "not an event stream"),
        (b": only a comment\n\n", "not an event stream"),
        ("data: 1\n\n".encode("utf-16"), "not an event stream: the body is not UTF-8"),
        (b"data: 1\n\ndata: \xff\n\n", "event 2 is not valid UTF-8"),
        (b"data: " + b"x" * LIMIT, "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_recording_is_refused_with_the_cause(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "a.sse").write_bytes(content)
    with pytest.raises(CannotServe, match=problem):
        load_recording(tmp_path / "a.sse", LIMIT)


def test_any_request_gets_the_sample_which_is_a_whole_answer(sample):
    body = Asking(sample, "/any/path?x", method="PUT", body=b"x" * 3 * LIMIT).body()
    assert outcome(body) == (data(SAMPLE.read_bytes()), None)
    answer = read([body])
    list(answer)
    assert answer.message.metadata.stop_reason == "stop"
    assert Asking(sample, method="HEAD").body() == Asking(sample, method="OPTIONS").body() == b""


def test_the_printed_curl_lines_work_when_pasted(sample):
    program("curl")
    whole, *resuming = re.findall(r"^  (.*curl.*)$", sample.output, re.MULTILINE)
    outputs = [
        subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
        for script in (whole, "\necho\n".join(resuming), resuming[0])
    ]
    expected = data(SAMPLE.read_bytes())
    assert [data(output) for output in outputs] == [expected, expected, expected[:10]]


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        ({}, "serve --sample"),
        ({"UPSTREAM": "http://a/?b&c", "PORT": "9"}, "serve --upstream http://a/?b&c --port 9"),
    ],
)
def test_make_run_serves_the_sample_or_relays(tmp_path, variables, arguments):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/midstream").symlink_to(program("echo"))
    (tmp_path / ".product").touch()
    command = [program("make"), "--silent", "-o", f"{tmp_path}/.product", "run", f"VENV={tmp_path}"]
    env = {"PATH": os.environ["PATH"], **variables}
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True) == f"{arguments}\n"
