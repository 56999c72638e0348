"""A stream that completes without a good answer says why, in the words of `midstream read`."""

import pytest

from midstream.formats.answers import AnswerFold
from midstream.hub import Hub
from midstream.hub.interface import source_failed, was_cut
from tests.hub.support import body_of, collect, items
from tests.support.models import chat_frames

CHAT = chat_frames(["Hi"])


def task(state):
    status = b'{"state":"TASK_STATE_%b","message":{"role":"ROLE_AGENT","parts":[{"text":"No"}]}}'
    return [b'data: {"statusUpdate":{"taskId":"cancel","status":%b}}\n\n' % (status % state)]


def run(*types):
    return [b'data: {"type":"%b"}\n\n' % type for type in types] + [b"data: [DONE]\n\n"]


async def status_of(hub, frames, kind=None):
    stream_id = await hub.start(items(*frames), encoded=True, kind=kind)
    await collect(hub.events(stream_id))
    return await hub.status(stream_id)


@pytest.mark.parametrize(
    ("frames", "kind", "is_good"),
    [
        (CHAT, None, True),
        (task(b"COMPLETED"), "a2a:1.0", True),
        (task(b"INPUT_REQUIRED"), "a2a:1.0", True),
        (run(b"start", b"finish"), "ai-sdk", True),
        (task(b"FAILED"), "a2a:1.0", False),
        (task(b"REJECTED"), "a2a:1.0", False),
        (task(b"CANCELED"), "a2a:1.0", False),
        (run(b"start", b"abort"), "ai-sdk", False),
        (CHAT[:2], None, False),
        ([*CHAT[:2], b"data: tick\n\n", *CHAT[2:]], None, False),
        ([*CHAT[:2], b"data: [1]\n\n", *CHAT[2:]], None, False),
        ([b'data: {"error":{"message":"Overloaded \\ud83d"}}\n\n'], None, False),
    ],
)
async def test_a_completed_streams_cause_is_what_read_fails_on(frames, kind, is_good):
    async with Hub(check_endings=False) as hub:
        status = await status_of(hub, frames, kind)
    fold = AnswerFold()
    fold.push(b"".join(frames))
    fold.finish()

    assert (status.state, status.error) == ("completed", None)
    assert status.cause == (None if is_good else str(fold.error))
    assert (fold.error is None) == is_good


async def test_a_cut_is_told_from_other_failures():
    async with Hub() as hub:
        cut = await status_of(hub, CHAT[:2])
        error = b'data: {"error":{"message":"the stream stopped, sorry"}}\n\n'
        reported = await status_of(hub, [*CHAT[:2], error])
    unfinished, raised = source_failed("the upstream went away"), source_failed(OSError())

    assert was_cut(cut.error, cut.cause)
    assert was_cut(unfinished.message, unfinished.cause)
    assert not was_cut(reported.error, reported.cause)
    assert not was_cut(raised.message, raised.cause)


async def test_a_lone_error_fails_its_stream_and_hides_no_later_failure():
    error = b'data: {"type":"RUN_ERROR","message":"No"}\n\n'

    async def raising():
        yield error
        raise OSError

    async with Hub() as hub:
        alone = await hub.start(items(error), encoded=True)
        followed = await hub.start(raising(), encoded=True)

        assert b"event: error" not in await body_of(await hub.reply(alone))
        assert b"event: error" in await body_of(await hub.reply(followed))
        status = await hub.status(alone)
        assert (status.state, status.error) == ("failed", "No")
