import json

import pytest

from midstream import StreamFailed, StreamTruncated
from midstream.a2a import AgentError, OtherEvent, Reader
from tests.support.environment import shared, shared_names


def read_in_pieces(body, size):
    reader, events, error = Reader(), [], None
    for start in range(0, len(body), size):
        events += reader.push(body[start : start + size])
    try:
        events += reader.finish()
    except (StreamFailed, StreamTruncated) as raised:
        events, error = events + raised.events, raised
    assert not any(isinstance(event, OtherEvent) for event in events)
    return events, reader.task, error


@pytest.mark.parametrize("size", [1, 97, 1 << 20])
@pytest.mark.parametrize("name", shared_names("recordings/a2a/*.sse"))
def test_a_recording_gives_its_expected_result(name, size):
    path = shared(name)
    expected = json.loads(path.with_suffix(".json").read_text())
    events, task, error = read_in_pieces(path.read_bytes(), size)
    assert (task.text, task.state, task.error, len(events)) == (
        expected["text"],
        expected["finish"],
        expected["error"],
        expected["events"],
    )
    assert (error and str(error)) == expected["error"]


@pytest.mark.parametrize("name", shared_names("a2a-wire/v*"))
def test_what_the_sdk_sends_is_read_in_every_binding(name):
    events, task, error = read_in_pieces(shared(name).read_bytes(), 50)
    case = name.partition("_")[2].partition("_")[2].partition(".")[0]
    chunks = {"ok": 3, "subscribe_live": 4, "error_midstream": 2}.get(case, 0)
    assert [artifact.text[:1] for artifact in task.artifacts] == ["0"][:chunks]
    assert [line[0] for line in task.text.split("\n") if line] == list("0123"[:chunks])
    if case in ("ok", "subscribe_live"):
        assert (task.status.phase, error) == ("completed", None)
    elif name.endswith("v0.3_rest_error_midstream.sse"):
        assert isinstance(error, StreamTruncated)
    else:
        assert isinstance(error, StreamFailed)
        assert isinstance(events[-1], AgentError)
        assert str(error) == task.error == events[-1].message
        assert events[-1].code in (-32603, -32004, -32001, 500, 400, 404)
