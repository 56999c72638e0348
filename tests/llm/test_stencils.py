"""A delta that is read by comparing it with the one before gives what parsing it gives."""

import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from midstream import llm
from midstream.llm.checking import AnswerCheck
from midstream.sse.framing import Framer
from tests.formats.streams import take
from tests.llm.streams import (
    DONE,
    RESPONSE_START,
    block_delta,
    block_start,
    body,
    chat,
    frame,
    message_ending,
    message_start,
    read_chunks,
    response,
    response_ending,
)
from tests.support.environment import shared


def chat_call(**function):
    return chat(tool_calls=[{"index": 0, "function": function}])


def response_delta(kind):
    return lambda text, n: response(
        kind, sequence_number=n + 1, output_index=0, delta=text, obfuscation="x0" * (n % 3)
    )


def padded(payload, n):
    return frame(payload)[:-3] + b" " * (1 + n % 4) + b"}\n\n"


CALL = {"type": "function_call", "call_id": "c", "name": "f"}
# Each has its dialect, what comes before its deltas, and the nth delta.
SHAPES = {
    "chat text": ("chat", [], lambda text, n: chat(content=text) | {"obfuscation": "a" * n}),
    "chat reasoning": ("chat", [], lambda text, n: chat(content="", reasoning=text)),
    "chat call": ("chat", [chat_call(name="f")], lambda text, n: chat_call(arguments=text)),
    "id first": ("chat", [], lambda text, n: b"id: s:%d\n" % n + frame(chat(content=text))),
    "id last": ("chat", [], lambda text, n: frame(chat(content=text))[:-1] + b"id: %d\n\n" % n),
    "responses text": ("responses", [RESPONSE_START], response_delta("output_text.delta")),
    "responses refusal": ("responses", [RESPONSE_START], response_delta("refusal.delta")),
    "responses call": (
        "responses",
        [RESPONSE_START, response("output_item.added", output_index=0, item=CALL)],
        response_delta("function_call_arguments.delta"),
    ),
    "anthropic text": (
        "anthropic",
        [message_start(), block_start(0, type="text", text="")],
        lambda text, n: padded(block_delta(0, "text", text=text), n),
    ),
    "anthropic thinking": (
        "anthropic",
        [message_start(), block_start(0, type="thinking", thinking="")],
        lambda text, n: block_delta(0, "thinking", thinking=text),
    ),
    "anthropic call": (
        "anthropic",
        [message_start(), block_start(0, type="tool_use", id="c", name="f")],
        lambda text, n: block_delta(0, "input_json", partial_json=text),
    ),
}
ENDINGS = {
    "chat": body(chat("stop"), DONE),
    "responses": body(response_ending()),
    "anthropic": body(*message_ending()),
}
each_shape = pytest.mark.parametrize("shape", SHAPES)


def frames_of(shape, texts):
    """The frames of `texts`, after so many others that a stencil has been cut."""
    _, opening, delta = SHAPES[shape]
    texts = ["{", *" " * 11, *texts]
    return [frame(each) for each in [*opening, *(delta(text, n) for n, text in enumerate(texts))]]


def parsed(frames):
    """A retry line means nothing to a reader, but no stencil is cut from a frame that has one."""
    return [b"retry: 1\n" + each for each in frames]


def uses(dialect, frames):
    check, count = AnswerCheck(dialect), 0
    for each in Framer().push(b"".join(frames)):
        stencil = check.stencil
        check.see(each)
        count += stencil is not None and check.stencil is stencil
    return count


@each_shape
def test_deltas_as_providers_write_them_are_not_parsed(shape):
    texts = ["a", '"', "é", "\\", "\n", "🙂"] * 5
    assert uses(SHAPES[shape][0], frames_of(shape, texts)) >= len(texts)


TEXTS = st.text() | st.sampled_from(["", "{", "}", '"', "\\", "\ud83d", "\ude42", "x" * 2000])


@given(st.sampled_from(list(SHAPES)), st.lists(TEXTS, max_size=12), st.booleans())
def test_any_texts(shape, texts, is_escaped):
    frames = [*frames_of(shape, texts), ENDINGS[SHAPES[shape][0]]]
    if not is_escaped:
        frames = [each.replace(json.dumps("é")[1:-1].encode(), "é".encode()) for each in frames]
    assert read_chunks(frames).comparable() == read_chunks(parsed(frames)).comparable()


def damaged(whole):
    for at in range(len(whole) - 2):
        for byte in (b"", b'"', b"\\", b"0", b"\n", b"\xff"):
            yield whole[:at] + byte + whole[at + 1 :]


@each_shape
def test_a_frame_with_any_byte_changed(shape):
    *before, last, after = frames_of(shape, ["é x", "y"])
    ending = ENDINGS[SHAPES[shape][0]]
    for changed in damaged(last):
        compared = [*before, changed, after, ending]
        expected = [*parsed(before), changed, *parsed([after]), ending]
        assert read_chunks(compared).comparable() == read_chunks(expected).comparable(), changed


@each_shape
def test_the_ending_check_judges_a_changed_frame_as_any_other(shape):
    *before, last = frames_of(shape, ['"a":1}'])
    ending = ENDINGS[SHAPES[shape][0]]
    for changed in list(damaged(last))[::5]:
        verdicts = []
        for opening in (before, parsed(before)):
            intake, kept = take([*opening, changed, ending])
            verdicts.append((intake.fault, intake.judge.flaw(), kept[len(before) :]))
        assert verdicts[0] == verdicts[1], changed


@pytest.mark.parametrize(
    "delta",
    [
        rb'{"\u0063ontent":"same","role":{"text":"%b"}}',
        rb'{"content":"same","role":{"text":"%b"}}',
        rb'{"content":"%b","content":"same"}',
    ],
)
def test_no_other_member_is_taken_for_the_text(delta):
    template = b'data: {"choices":[{"delta":' + delta + b"}]}\n\n"
    frames = [template % text for text in [b"same"] * 19 + [b"other"]]
    assert read_chunks(frames).message.text == "same" * 20


def test_a_stream_whose_frames_never_fit_seldom_has_a_stencil_cut():
    check, stencils = AnswerCheck("chat"), set()
    for n in range(1000):
        check.see(frame(chat(content="a") | {"created": n}).rstrip())
        stencils.add(check.stencil)
    assert 1 < len(stencils) < 12


@each_shape
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_reader_has_a_stencil_of_its_own(shape, duplicate):
    *before, last = frames_of(shape, "ab")
    reader = llm.Reader()
    reader.push(b"".join(before))
    twin = duplicate(reader)
    twin.push(last)
    assert reader.message == read_chunks(before).message
    assert twin.message == read_chunks([*before, last]).message


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_recordings(dialect):
    used = 0
    for path in sorted(shared(f"recordings/{dialect}").glob("*.sse")):
        frames = [each + b"\n\n" for each in Framer().push(path.read_bytes())]
        if all(b"data:" in each for each in frames):
            used += uses(dialect, frames)
            expected = read_chunks(parsed(frames)).comparable()
            assert read_chunks(frames).comparable() == expected, path.name
    assert used > 100
