"""Real streams of many providers, against their expected results."""

import json
import random
import re

import msgspec
import pytest

from midstream import StreamFailed, StreamTruncated, llm, sse
from tests.llm.streams import assert_deltas_add_up, cut, read_chunks
from tests.support.environment import shared, shared_names

END_MARKERS = {
    "chat": rb'"finish_reason": ?"[a-z]|\[DONE\]|"error": ?\{',
    "responses": rb'"type": ?"(error|response\.(completed|incomplete|failed))"',
    "anthropic": rb'"type": ?"message_(delta|stop)"',
    # A finish reason beside code that is yet to run is not the end.
    "gemini": rb'(?m)^(?!.*"executableCode").*("finishReason"|"blockReason")',
}
each_recording = pytest.mark.parametrize(
    "name",
    [name for dialect in END_MARKERS for name in shared_names(f"recordings/{dialect}/*.sse")],
)


def split_frames(data):
    return re.split(rb"(?<=\n\n)|(?<=\r\n\r\n)", data)


@each_recording
def test_a_recording_gives_its_expected_result(name):
    path = shared(name)
    expected = json.loads(path.with_suffix(".json").read_bytes())
    outcome = read_chunks([path.read_bytes()])
    message, metadata = outcome.message, outcome.message.metadata
    usage = {"input": metadata.input_tokens, "output": metadata.output_tokens}
    del expected["events"]

    assert expected == {
        "text": message.text,
        "reasoning": message.reasoning,
        "refusal": message.refusal,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ],
        "finish": metadata.provider_stop_reason,
        "usage": None if metadata.input_tokens is None else usage,
        "error": message.error,
        "ending": {type(None): "complete", StreamFailed: "failed"}[type(outcome.error)],
    }
    assert outcome.dialect == path.parent.name
    assert_deltas_add_up(outcome)
    if outcome.error is None:
        endings = outcome.of(llm.ResponseCompleted | llm.ResponseIncomplete)
        assert endings == [outcome.events[-1]]
        assert endings[0].metadata == metadata


@each_recording
def test_the_result_does_not_depend_on_cuts_or_on_naming_the_dialect(name):
    data = shared(name).read_bytes()
    expected = read_chunks([data]).comparable()
    for chunks in (split_frames(data), cut(data, 1 + len(data) // 3000), cut(data, 1400)):
        assert read_chunks(chunks).comparable() == expected
    assert read_chunks([data], dialect=shared(name).parent.name).comparable() == expected


@each_recording
def test_a_recording_reads_the_same_as_a_midstream_server_sends_it(name):
    data = shared(name).read_bytes()
    expected = read_chunks([data])
    if expected.error is None:
        chunks = []
        for seq, event in enumerate(sse.decode([data.lstrip()])):
            chunks.append(sse.encode(event.data, event=event.event, id=f"ms_0:{seq}"))
            chunks += [b": keep-alive\n"] * (seq % 5 == 0)
        assert read_chunks([*chunks, b": end\n"]).comparable() == expected.comparable()
    else:
        assert read_chunks([data, b": end\n"]).messages == expected.messages


@each_recording
def test_a_prefix_without_the_end_marker_is_truncated(name):
    path = shared(name)
    data = path.read_bytes()
    marker = re.search(END_MARKERS[path.parent.name], data).end()
    line_end = len(data[:marker] + data[marker:].partition(b"\n")[0].rstrip())
    boundaries = [match.end() for match in re.finditer(rb"\n\r?\n", data[:marker])]
    choose = random.Random(name)
    whole = read_chunks([data]).message
    for end in {0, marker - 1, line_end - 1, *choose.choices(range(line_end), k=15)}:
        outcome = read_chunks([data[:end]])
        assert type(outcome.error) is StreamTruncated, end
        assert all(whole.text.startswith(m.text) for m in outcome.messages if m.choice == 0)
    # Each is read from the start, so a long stream gives only its two ends and a sample.
    some = choose.sample(boundaries, min(20, len(boundaries)))
    for end in {*boundaries[:40], *some, *boundaries[-20:]}:
        reader = llm.Reader()
        reader.push(data[:end])
        with pytest.raises(StreamTruncated):
            reader.finish()


@each_recording
def test_signatures_and_encrypted_reasoning_are_carried_over_in_order(name):
    data = shared(name).read_bytes()
    if "responses" in name:
        data = b"".join(frame for frame in split_frames(data) if b"output_item.done" in frame)
    sealed = rb'"(?:signature|thoughtSignature|encrypted_content)": ?"([^"\\]+)"'
    carried = [piece.data for piece in read_chunks([shared(name).read_bytes()]).message.carry_over]
    assert re.findall(sealed, msgspec.json.encode(carried)) == re.findall(sealed, data)
