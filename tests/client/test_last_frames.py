import pytest

from midstream.client.policy._endings import is_last_frame
from midstream.sse import split_frames
from tests.support.environment import shared
from tests.support.models import WORDS, anthropic_frames, chat_frames, responses_frames


@pytest.mark.parametrize("make_frames", [chat_frames, anthropic_frames, responses_frames])
def test_only_the_last_frame_of_an_answer_is_taken_for_its_end(make_frames):
    *earlier, last = (frame.strip() for frame in make_frames(WORDS))

    assert [frame for frame in earlier if is_last_frame(frame)] == []
    assert is_last_frame(last)


@pytest.mark.parametrize(
    ("frame", "is_last"),
    [
        (b'data: {"message": "hello"}', False),
        (b'data: {"step": 1, "detail": "reading"}', False),
        (b'data: {"step": 1, "error": false}', False),
        (b'data: {"error": {"message": "overloaded"}}', True),
        (b'data: {"type": "response.failed", "response": {"error": {"message": "no"}}}', True),
        (b"event: error\ndata: overloaded", True),
    ],
)
def test_an_error_is_an_end_but_an_apps_own_message_is_not(frame, is_last):
    assert is_last_frame(frame) == is_last


# Not Gemini, whose older models put a finish reason on every chunk. Closing such a stream early
# lets it run on, which is better than cancelling every whole answer of the newer ones.
@pytest.mark.parametrize("folder", ["chat", "responses", "anthropic"])
def test_no_recording_is_taken_to_end_in_its_first_half(folder):
    for recording in shared(f"recordings/{folder}").glob("*.sse"):
        frames, _ = split_frames(recording.read_text(encoding="utf-8"))
        first_half = frames[: min(len(frames) // 2, 30)]

        assert not any(is_last_frame(frame.encode()) for frame in first_half), recording.name
