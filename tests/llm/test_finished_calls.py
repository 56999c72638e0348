"""A call is only done if it can be run, whatever a gateway did to its fragments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midstream import InvalidPayload, StreamTruncated, llm
from tests.llm.streams import (
    DONE,
    RESPONSE_START,
    block_delta,
    block_start,
    block_stop,
    body,
    chat,
    gemini,
    interaction,
    message_ending,
    message_start,
    read,
    read_chunks,
    response,
    response_ending,
    step,
)

STREAMING = ["chat", "responses", "anthropic", "interactions"]
each_dialect = pytest.mark.parametrize("dialect", STREAMING)
X, Y = '{"x":1,"s":"a b"}', '{"y":2}'


def opening(dialect):
    starts = {"responses": RESPONSE_START, "anthropic": message_start()}
    return starts.get(dialect) or (chat() if dialect == "chat" else interaction("created"))


def start(dialect, index=0, call_id="a", name="f"):
    item = {"type": "function_call", "call_id": call_id, "name": name, "arguments": ""}
    return {
        "chat": chat(tool_calls=[{"index": index, "id": call_id, "function": {"name": name}}]),
        "responses": response("output_item.added", output_index=index, item=item),
        "anthropic": block_start(index, type="tool_use", id=call_id, name=name, input={}),
        "interactions": step("start", index, type="function_call", id=call_id, name=name),
    }[dialect]


def fragment(dialect, text, index=0):
    return {
        "chat": chat(tool_calls=[{"index": index, "function": {"arguments": text}}]),
        "responses": response("function_call_arguments.delta", output_index=index, delta=text),
        "anthropic": block_delta(index, "input_json", partial_json=text),
        "interactions": step("delta", index, type="arguments_delta", arguments=text),
    }[dialect]


def stop(dialect, index=0):
    return {
        "chat": chat(),
        "responses": response(
            "output_item.done", output_index=index, item={"type": "function_call"}
        ),
        "anthropic": block_stop(index),
        "interactions": step("stop", index),
    }[dialect]


def ending(dialect, how="finished"):
    """The end as the model finished, as a limit stopped it, or as a gateway makes it up."""
    which = ["finished", "limit", "made up"].index(how)
    if dialect == "chat":
        return [chat(["tool_calls", "length", None][which]), DONE]
    if dialect == "anthropic":
        return message_ending(["tool_use", "max_tokens", None][which])
    if dialect == "responses":
        limit = response_ending("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return [limit if how == "limit" else response_ending()]
    return [interaction("completed", status=["requires_action", "incomplete", None][which])]


def one_call(dialect, fragments, how="finished"):
    stops = [stop(dialect)] * (how != "made up")
    pieces = [fragment(dialect, text) for text in fragments]
    return read(opening(dialect), start(dialect), *pieces, *stops, *ending(dialect, how))


def runnable(outcome):
    """The calls that a consumer is told to run, by the events and by the message alike."""
    calls = outcome.message.tool_calls
    told = sorted((e.call, e.arguments) for e in outcome.of(llm.FunctionCallArgumentsDone))
    assert told == [(place, call.arguments) for place, call in enumerate(calls) if call.done]
    return [(call.name, call.arguments) for call in calls if call.done]


@each_dialect
@pytest.mark.parametrize(
    "fragments",
    [
        ["{}", X],
        ["{}", X[:4], X[4:]],
        ["{}" + X],
        ['""', X],
        [X, "{}"],
        [X, X],
        [X[:4], X[4:], X],
        [X, X[:4], X[4:]],
        [X, X, X],
        ['{"x": 1, "s": "a b"}', X],
        [X[:1], X[:5], X[:13], X],
        ["{}", X[:5], X, X],
        [X[:3], X[3:7], X],
        ['{"x":1}', X],
    ],
    ids=" ".join,
)
def test_placeholders_and_arguments_sent_again_are_repaired(dialect, fragments):
    outcome = one_call(dialect, fragments)
    assert (outcome.error, runnable(outcome)) == (None, [("f", X)])
    assert outcome.message.metadata.stop_reason == "tool_use"


@pytest.mark.parametrize("labels", [{"id": "a"}, {"name": "f"}, {"id": "a", "name": "f"}], ids=str)
@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize(
    "fragments",
    [[X[:5], X[5:9], X[9:]], ["{}", X], [X, X], [X, X[:5], X[5:]], [X[:5], X[:9], X]],
    ids=" ".join,
)
def test_chat_fragments_that_repeat_their_labels_are_one_call(labels, drifts, fragments):
    chunks = [start("chat")]
    for place, text in enumerate(fragments):
        function = {"name": labels.get("name"), "arguments": text}
        entry = {"index": (place + 1) * drifts, "id": labels.get("id"), "function": function}
        chunks.append(chat(tool_calls=[entry]))
    outcome = read(*chunks, *ending("chat"))
    assert (outcome.calls, runnable(outcome)) == ([("a", "f", X)], [("f", X)])


@each_dialect
def test_a_whole_call_sent_again_is_not_run_twice(dialect):
    def call(index):
        return start(dialect, index), fragment(dialect, X, index), stop(dialect, index)

    outcome = read(opening(dialect), *call(0), *call(1), *ending(dialect))
    assert (outcome.calls, runnable(outcome)) == ([("a", "f", X)], [("f", X)])


@each_dialect
def test_a_join_that_is_json_is_never_repaired(dialect):
    assert runnable(one_call(dialect, ['{"a":', '{"a":1}}'])) == [("f", '{"a":{"a":1}}')]


@each_dialect
@pytest.mark.parametrize("how", ["limit", "made up"])
def test_a_cut_that_looks_like_a_repeat_is_not_repaired(dialect, how):
    assert runnable(one_call(dialect, ['{"a":', '{"a":1}'], how)) == []


@each_dialect
@pytest.mark.parametrize("fragments", [[X[:-1]], [X, Y], [X, X[:4]], ['{"x":NaN}'], ["{'x':1}"]])
def test_broken_arguments_in_a_whole_answer_are_not_done(dialect, fragments):
    outcome = one_call(dialect, fragments)
    assert (runnable(outcome), outcome.calls) == ([], [("a", "f", "".join(fragments))])
    if dialect != "responses" or outcome.error is None:
        assert type(outcome.events[-1]) is llm.ResponseIncomplete
        assert outcome.message.metadata.stop_reason == "error"


@each_dialect
def test_an_end_mark_inside_the_arguments_is_a_truncation(dialect):
    outcome = one_call(dialect, [X[:9]], "made up")
    assert (type(outcome.error), runnable(outcome)) == (StreamTruncated, [])
    assert "tool call" in str(outcome.error)
    assert not outcome.of(llm.ResponseCompleted)


@each_dialect
@pytest.mark.parametrize("first", ["", "{}"])
def test_arguments_may_follow_an_early_end_mark(dialect, first):
    early = opening(dialect), start(dialect), fragment(dialect, first), *ending(dialect, "made up")
    outcome = read(*early, fragment(dialect, X), *ending(dialect))
    assert (outcome.error, runnable(outcome)) == (None, [("f", X)])


@each_dialect
def test_no_arguments_are_done_unless_a_limit_cut_them_off(dialect):
    assert [json.loads(text or "{}") for _, text in runnable(one_call(dialect, []))] == [{}]
    assert runnable(one_call(dialect, [], "limit")) == []


@each_dialect
def test_a_call_without_a_name_is_not_done(dialect):
    outcome = read(opening(dialect), fragment(dialect, X), *ending(dialect))
    assert (outcome.calls, runnable(outcome)) == ([("", "", X)], [])


@each_dialect
def test_deltas_may_follow_their_stop(dialect):
    starts = start(dialect), stop(dialect), start(dialect, 1, "b", "g")
    late = fragment(dialect, X[:4]), fragment(dialect, Y, 1), fragment(dialect, X[4:])
    outcome = read(opening(dialect), *starts, *late, stop(dialect, 1), *ending(dialect))
    assert runnable(outcome) == [("f", X), ("g", Y)]


@each_dialect
@pytest.mark.parametrize("indexes", [(1, 2, 3, 4), (0, 0, 0, 0), (7, 8, 7, 8)], ids=str)
def test_an_index_that_drifts_or_sticks(dialect, indexes):
    texts = X[:4], X[4:], Y[:4], Y[4:]
    pieces = [fragment(dialect, *pair) for pair in zip(texts, indexes, strict=True)]
    second = start(dialect, 1, "b", "g")
    outcome = read(
        opening(dialect), start(dialect), *pieces[:2], second, *pieces[2:], *ending(dialect)
    )
    assert runnable(outcome) == [("f", X), ("g", Y)]


@pytest.mark.parametrize("dialect", STREAMING[1:])
def test_a_call_is_done_at_its_stop_and_may_then_only_be_repeated(dialect):
    whole = opening(dialect), start(dialect), fragment(dialect, X), stop(dialect)
    assert llm.FunctionCallArgumentsDone(X) in llm.Reader().push(body(*whole))
    assert runnable(read(*whole, fragment(dialect, X), *ending(dialect))) == [("f", X)]
    outcome = read(*whole, fragment(dialect, Y), *ending(dialect))
    assert (type(outcome.error), outcome.message.tool_calls[0].done) == (InvalidPayload, False)


@each_dialect
def test_digits_that_come_as_a_number(dialect):
    pieces = [fragment(dialect, text) for text in ('{"x":', "NUMBER", "}")]
    data = body(opening(dialect), start(dialect), *pieces, *ending(dialect))
    assert runnable(read(data.replace(b'"NUMBER"', b"0.50"))) == [("f", '{"x":0.50}')]


def test_openrouter_hides_a_token_limit_behind_tool_calls():
    last = chat("tool_calls")
    last["choices"][0]["native_finish_reason"] = "max_output_tokens"
    outcome = read(start("chat"), fragment("chat", X[:9]), last, DONE)
    assert (runnable(outcome), outcome.events[-1].metadata.stop_reason) == ([], "length")


@pytest.mark.parametrize(
    "calls",
    [
        [{"name": "f", "args": {}}, {"args": {"y": 2}}],
        [{"id": "a", "name": "f", "args": {}}, {"id": "a", "name": "f", "args": {"y": 2}}],
        [{"id": "a", "name": "f", "args": {"y": 2}}] * 2,
    ],
    ids=["placeholder", "placeholder with an id", "sent again"],
)
def test_gemini_calls_in_several_parts(calls):
    outcome = read(*(gemini({"functionCall": call}) for call in calls), gemini(finish="STOP"))
    assert (len(outcome.calls), runnable(outcome)) == (1, [("f", Y)])


def test_a_gemini_call_that_stops_inside_a_string_is_not_done():
    piece = {"jsonPath": "$.s", "stringValue": "a", "willContinue": True}
    call = {"name": "f", "partialArgs": [piece], "willContinue": True}
    outcome = read(gemini({"functionCall": call}), gemini(finish="STOP"))
    assert (runnable(outcome), outcome.message.metadata.stop_reason) == ([], "error")


def test_a_single_responses_event_with_broken_arguments_is_not_done():
    event = json.dumps(response("function_call_arguments.done", arguments=X[:-1]))
    assert type(llm.parse_responses_event(event)) is llm.OtherResponseEvent


TEXTS = st.sampled_from(
    ["", " ", "{", "}", "{}", '{"a":', '"b', '"', "1", ",", "\\", "\ud83d", X, Y]
)
INDEXES = st.integers(0, 2)


@st.composite
def disorderly_streams(draw):
    dialect = draw(st.sampled_from(STREAMING))
    names, hows = st.sampled_from(["", "f", "g"]), st.sampled_from(["finished", "limit", "made up"])
    moves = st.one_of(
        st.builds(lambda *labels: [start(dialect, *labels)], INDEXES, names, names),
        st.builds(lambda *what: [fragment(dialect, *what)], TEXTS, INDEXES),
        st.builds(lambda text: [fragment(dialect, text)], TEXTS),
        st.builds(lambda index: [stop(dialect, index)], INDEXES),
        st.builds(lambda how: ending(dialect, how), hows),
    )
    middle = [payload for move in draw(st.lists(moves, max_size=10)) for payload in move]
    return dialect, [opening(dialect), start(dialect), *middle, *ending(dialect, draw(hows))]


@given(disorderly_streams())
def test_no_sequence_of_fragments_gives_a_done_call_with_broken_json(stream):
    outcome = read_chunks([body(*stream[1])])
    finished = set()
    for event in outcome.events:
        if isinstance(event, llm.FunctionCallArgumentsDelta | llm.FunctionCallArgumentsDone):
            assert event.call not in finished
        if isinstance(event, llm.FunctionCallArgumentsDone):
            finished.add(event.call)
            json.loads(event.arguments or "{}")
    for place, call in enumerate(outcome.message.tool_calls):
        if call.done:
            assert call.name
            assert place in finished
            json.loads(call.arguments or "{}")
