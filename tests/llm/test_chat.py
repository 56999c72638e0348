import pytest

from midstream import InvalidPayload, StreamFailed, StreamTruncated, llm
from tests.llm.streams import DONE, chat, read, read_whole

START = chat(role="assistant", content="")
USAGE = {"prompt_tokens": 5, "completion_tokens": 2}


def tokens(outcome):
    metadata = outcome.message.metadata
    return metadata.input_tokens, metadata.output_tokens


def test_an_ordinary_answer():
    usage = USAGE | {
        "prompt_tokens_details": {"cached_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    last = {"id": "c1", "choices": [], "usage": usage}
    outcome = read_whole(START, chat(content="Hi"), chat(content="!"), chat("stop"), last, DONE)
    assert outcome.events == [
        llm.ResponseCreated("c1"),
        llm.OutputTextDelta("Hi"),
        llm.OutputTextDelta("!"),
        llm.ResponseCompleted(llm.InferenceMetadata("c1", "m", "stop", "stop", 5, 2, 3, 1)),
    ]
    assert outcome.message.usage == usage


@pytest.mark.parametrize(
    "odd",
    [
        {"choices": [{"index": 0, "delta": None}]},
        {"choices": [{"index": 0}]},
        {
            "choices": [
                {"index": None, "delta": {"content": None, "role": None, "tool_calls": None}}
            ]
        },
        {"choices": [{"index": "0", "delta": {}, "finish_reason": ""}]},
        {"choices": [None]},
        {"choices": None},
        {"choices": []},
        {},
        {"choices": [], "usage": {"prompt_tokens": None, "completion_tokens": None}},
        {"choices": [], "usage": "none", "id": 7, "created": "now", "object": None, "error": None},
        {"choices": [], "error": {}},
        b'data: {"choices": [{"delta": {}, "logprobs": {"content": [-Infinity, NaN]}}]}\n\n',
        b"data:\n\n",
        b"data: \n\n",
        b"data:  \n\n",
        b": PROCESSING\n\n",
        b"event: ping\ndata: 2027-01-02 10:00\n\n",
    ],
    ids=str,
)
def test_null_missing_and_odd_members_change_nothing(odd):
    outcome = read_whole(START, chat(content="a"), odd, chat(content="b"), chat("stop"), DONE)
    assert outcome.message.text == "ab"
    assert outcome.message.metadata == llm.InferenceMetadata("c1", "m", "stop", "stop")


def test_chunks_need_no_object_id_or_index():
    outcome = read_whole({"choices": [{"delta": {"content": "a"}}]}, DONE)
    assert (outcome.dialect, outcome.message.text) == ("chat", "a")
    assert outcome.events[0] == llm.ResponseCreated("")


def test_an_opening_chunk_without_id_or_choices_does_not_name_the_answer():
    opening = {"id": "", "model": "", "choices": [], "prompt_filter_results": [{"index": 0}]}
    outcome = read_whole(opening, START, chat("stop"))
    assert outcome.of(llm.ResponseCreated) == [llm.ResponseCreated("c1")]
    assert outcome.raw == [opening]


def test_content_as_a_list():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    image = chat(content=[{"type": "image_url", "image_url": "u"}, "4"])
    parts = [thinking, {"type": "text", "text": "1"}, {"type": "refusal", "refusal": "No"}]
    outcome = read_whole(chat(content=parts), image, chat("stop", content="4"))
    message = outcome.message
    assert (message.reasoning, message.text, message.refusal) == ("Hm", "144", "No")
    assert image in outcome.raw


@pytest.mark.parametrize(
    "broken", [chat(content=True), {"choices": "a"}, {"choices": [{"delta": "a"}]}], ids=str
)
def test_text_of_the_wrong_type_is_an_error_and_not_skipped(broken):
    outcome = read(START, chat(content="a"), broken, chat("stop"))
    assert type(outcome.error) is InvalidPayload
    assert outcome.message.text == "a"


@pytest.mark.parametrize(
    "chunks",
    [
        [chat(content="a"), chat("stop") | {"usage": USAGE}],
        [
            chat(content="a") | {"usage": {"prompt_tokens": 5, "completion_tokens": 1}},
            chat(content="b") | {"usage": USAGE},
            chat("stop"),
        ],
        [chat("stop"), {"choices": [], "usage": USAGE}, {"choices": [], "usage": None}],
        [chat("stop") | {"usage": USAGE}, {"usage": {"prompt_tokens": None}}],
        [chat("stop") | {"x_groq": {"usage": USAGE}}],
        [{"choices": [{"delta": {}, "finish_reason": "stop", "usage": USAGE}]}],
        [chat("stop") | {"usage": {"prompt_tokens": 5.0, "completion_tokens": "2"}}],
    ],
    ids=["finish", "every", "then null", "then null counts", "x_groq", "in choice", "not ints"],
)
def test_usage_wherever_it_comes(chunks):
    outcome = read_whole(START, *chunks, DONE)
    assert tokens(outcome) == (5, 2)
    assert outcome.events[-1].metadata.output_tokens == 2


def test_a_count_that_is_not_sent_is_none():
    assert tokens(read_whole(chat("stop") | {"usage": {"prompt_tokens": 0}})) == (0, None)


def test_reasoning_under_several_names_counts_once():
    def details(text):
        return [{"type": "reasoning.text", "index": 0, "text": text}]

    outcome = read_whole(
        chat(reasoning_content="a", reasoning="a", reasoning_details=details("a")),
        chat(reasoning_content="", reasoning="b", reasoning_details=details("b")),
        chat(reasoning=None, reasoning_details=details("c")),
        chat(reasoning_details=[{"type": "reasoning.summary", "summary": "d"}]),
        chat(reasoning={"text": "e"}),
        chat("stop"),
    )
    assert outcome.message.reasoning == "abcde"


def test_reasoning_details_are_merged_to_be_sent_back():
    text = {"type": "reasoning.text", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "XY"]
    outcome = read_whole(
        chat(reasoning_details=[text | {"text": "a", "signature": ""}]),
        chat(reasoning_details=[text | {"text": "b"}]),
        chat(reasoning_details=[text | {"signature": "S"}]),
        chat(reasoning_details=[text | {"text": "c"}]),
        chat(reasoning_details=sealed),
        chat("stop", reasoning_opaque="Z"),
    )
    assert [piece.data for piece in outcome.message.carry_over] == [
        text | {"text": "ab", "signature": "S"},
        text | {"text": "c"},
        *sealed,
        {"reasoning_opaque": "Z"},
    ]


def test_a_refusal():
    outcome = read_whole(START, chat(refusal="I can"), chat(refusal="not."), chat("stop"))
    assert (outcome.message.refusal, outcome.message.text) == ("I cannot.", "")


def test_several_choices_are_kept_apart_and_all_must_finish():
    chunks = [
        chat(index=1, content="B"),
        chat(content="A"),
        chat("stop"),
        chat(index=1, content="b"),
    ]
    assert type(read(*chunks).error) is StreamTruncated
    messages = read_whole(*chunks, chat("length", index=1)).messages
    assert [(m.choice, m.text, m.metadata.stop_reason) for m in messages] == [
        (0, "A", "stop"),
        (1, "Bb", "length"),
    ]


def test_done_is_enough_without_a_finish_reason():
    outcome = read_whole(chat(content="a"), DONE)
    assert outcome.events[-1] == llm.ResponseCompleted(llm.InferenceMetadata("c1", "m"))


def test_a_finish_reason_is_enough_without_done_unless_a_frame_was_cut_after_it():
    assert read_whole(chat("stop", content="a")).message.text == "a"
    for rest in (b'data: {"choices": [], "usa', b"data: [DO", b"da", b"id: 5\n"):
        assert type(read(chat("stop", content="a"), rest).error) is StreamTruncated


@pytest.mark.parametrize(
    ("finish", "reason", "ending"),
    [
        ("stop", "stop", llm.ResponseCompleted),
        ("eos", "stop", llm.ResponseCompleted),
        ("tool_calls", "tool_use", llm.ResponseCompleted),
        ("something_new", "other", llm.ResponseCompleted),
        ("length", "length", llm.ResponseIncomplete),
        ("content_filter", "content_filter", llm.ResponseIncomplete),
        ("insufficient_system_resource", "error", llm.ResponseIncomplete),
    ],
)
def test_stop_reasons(finish, reason, ending):
    last = read_whole(START, chat(finish), DONE).events[-1]
    assert last == ending(llm.InferenceMetadata("c1", "m", llm.StopReason(reason), finish))


def test_null_spelled_as_a_string_is_no_finish_reason():
    assert type(read(chat("null", content="a")).error) is StreamTruncated


def test_an_error_inside_a_choice_fails_the_stream():
    failing = {"choices": [{"delta": {"content": "b"}, "error": {"message": "overloaded"}}]}
    outcome = read(chat(content="a"), failing, DONE)
    assert (str(outcome.error), outcome.message.text) == ("overloaded", "ab")
    assert type(read(chat(content="a"), chat("error"), DONE).error) is StreamFailed


def test_the_rest_of_a_chunk_with_an_error_counts():
    failing = chat(content="b") | {"error": {"message": "limit"}, "usage": USAGE}
    outcome = read(chat(content="a"), failing, DONE)
    assert (outcome.message.text, outcome.message.error, tokens(outcome)) == ("ab", "limit", (5, 2))


def test_a_whole_message_is_read_only_if_no_delta_came():
    last = {"choices": [{"message": {"content": "ab"}, "finish_reason": "stop"}]}
    assert read_whole(last).message.text == "ab"
    assert read_whole(chat(content="a"), chat(content="b"), last).message.text == "ab"


def as_message(text, finish=None):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish}]}


def test_messages_that_each_hold_all_the_text_so_far():
    outcome = read_whole(as_message("a"), as_message("ab"), as_message("abc", "stop"), DONE)
    assert outcome.message.text == "abc"


@pytest.mark.parametrize(
    "rest", [[as_message("b", "stop")], [as_message("b"), DONE], [chat("stop"), DONE]]
)
def test_pieces_that_come_as_messages_are_not_lost_in_silence(rest):
    error = read(as_message("a"), *rest).error
    assert type(error) is InvalidPayload
    assert "as a 'message', not as a 'delta'" in str(error)


def test_an_end_mark_does_not_make_a_skipped_message_an_empty_answer():
    assert type(read(as_message("a"), DONE).error) is StreamTruncated


def test_an_error_msg_beside_plain_text_fails_the_stream():
    outcome = read(chat(content="a"), chat(content="b") | {"error_msg": "limit"}, DONE)
    assert (str(outcome.error), outcome.message.text) == ("limit", "ab")


def test_the_text_of_a_legacy_completion():
    chunks = [{"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "stop"}]}]
    assert read_whole(*chunks).message.text == "ab"


@pytest.mark.parametrize(
    "chunk",
    [
        chat(content="a", annotations=[{"type": "url_citation"}]),
        chat(content="a", something_new={"x": 1}),
        chat(content="a") | {"citations": ["https://example.com"]},
        {"choices": [{"delta": {"content": "a"}, "logprobs": {"content": [{"token": "a"}]}}]},
    ],
    ids=["annotations", "new member", "citations", "logprobs"],
)
def test_what_is_not_modelled_is_passed_on_beside_the_text(chunk):
    outcome = read_whole(START, chunk, chat("stop"))
    assert (outcome.message.text, outcome.raw) == ("a", [chunk])


def test_a_plain_first_delta_gives_only_its_text():
    opening, delta = START | {"provider": "P"}, chat(content="a") | {"provider": "P", "model": "n"}
    outcome = read_whole(opening, delta, chat("stop"))
    assert (outcome.message.text, outcome.raw) == ("a", [opening])


def test_citations_that_stay_the_same_are_passed_on_once():
    chunk = chat(content="a") | {"citations": ["https://example.com"]}
    outcome = read_whole(chunk, chunk, chunk, chat("stop"))
    assert (outcome.message.text, outcome.raw) == ("aaa", [chunk])


@pytest.mark.parametrize("last", [chat(content="b"), chat("stop", content="b")])
def test_an_error_in_the_groq_extension_fails_the_stream(last):
    outcome = read(START, chat(content="a"), last | {"x_groq": {"error": "over_capacity"}}, DONE)
    assert (type(outcome.error), str(outcome.error)) == (StreamFailed, "over_capacity")
    assert outcome.message.text == "ab"


def test_usage_in_an_unusual_place_counts_on_a_chunk_of_text_too():
    in_choice = chat(content="a")
    in_choice["choices"][0]["usage"] = USAGE
    for chunk in (in_choice, chat(content="a") | {"x_groq": {"usage": USAGE}}):
        assert tokens(read_whole(START, chunk, chat("stop"))) == (5, 2)


@pytest.mark.parametrize("dialect", [None, "chat"])
@pytest.mark.parametrize("mark", [{"response": ""}, {"object": "thread.run"}])
def test_another_format_with_the_same_usage_is_not_an_empty_answer(dialect, mark):
    error = read({"response": "Hello"}, mark | {"usage": USAGE}, DONE, dialect=dialect).error
    assert type(error) is StreamTruncated
    assert "Hello" in str(error)


def test_usage_without_choices_counts_first_or_last():
    assert tokens(read_whole({"usage": USAGE}, START, DONE)) == (5, 2)
    assert tokens(read_whole(START, {"usage": USAGE, "cost": 1}, DONE)) == (5, 2)
