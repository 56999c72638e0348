"""A stream gets one verdict: from `midstream read`, through the relay, and when it is replayed."""

import httpx2
import pytest

from midstream.asgi.dispatch import Dispatcher, Options
from midstream.asgi.exchange import Plan
from midstream.formats.answers import AnswerFold
from midstream.hub import Hub
from midstream.server._replay import Replay, load_recording
from midstream.server.settings import CannotServe
from tests.server.scripted import SSE, Asking
from tests.server.streams import statuses
from tests.support.environment import shared, shared_names
from tests.support.models import FRAMES, WORDS
from tests.support.serve import Serve

AGENT_CALL = b'{"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}'
WORKING = b'data: {"result": {"task": {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}}}\n\n'
OWN = {
    **{path: b"".join(frames(WORDS)) for path, frames in FRAMES.items()},
    **{f"{path}, cut": b"".join(frames(WORDS)[:9]) for path, frames in FRAMES.items()},
    "a2a, cut": WORKING.replace(b'{"result"', b'{"jsonrpc": "2.0", "id": 1, "result"'),
}


def read(body):
    """What `midstream read` makes of it."""
    fold = AnswerFold()
    fold.push(body)
    fold.finish()
    return fold


def summary(fold):
    return fold.error is None, [message.text for message in fold.messages()], repr(fold.task)


def own_streams():
    return OWN


def recorded_streams():
    names = shared_names("recordings/*/*.sse") + shared_names("reported/*.sse")
    return {name: shared(name).read_bytes() for name in names}


@pytest.mark.parametrize("streams", [own_streams, recorded_streams])
def test_the_relay_agrees_with_read(relay, upstream, streams):
    expected = {}
    for name, sent in streams().items():
        asking = Asking(relay, method="POST", body=AGENT_CALL if "a2a" in name else b"{}")
        upstream.call().answer(sent, SSE)
        original = read(sent)
        assert summary(read(asking.body())) == summary(original), name
        expected[asking.stream_id] = name, "failed" if original.error else "completed"
    stored = statuses(relay.store)
    assert {id: (name, stored[id].state) for id, (name, _) in expected.items()} == expected


@pytest.mark.parametrize("streams", [own_streams, recorded_streams])
async def test_a_replay_agrees_with_read(tmp_path, streams):
    async with Hub() as hub:
        for name, sent in streams().items():
            original = read(sent)
            (tmp_path / "a.sse").write_bytes(sent)
            try:
                replay = Replay(load_recording(tmp_path / "a.sse", 2**26), None)
            except CannotServe as refusal:
                assert str(original.error)[:50] in str(refusal), name  # noqa: PT017
                continue
            app = Dispatcher(replay, hub, Options(), Plan(replay, replace_ids=True))
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
                response = await client.get("http://localhost/")
            assert summary(read(response.content)) == summary(original), name
            status = await hub.status(response.headers["midstream-location"].rpartition("=")[2])
            assert status.state == ("failed" if original.error else "completed"), name


def test_an_answer_may_stop_anywhere_when_endings_are_not_checked(tmp_path):
    (tmp_path / "a.sse").write_bytes(OWN["/v1/messages, cut"])
    with Serve("--replay", tmp_path / "a.sse", "--no-check-endings") as server:
        asking = Asking(server)
        assert b"error" not in asking.body()
        assert statuses(server.store)[asking.stream_id].state == "completed"
