import json

import pytest

from midstream.sse import Decoder
from tests.sse.model import actual, cut_every, expected
from tests.support.environment import shared


def as_a_browser(chunks):
    decoder = Decoder(errors="replace")
    events, id = [], ""
    for chunk in chunks:
        for event in decoder.push(chunk):
            id = id if event.id is None else event.id
            events.append({"event": event.event or "message", "data": event.data, "id": id})
    return events, decoder.retry


@pytest.mark.parametrize(("suite", "count"), [("wpt.json", 26), ("contract-tests.json", 91)])
def test_published_cases(suite, count):
    cases = json.loads(shared(f"recordings/{suite}").read_bytes())
    assert len(cases) == count
    for case in cases:
        stream = bytes.fromhex(case["input_hex"])
        cuttings = [[stream], cut_every(stream, 1 + len(stream) // 5000)]
        if "chunks_hex" in case:
            cuttings.append([bytes.fromhex(chunk) for chunk in case["chunks_hex"]])
        for chunks in cuttings:
            assert as_a_browser(chunks) == (case["events"], case["retry"]), case["name"]


@pytest.mark.parametrize("dialect", ["a2a", "anthropic", "chat", "gemini", "responses"])
def test_recordings(dialect):
    paths = sorted(shared(f"recordings/{dialect}").glob("*.sse"))
    assert paths
    for path in paths:
        stream = path.read_bytes()
        outcome = expected(stream)
        for size in (97, 1400, 16384):
            assert actual(cut_every(stream, size)) == outcome, path.name
