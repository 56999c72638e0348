"""Seeded property tests: damaged payloads, and the fast paths against the general ones."""

import json
import random
import re
from contextlib import suppress
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from midstream import MidstreamError, llm, sse
from midstream.llm import _chat
from tests.llm.streams import DIALECTS, DONE, answer, chat, frame, read_chunks
from tests.support.environment import shared

DEEP = "[" * 5000 + "]" * 5000
NEARLY_TOO_DEEP = ['{"a":' * depth + "1" + "}" * depth for depth in range(900, 1000, 20)]
ODD_VALUES = [None, True, 0, -1, 2**70, 1.5, float("nan"), "", "x", "\ud83d", [], [None], [[]], {}]
ODD_VALUES += [{"text": 1}, [{}], "<deep>"]


def places(value):
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate(data, choose):
    value = json.loads(data)
    holder, key = choose.choice(list(places(value)))
    if choose.random() < 0.2:
        del holder[key]
    else:
        holder[key] = choose.choice(ODD_VALUES)
    return json.dumps(value).replace('"<deep>"', choose.choice([DEEP, *NEARLY_TOO_DEEP]))


def check_damaged(payloads, choose):
    payloads = list(payloads)
    for index in choose.sample(range(len(payloads)), min(2, len(payloads))):
        payloads[index] = mutate(payloads[index], choose)
        llm.parse_responses_event(payloads[index])
        with suppress(MidstreamError):
            llm.parse_chat_line(payloads[index])
    outcome = read_chunks([*map(sse.encode, payloads), DONE])
    assert (
        outcome.joined(llm.OutputTextDelta, choice=outcome.message.choice) == outcome.message.text
    )
    msgspec.json.encode(outcome.events)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_damaged_payloads_raise_only_midstream_errors(dialect):
    choose = random.Random(dialect)
    for _ in range(500):
        check_damaged(map(json.dumps, answer(dialect, "a", "b")), choose)


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "gemini"])
def test_damaged_real_payloads_raise_only_midstream_errors(dialect):
    choose = random.Random(dialect)
    for path in sorted(shared(f"recordings/{dialect}").glob("*.sse")):
        payloads = [e.data for e in sse.decode([path.read_bytes()]) if e.data != "[DONE]"]
        for _ in range(25):
            kept = sorted(choose.sample(range(len(payloads)), min(8, len(payloads))))
            check_damaged([payloads[index] for index in kept], choose)


LINES = [
    *(frame(chat(content=text)).rstrip() for text in ("a", "data: b")),
    *(b"data: [DONE]", b"data:", b"data: ", b"data: {", b'data: "choices": []}', b"data: x"),
    *(
        b"id: 1",
        b"id:1",
        b"event:a",
        b"id: data: {}",
        b"if",
        b"event: a",
        b"event: error",
        b"event:error",
        b"event: errors",
    ),
    *(b"error: no", b": hi", b"retry: 1", b""),
]
CHUNKS = st.builds(
    lambda lines, newline, end: newline.join(lines) + end,
    st.lists(st.sampled_from(LINES), min_size=1, max_size=3),
    st.sampled_from([b"\n", b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"\n\n", b"\n\n", b"\n\n", b"\r\n\r\n", b"\r\n\n", b"\n", b""]),
)


@given(st.lists(CHUNKS, max_size=5))
def test_plain_frames_read_as_the_general_parser_reads_them(chunks):
    chunks = [frame(chat(role="assistant")), *chunks]
    fast = read_chunks(chunks)
    # A retry line means nothing to the reader, but a frame that has one is not plain.
    general = read_chunks([re.sub(rb"(?<![^\r\n])data:", b"retry: 1\ndata:", b"".join(chunks))])
    assert fast.comparable() == general.comparable()


TEXT = st.sampled_from([None, "", "a", "é", "\ud83d", "\ude42"])
CALLS = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({}, optional={"name": TEXT, "arguments": TEXT})},
    optional={"index": st.integers(0, 1), "id": TEXT, "custom": st.none()},
)
DETAILS = st.fixed_dictionaries({"type": st.just("t")}, optional={"text": TEXT, "signature": TEXT})
DELTAS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["content", "reasoning", "reasoning_content", "refusal", "role"], TEXT),
        "tool_calls": st.lists(CALLS, max_size=2),
        "reasoning_details": st.lists(DETAILS, max_size=2),
    },
)
CHAT_CHUNKS = st.builds(
    lambda delta, index, count: chat(index=index, **delta) | {"usage": {"prompt_tokens": count}},
    DELTAS,
    st.integers(0, 1),
    st.none() | st.integers(0, 9),
)


@given(st.lists(CHAT_CHUNKS, max_size=6))
def test_plain_chat_chunks_read_as_any_other(payloads):
    chunks = [*map(frame, [chat(role="assistant"), *payloads]), DONE]
    fast = read_chunks(chunks)
    with patch.object(_chat, "decode_chat_chunk", side_effect=msgspec.DecodeError):
        assert read_chunks(chunks).comparable() == fast.comparable()
