import pytest

from midstream import llm
from tests.llm.streams import DONE, chat, read, read_whole


def entry(arguments=None, name=None, **members):
    return {**members, "function": {"name": name, "arguments": arguments}}


def chunks(*entries):
    return [chat(tool_calls=item if isinstance(item, list) else [item]) for item in entries]


X, Y = '{"x":1}', '{"y":2}'
ONE = [("a", "f", X)]
TWO = [("a", "f", X), ("b", "g", Y)]
CASES = {
    "no index": (
        [entry('{"x"', "f", id="a"), entry(":1}"), entry("", "g", id="b"), entry(Y)],
        TWO,
    ),
    "no index, interleaved by id": (
        [entry('{"x"', "f", id="a"), entry(Y, "g", id="b"), entry(":1}", id="a")],
        TWO,
    ),
    "an index only on the first fragment": ([entry("", "f", id="a", index=0), entry(X)], ONE),
    "an index that starts above 0": (
        [entry("", "f", id="a", index=3), entry(X, index=3), entry(Y, "g", id="b", index=1)],
        TWO,
    ),
    "one index for different ids": (
        [entry(X, "f", id="a", index=0), entry("", "g", id="b", index=0), entry(Y, index=0)],
        TWO,
    ),
    "one index for different ids, names later": (
        [entry(X, "f", id="a", index=0), {"index": 0, "id": "b"}, entry(Y, "g", index=0)],
        TWO,
    ),
    "one id for different indexes": (
        [entry(X, "f", id="a", index=0), entry(Y, "g", id="a", index=1)],
        [("a", "f", X), ("a", "g", Y)],
    ),
    "one id and one index for different calls": (
        [entry(text, name, id="a", index=0) for text, name in ((X, "f"), (Y, "f"), (X, "g"))],
        [("a", "f", X), ("a", "f", Y), ("a", "g", X)],
    ),
    "the whole call again at the end": (
        [
            entry('{"x"', "f", id="a", index=0),
            entry(":1}", index=0),
            entry(X, "f", id="a", index=0),
        ],
        ONE,
    ),
    "a repeated id and name without an index": (
        [entry(piece, "f", id="a") for piece in ("", X, "")],
        ONE,
    ),
    "no ids": (
        [entry("", "f", index=0), entry(Y, "f", index=1), entry(X, index=0)],
        [("", "f", X), ("", "f", Y)],
    ),
    "no ids and no index": (
        [entry(X, "f"), entry(Y, "f"), entry("", "g"), entry(X)],
        [("", "f", X), ("", "f", Y), ("", "g", X)],
    ),
    "no ids and one index": (
        [entry(X, "f", index=0, id=""), entry(Y, "f", index=0, id="")],
        [("", "f", X), ("", "f", Y)],
    ),
    "several entries for one call in a chunk": (
        [[entry("", "f", id="a", index=0), entry('{"x"', index=0), entry(":1}", index=0)]],
        ONE,
    ),
    "interleaved": (
        [
            [entry("", "f", id="a", index=0), entry("", "g", id="b", index=1)],
            *(entry('{"y"', index=1), entry('{"x"', index=0)),
            *(entry(":2}", index=1), entry(":1}", index=0)),
        ],
        TWO,
    ),
    "repeated id and name": (
        [entry(piece, "f", id="a", index=0) for piece in ("", '{"x"', ":1}", "")],
        ONE,
    ),
    "a repeated name around a nested object": (
        [entry(piece, "f", index=0) for piece in ('{"x":', "{}", ',"s":"}', '{"}', "")],
        [("", "f", '{"x":{},"s":"}{"}')],
    ),
    "empty id and name": (
        [entry("", "f", id="a", index=0), entry(X, "", id="", index=0)],
        ONE,
    ),
    "a new id on every fragment": (
        [entry("", "f", id="a", index=0), entry('{"x"', id="b", index=0), entry(":1}", id="c")],
        ONE,
    ),
    "a late id": ([entry("", "f", index=0), entry(X, id="a", index=0)], ONE),
    "a name in pieces": (
        [entry("", "get_", id="a", index=0), entry("", "time", index=0), entry(X, index=0)],
        [("a", "get_time", X)],
    ),
    "null fields": (
        [
            [None, {"index": None, "id": None, "type": None, "function": None}],
            {"index": 0, "id": "a", "function": None},
            entry(None, "f", index=0),
            entry(X, id=None, index=0, type=None),
        ],
        ONE,
    ),
    "arguments as an object": ([entry({"x": 1}, "f", id="a", index=0)], ONE),
    "an index as a string": ([entry("", "f", id="a", index="0"), entry(X, index=0)], ONE),
    "no arguments": ([entry(None, "f", id="a", index=0)], [("a", "f", "")]),
}


@pytest.mark.parametrize("case", CASES)
def test_fragments_find_their_call(case):
    entries, expected = CASES[case]
    outcome = read_whole(*chunks(*entries), chat("tool_calls"), DONE)
    assert outcome.calls == expected
    started = outcome.of(llm.FunctionCallStarted)
    assert [event.call for event in started] == list(range(len(expected)))


def test_the_events_of_a_call():
    outcome = read_whole(*chunks(entry("", "f", id="a", index=4), entry(X, index=4)), chat("stop"))
    assert outcome.events[1:-1] == [
        llm.FunctionCallStarted("a", "f", call=0),
        llm.FunctionCallArgumentsDelta(X, call=0),
        llm.FunctionCallArgumentsDone(X, call=0),
    ]
    assert outcome.message.metadata.stop_reason == "tool_use"


def test_a_call_in_a_cut_stream_is_never_done():
    outcome = read(*chunks(entry(X, "f", id="a", index=0)))
    assert outcome.message.tool_calls == [llm.ToolCall("a", "f", X, done=False)]
    assert not outcome.of(llm.FunctionCallArgumentsDone)


def test_the_legacy_function_call():
    pieces = [{"name": "f", "arguments": ""}, {"arguments": X}]
    outcome = read_whole(*(chat(function_call=piece) for piece in pieces), chat("function_call"))
    assert outcome.calls == [("", "f", X)]


def test_a_custom_tool_call_is_raw_data():
    custom = chat(tool_calls=[{"index": 0, "id": "a", "custom": {"name": "f", "input": "ls"}}])
    outcome = read_whole(chat(role="assistant"), custom, chat("tool_calls"))
    assert (outcome.calls, outcome.raw) == ([], [custom])


def test_a_signature_on_a_call_is_carried_over():
    extra = {"google": {"thought_signature": "S"}}
    entries = entry(X, "f", id="a"), entry(Y, "g", id="b", extra_content=extra)
    assert read_whole(*chunks(*entries), DONE).message.carry_over == [
        llm.CarryOver({"extra_content": extra}, call_offset=1, on_call=True)
    ]


@pytest.mark.parametrize(
    "pieces",
    [
        ['{"x":"\\\\frac{a}', "{b}", '"}'],
        ['{"x":"}', '{"}'],
        ['{"x":"\\"}', '{"}'],
        ['{"x":"\\', "", '"}', '{"}'],
        ['{"x":[{"y":1},', '{"y":2}', "]}"],
    ],
)
def test_braces_inside_arguments_neither_end_a_call_nor_hide_its_end(pieces):
    entries = [entry(piece, "f") | {"id": "a"} for piece in (*pieces, Y)]
    assert read_whole(*chunks(*entries), DONE).calls == [("a", "f", "".join(pieces)), ("a", "f", Y)]
