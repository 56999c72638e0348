"""Which streams are whole, which have failed, and which are none of our business."""

import pytest

from midstream.formats import PLAIN, Judge, format_of
from midstream.sse.payload_parser import Cut
from tests.formats.streams import (
    AGENT,
    AI_SDK,
    DONE,
    WHOLE,
    body,
    chat,
    data,
    session,
    status,
    take,
    typed,
)

each_kind = pytest.mark.parametrize("kind", WHOLE)
ERROR = {"error": {"message": "Overloaded", "code": 503}}


@each_kind
def test_a_whole_answer_passes_unchanged(kind):
    intake, frames = take(body(WHOLE[kind]))
    assert (frames, intake.fault) == (WHOLE[kind], None)
    assert intake.judge.format is format_of(kind)
    assert intake.judge.model == ("" if kind in ("ag-ui", "agent-session") else "m")
    assert intake.ended is (kind not in ("gemini", "agent-session"))


@each_kind
@pytest.mark.parametrize("half", [0, 3, 40])
def test_an_answer_that_stops_early_fails_without_its_half_frame(kind, half):
    first, second = WHOLE[kind][:2]
    intake, frames = take(body([first]) + second[:half])
    assert frames == [first]
    assert (intake.fault.type, intake.fault.logged, intake.ended) == ("stream_failed", False, False)
    assert ("inside an event" if half else "between events") in intake.fault.cause


@pytest.mark.parametrize(
    ("kind", "rest", "whole"),
    [
        ("chat", b"da", True),
        ("chat", b'data: {"choi', False),
        ("gemini", b"da", False),
        ("gemini", b": bye", True),
        ("gemini", b"100 4096", True),
    ],
)
def test_what_follows_a_whole_answer_may_show_that_more_was_to_come(kind, rest, whole):
    intake, frames = take(body(WHOLE[kind]) + rest)
    assert (frames, intake.fault is None) == (WHOLE[kind], whole)


@each_kind
def test_an_app_may_pass_on_part_of_an_answer(kind):
    assert take(body(WHOLE[kind][:2]), check_endings=False)[0].fault is None


@each_kind
def test_the_last_frame_needs_no_blank_line(kind):
    intake, frames = take(body(WHOLE[kind]).rstrip())
    assert (frames, intake.fault) == (WHOLE[kind], None)


@each_kind
def test_the_kind_is_found_after_events_that_say_nothing(kind):
    azure = data({"choices": [], "prompt_filter_results": []})
    opening = [typed("ping"), b"data:", azure, chat(role="assistant")] * 5 + [data({"chat": 4})]
    intake, _ = take(body(opening + WHOLE[kind]))
    assert (intake.judge.format.kind, intake.fault) == (kind, None)


@pytest.mark.parametrize(
    "event",
    [
        {"question": "Which?", "choices": ["a", "b"]},
        {"choices": [{"text": "a", "delta": 3}]},
        {"candidates": [{"name": "Ada", "content": "A letter"}]},
        {"type": "message_start", "message": "hello"},
        {"type": "RUN_STARTED", "job": 4},
        {"type": "start"},
        {"type": "agent.session.turn.created"},
        {"event_type": "interaction.created", "interaction": "click"},
        {"error": {"message": "the app's own"}},
        "text",
    ],
)
def test_look_alikes_are_left_alone(event):
    sent = [data(event)] * 6 + [b'data: {"choices":[{"del']
    intake, frames = take(body(sent).rstrip())
    assert (frames, intake.fault) == (sent, None)
    assert (intake.judge.format, intake.judge.watching) == (PLAIN, False)


def test_a_judge_takes_frames_as_a_client_has_them():
    judge = Judge()
    for seq, frame in enumerate(WHOLE["anthropic"]):
        assert not judge.over
        assert judge.admit(frame + b"\nid: s:%d\n\n" % seq)
    assert judge.over
    assert judge.fault() is judge.fault(Cut.IN_FRAME) is None


@pytest.mark.parametrize("check_endings", [True, False])
def test_an_end_mark_that_would_hide_the_error_is_held_back(check_endings):
    sent = [chat(content="Hi"), b'data: {"choices":[{"delta":{"content":"hal', DONE]
    intake, frames = take(body(sent), check_endings=check_endings)
    assert frames == (sent[:-1] if check_endings else sent)
    assert "not JSON" in intake.fault.cause


@pytest.mark.parametrize(
    ("kind", "error", "logged"),
    [
        ("chat", data(ERROR), True),
        ("chat", data({"object": "error", "message": "Overloaded"}), False),
        ("responses", typed("error", message="Overloaded"), True),
        ("responses", typed("response.failed", response=ERROR), True),
        ("anthropic", typed("error", **ERROR), True),
        ("anthropic", data({"type": "error", **ERROR}), False),
        ("gemini", data(ERROR), True),
        ("gemini", data({"error": {"message": "Overloaded"}}), False),
        ("ag-ui", data({"type": "RUN_ERROR", "message": "Overloaded"}), True),
    ],
)
@pytest.mark.parametrize("check_endings", [True, False])
def test_a_providers_error_serves_only_if_clients_see_it(kind, error, logged, check_endings):
    intake, frames = take(body([WHOLE[kind][0], error]), check_endings=check_endings)
    assert frames[-1] == error
    assert (intake.fault.message, intake.fault.logged) == ("Overloaded", logged)


@pytest.mark.parametrize(
    "error",
    [
        data({"error": {"message": "No", "type": "server_error", "param": None, "code": None}}),
        typed("error", message="No", code=None, sequence_number=0),
        typed("error", error={"type": "overloaded_error", "message": "No"}),
        data({"error": {"code": 503, "message": "No", "status": "UNAVAILABLE"}}),
        data({"event_type": "error", "error": {"message": "No"}}),
        data({"type": "RUN_ERROR", "message": "No"}),
    ],
)
def test_a_providers_error_fails_a_stream_that_holds_nothing_else(error):
    for sent in [error], [typed("ping"), error, DONE]:
        intake, frames = take(body(sent))
        assert (frames, intake.fault.message, intake.fault.logged) == (sent, "No", True)
    for sent in [data("own"), error], [error, b"data: own"]:
        intake, frames = take(body(sent).rstrip())
        assert (frames, intake.fault) == (sent, None)


def test_the_end_mark_after_an_error_stays_only_if_no_error_is_added():
    assert take(body([chat(content="Hi"), data(ERROR), DONE]))[1][-1] == DONE
    unseen = data({"object": "error", "message": "No"})
    assert take(body([chat(content="Hi"), unseen, DONE]))[1][-1] == unseen


@each_kind
@pytest.mark.parametrize("aside", [b"event: note\ndata: searching", b"data: null", b"data: 5"])
def test_an_apps_own_text_changes_no_verdict(kind, aside):
    for place in range(len(WHOLE[kind]) + 1):
        sent = [*WHOLE[kind][:place], aside, *WHOLE[kind][place:]]
        intake, frames = take(body(sent))
        assert (frames, intake.fault) == (sent, None)
    assert take(body([*WHOLE[kind][:2], aside]))[0].fault is not None


@pytest.mark.parametrize("odd", [data({"choices": 5}), data([1, 2]), b"data: [working]"])
def test_an_event_of_the_wrong_shape_does_not_fail_an_answer(odd):
    for place in range(1, len(WHOLE["chat"]) + 1):
        sent = [*WHOLE["chat"][:place], odd, *WHOLE["chat"][place:]]
        intake, frames = take(body(sent))
        assert (frames, intake.fault, intake.judge.model) == (sent, None, "m")
    assert take(body([*WHOLE["chat"][:2], odd]))[0].fault is not None


@pytest.mark.parametrize(
    ("types", "logged"),
    [
        (["start", "finish"], None),
        (["start", "abort"], None),
        (["start", "text-delta", "[DONE]"], None),
        ([], False),
        (["start", "finish-step"], False),
        (["start", "finish", "start"], False),
        (["start", "error", "finish", "[DONE]"], True),
    ],
)
def test_the_ai_sdks_endings(types, logged):
    nested = {"errorText": "No", "data": {"type": "finish"}, "delta": "[DONE]"}
    sent = [DONE if type == "[DONE]" else data({"type": type, **nested}) for type in types]
    intake, frames = take(body(sent), AI_SDK)
    assert frames == sent
    assert (intake.fault and intake.fault.logged) is logged


@pytest.mark.parametrize(
    ("last", "whole"),
    [
        (session("turn.failed", turn={"id": "t"}), True),
        (session("requires_action"), True),
        (typed("error", error={"message": "No"}), True),
        (session("turn.completed", turn={"id": "u", "subagent_id": "s"}), False),
        (session("turn.item.done", item={"type": "error"}), False),
    ],
)
def test_a_session_may_stop_only_outside_its_turns(last, whole):
    sent = [session("created"), *WHOLE["agent-session"], session("turn.created"), last]
    intake, frames = take(body(sent))
    assert (frames, intake.fault is None) == (sent, whole)


def test_an_agent_may_stop_only_when_its_turn_ends():
    working, done = status("TASK_STATE_WORKING"), status("TASK_STATE_COMPLETED")
    assert take(body([working, done]), AGENT)[0].fault is None
    assert "before its task finished" in take(body([working]), AGENT)[0].fault.message


def test_an_agents_events_must_be_utf8():
    working = status("TASK_STATE_WORKING")
    intake, frames = take([body([working]), b'data: {"a":"\xff"}\n\n', body([working])], AGENT)
    assert frames == [working]
    assert intake.fault.message == "The agent sent an event that is not valid UTF-8."
