"""Real streams get the same verdict from an intake as from the readers."""

import pytest

from midstream import a2a, llm
from midstream.errors import MidstreamError, StreamFailed, StreamTruncated
from midstream.formats import PLAIN
from midstream.sse import Decoder
from tests.formats.streams import AGENT, body, take
from tests.support.environment import shared, shared_names

# A cut is tried in and after each of a stream's first and last frames, where its verdict changes.
EDGE_FRAMES = 2


def readers_verdict(sent, is_agent):
    reader = a2a.Reader() if is_agent else llm.Reader()
    try:
        reader.push(sent)
        reader.finish()
    except MidstreamError as error:
        return error
    return None


def events(sent):
    return [(event.event, event.data) for event in Decoder().push(sent.lstrip() + b"\n\n")]


@pytest.mark.parametrize("name", shared_names("recordings/*/*.sse"))
def test_a_recording_and_its_prefixes(name):
    sent = shared(name).read_bytes().replace(b"\r\n", b"\n")
    is_agent = "/a2a/" in name
    format = AGENT if is_agent else None

    intake, frames = take(sent, format)
    error = readers_verdict(sent, is_agent)
    assert (intake.fault is None) is (error is None)
    if isinstance(error, StreamFailed):
        assert intake.fault.message == str(error)
    else:
        assert events(body(frames)) == events(sent)

    parts = sent.rstrip().split(b"\n\n")
    for count in {*range(len(parts))[:EDGE_FRAMES], *range(len(parts))[-EDGE_FRAMES:]}:
        for half in (b"", parts[count][:-9]):
            prefix = body(parts[:count]) + half
            intake, _ = take(prefix, format)
            error = readers_verdict(prefix, is_agent)
            if error is None:
                assert intake.fault is None
            elif isinstance(error, StreamTruncated) and intake.judge.format is not PLAIN:
                assert not intake.fault.logged
