import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from midstream import EventTooLarge, InvalidPayload, InvalidUtf8, StreamFailed, StreamTruncated
from midstream.a2a import (
    AgentError,
    ArtifactUpdate,
    Message,
    OtherEvent,
    Part,
    Reader,
    StatusUpdate,
    Task,
)
from midstream.a2a.checking import TaskCheck
from midstream.sse.framing import Framer
from tests.a2a.streams import (
    BINDINGS,
    EVERY_EVENT,
    EVERY_PART,
    chunk,
    frames,
    message,
    read,
    status,
    stream,
    task,
)

every_binding = pytest.mark.parametrize("binding", BINDINGS)


@every_binding
def test_every_binding_gives_the_same_types(binding):
    events, progress = read(stream(EVERY_EVENT, binding))
    kinds = [Task, StatusUpdate, ArtifactUpdate, ArtifactUpdate, Message, *[StatusUpdate] * 5]
    assert [type(event) for event in events] == kinds
    parts = msgspec.convert(EVERY_PART, list[Part])
    assert events[0].history[0].parts == events[0].artifacts[0].parts == events[4].parts == parts
    assert [artifact.parts for artifact in progress.artifacts] == [parts, [*parts, Part("more")]]
    assert (events[3].append, events[3].last_chunk) == (True, True)
    phases = ["input-required", "auth-required", "failed", "canceled", "completed"]
    assert [event.status.phase for event in events[5:]] == phases
    assert (progress.id, progress.context_id) == ("t", "c")
    assert progress.state == ("completed" if binding == "0.3-jsonrpc" else "TASK_STATE_COMPLETED")


def test_the_version_tells_wrapped_data_from_data_that_looks_so():
    update = {"taskId": "t", "artifact": {"parts": [{"data": {"data": {"n": 1}}}]}}
    body = frames({"artifactUpdate": update})
    assert Reader().push(body)[0].artifact.parts[0].data == {"data": {"n": 1}}
    assert Reader("0.3").push(body)[0].artifact.parts[0].data == {"n": 1}
    with pytest.raises(ValueError, match="version"):
        Reader("2.0")


@every_binding
def test_artifacts_are_extended_and_replaced_and_keep_their_order(binding):
    events = [
        chunk("a1 "),
        chunk("b1 ", "b", append=True),
        chunk("a2 ", append=True),
        chunk("c1 ", "c"),
        chunk("B1 ", "b"),
        chunk("B2 ", "b", append=True),
        task("COMPLETED", artifacts=[{"artifactId": "c", "parts": [{"text": "C"}]}]),
    ]
    assert read(stream(events, binding))[1].text == "a1 a2 B1 B2 C"


def test_appending_changes_nothing_that_was_handed_out():
    def piece(text, **metadata):
        event = chunk(text, append=True)
        event["artifactUpdate"]["artifact"]["metadata"] = metadata or None
        return stream([event])

    reader = Reader()
    reader.push(piece("0"))
    [first] = reader.push(piece("1", a=1))
    [held] = reader.task.artifacts
    reader.push(piece("2", b=2))
    assert (first.artifact.text, first.artifact.metadata) == ("1", {"a": 1})
    assert (held.text, held.metadata) == ("01", {"a": 1})
    assert (reader.task.text, reader.task.artifacts[0].metadata) == ("012", {"a": 1, "b": 2})


@every_binding
def test_without_artifacts_the_text_is_the_agents_last_message(binding):
    history = [message("AGENT", {"text": "old"}), message("USER", {"text": "mine"})]
    assert read(stream([task("COMPLETED", history=history)], binding))[1].text == "old"
    events = [task("WORKING", history=history), status("INPUT_REQUIRED", "Which one?")]
    assert read(stream(events, binding))[1].text == "Which one?"


@every_binding
def test_a_single_message_is_a_whole_stream(binding):
    reply = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "hi"}]}
    _, progress = read(stream([{"message": reply}], binding))
    assert (progress.id, progress.state, progress.text) == (None, None, "hi")


@every_binding
@pytest.mark.parametrize(
    "events",
    [
        [],
        [task("SUBMITTED")],
        [task("INPUT_REQUIRED"), chunk("x")],
        [status("INPUT_REQUIRED"), status("WORKING"), chunk("x")],
    ],
)
def test_a_stream_that_stops_in_the_middle_of_a_task_is_truncated(events, binding):
    with pytest.raises(StreamTruncated):
        read(stream(events, binding))


@every_binding
def test_a_message_about_a_task_under_way_does_not_end_it(binding):
    reply = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "On it"}]}
    remark = {"message": reply | {"taskId": "t"}}
    for rest in ([remark], [remark, chunk("x")], [{"message": reply}, chunk("x")]):
        with pytest.raises(StreamTruncated):
            read(stream([task("WORKING"), *rest], binding))
    whole = [task("WORKING"), remark, chunk("x"), status("COMPLETED"), remark]
    assert read(stream(whole, binding))[1].text == "x"
    assert read(stream([task("WORKING"), {"message": reply}], binding))[1].text == "On it"


def test_an_indent_a_null_and_missing_blank_lines_lose_nothing():
    body = b"data: null\n\n" + stream([chunk("a"), chunk("b", append=True), status("COMPLETED")])
    assert read(body.replace(b"data:", b"  data:").replace(b"\n\n", b"\n"))[1].text == "ab"


@every_binding
@pytest.mark.parametrize("last", [b"", b'data: {"artifact": {"parts\n\n', frames({"error": "no"})])
def test_the_check_agrees_with_the_reader_after_every_frame(binding, last):
    check, seen = TaskCheck(), b""
    for frame in Framer().push(stream(EVERY_EVENT, binding) + last):
        check.see(frame)
        seen += frame + b"\n\n"
        if check.whole:
            read(seen)
            assert check.over
        else:
            words = check.error or check.unreadable or "before its end"
            with pytest.raises(
                (StreamTruncated, StreamFailed, InvalidPayload), match=re.escape(words)
            ):
                read(seen)


def test_a_cut_at_any_byte_is_noticed_and_keeps_what_came_before():
    body = stream([task("WORKING"), chunk("one"), status("COMPLETED")])
    for size in range(len(body.rstrip())):
        reader = Reader()
        reader.push(body[:size])
        with pytest.raises(StreamTruncated):
            reader.finish()
    assert reader.task.text == "one"
    assert read(body.rstrip())[1].state == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("name", [b"", b"event: error\n"])
@pytest.mark.parametrize(
    ("payload", "code"),
    [
        ({"jsonrpc": "2.0", "id": 1, "error": {"code": -1, "message": "no", "data": [1]}}, -1),
        ({"error": {"code": 500, "status": "INTERNAL", "message": "no", "details": [1]}}, 500),
    ],
)
def test_an_error_is_an_event_and_fails_the_stream(name, payload, code):
    reader = Reader()
    events = reader.push(stream([chunk("so far")]) + name + frames(payload))
    assert events[1:] == [AgentError(code, "no", [1])]
    with pytest.raises(StreamFailed, match=r"^no$"):
        reader.finish()
    assert (reader.task.text, reader.task.error) == ("so far", "no")


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (b"data: {oops\n\n", InvalidPayload, "not JSON"),
        (b"data: [1]\n\n", InvalidPayload, "expected an object"),
        (frames({"statusUpdate": {"taskId": "t", "status": 3}}), InvalidPayload, "$.status"),
        (frames({"task": {"status": {}}}), InvalidPayload, "`id`"),
        (b'data: {"a": "\xff"}\n\n', InvalidUtf8, "UTF-8"),
        (b"data: " + b"x" * 600, EventTooLarge, "500"),
    ],
)
def test_a_bad_event_names_its_fault_and_loses_nothing_before_it(bad, error, cause):
    reader = Reader(max_event_bytes=500)
    with pytest.raises(error, match=re.escape(cause)) as raised:
        reader.push(stream([chunk("kept")]) + bad)
    assert [event.artifact.text for event in raised.value.events] == ["kept"]
    assert reader.task.text == "kept"


def test_nulls_missing_kinds_and_unknown_events_are_tolerated():
    artifact = {"artifactId": "a", "name": None, "parts": [{"text": "x", "metadata": None}]}
    results = [
        {"id": "t", "status": {"state": "working"}, "history": None, "artifacts": None},
        {"taskId": "t", "artifact": artifact, "append": None, "lastChunk": None},
        {"kind": "progress", "percent": 50},
        {"taskId": "t", "status": {"state": "working", "message": None}, "final": True},
    ]
    body = frames(*({"id": 1, "result": result, "error": None} for result in results))
    events, progress = read(body + b"data: [DONE]\n\n")
    assert [type(event) for event in events] == [Task, ArtifactUpdate, OtherEvent, StatusUpdate]
    assert '"percent": 50' in events[2].data
    assert progress.text == "x"


def test_another_protocols_message_is_not_taken_for_a_reply():
    start = {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": []}}
    with pytest.raises(StreamTruncated, match="without an answer"):
        read(frames(start))


def test_a_surrogate_pair_cut_between_chunks_does_not_stop_the_stream():
    body = stream([chunk("HALF"), status("COMPLETED")]).replace(b"HALF", rb"\ud83d")
    assert read(body)[1].status.phase == "completed"


@given(st.sampled_from(BINDINGS), st.data())
def test_the_result_does_not_depend_on_how_the_bytes_were_cut(binding, data):
    body = stream(EVERY_EVENT[:2] + EVERY_EVENT[-1:], binding)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=8)))
    reader, events = Reader(), []
    for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True):
        events += reader.push(body[start:end])
    assert events + reader.finish() == read(body)[0]
