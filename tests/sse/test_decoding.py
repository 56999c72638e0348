import pytest

from midstream import EventTooLarge, InvalidUtf8
from midstream.sse import Decoder, Event, FrameDecoder, adecode, decode
from midstream.sse.fields import Fields, parse_frame
from midstream.sse.framing import Framer
from tests.sse.model import cut_every


@pytest.fixture(params=["decode", "adecode"])
def read_into(request):
    """Append the events of some chunks to a list, through either iterator."""

    async def read_sync(events, chunks, **options):
        events.extend(decode(chunks, **options))

    async def read_async(events, chunks, **options):
        async def source():
            for chunk in chunks:
                yield chunk

        async for event in adecode(source(), **options):
            events.append(event)

    return read_sync if request.param == "decode" else read_async


def test_an_event_is_an_immutable_value():
    event = Event("hello", "greeting", "1")
    assert {event} == {Event(data="hello", event="greeting", id="1")}
    with pytest.raises(AttributeError):
        event.data = "changed"
    match event:
        case Event(data, "greeting", id=id):
            assert (data, id) == ("hello", "1")
        case _:
            pytest.fail("no match")


def test_an_event_has_only_its_own_fields_and_the_decoder_keeps_the_state():
    decoder = Decoder()
    assert (decoder.last_event_id, decoder.retry) == ("", None)
    events = decoder.push(b"id: 1\nevent: a\nretry: 50\ndata: x\n\ndata: y\n\n")
    assert events == [Event("x", "a", "1"), Event("y")]
    assert (decoder.last_event_id, decoder.retry) == ("1", 50)


def test_a_block_without_data_is_no_event_but_moves_the_id():
    decoder = Decoder()
    assert decoder.push(b"id: 1\n\n: ping\n\nevent: a\n\n") == []
    assert decoder.last_event_id == "1"


def test_an_unfinished_block_sets_retry_but_not_the_id():
    decoder = Decoder()
    decoder.push(b"id: 1\nretry: 50\nretry: 6")
    assert (decoder.last_event_id, decoder.retry) == ("", 50)


@pytest.mark.parametrize("value", ["-1", "+1", "1.5", "1_0", " 1", "1 ", "", "²", "٣", "9" * 5000])
def test_a_retry_that_is_not_a_plain_number_is_ignored(value):
    decoder = Decoder()
    assert decoder.push(f"retry: 7\n\nretry: {value}\ndata: x\n\n".encode()) == [Event("x")]
    assert decoder.retry == 7


def test_retry_may_have_any_number_of_leading_zeros():
    assert parse_frame(b"retry: " + b"0" * 5000 + b"12").retry == 12


def test_an_error_line_is_parsed_but_makes_no_event():
    assert parse_frame(b"error: {}") == Fields(error=b"{}")
    assert Decoder().push(b"error: {}\n\n") == []


def test_a_closing_cr_delivers_the_event_at_once():
    decoder = Decoder()
    assert decoder.push(b"data: a\r\n\r") == [Event("a")]
    assert decoder.push(b"\ndata: b\r") == []
    assert decoder.push(b"") == []
    assert decoder.push(b"\ndata: c\r\r") == [Event("b\nc")]


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r", b"\r\n"])
def test_finish_emits_the_last_event_once(ending):
    decoder = Decoder()
    assert decoder.push(b"data: x" + ending) == []
    assert decoder.finish() == [Event("x")]
    assert decoder.finish() == []


def test_frames_keep_comments_and_wait_for_whole_characters():
    decoder = FrameDecoder()
    assert decoder.push(b": hi\r\ndata: caf\xc3") == []
    assert decoder.push(b"\xa9\r\n\r\n: ping\n\ndata: x") == [": hi\ndata: café", ": ping"]
    assert decoder.finish() == ["data: x"]


def test_the_tail_shows_whether_its_last_line_is_complete():
    framer = Framer()
    for chunk, tail in [(b": end", b": end"), (b"\r", b": end\n"), (b"\n\r\n", b"")]:
        framer.push(chunk)
        assert framer.tail == tail


@pytest.mark.parametrize("view", [lambda buffer: buffer, memoryview])
def test_a_reused_buffer_is_copied(view):
    decoder = Decoder()
    buffer = bytearray(b"data: a")
    assert decoder.push(view(buffer)) == []
    buffer[:] = b"bcdef\n\n"
    assert decoder.push(view(buffer)) == [Event("abcdef")]


@pytest.mark.parametrize("chunk", ["data: x\n\n", 100, None])
def test_a_chunk_that_is_not_bytes_is_named(chunk):
    with pytest.raises(TypeError, match=f"must be bytes, not {type(chunk).__name__}"):
        Decoder().push(chunk)


@pytest.mark.parametrize("options", [{"errors": "ignore"}, {"max_event_bytes": 0}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Decoder(**options)


FAULTS = [(b"data: \xff\n\n", InvalidUtf8), (b"data: " + b"x" * 100, EventTooLarge)]


@pytest.mark.parametrize(("fault", "kind"), FAULTS)
def test_an_error_keeps_what_came_before_and_the_decoder_stays_failed(fault, kind):
    decoder = Decoder(max_event_bytes=50)
    with pytest.raises(kind) as raised:
        decoder.push(b"id: 1\ndata: a\n\nid: 2\n" + fault)
    assert raised.value.events == [Event("a", id="1")]
    for call in (lambda: decoder.push(b"\n\ndata: b\n\n"), decoder.finish):
        with pytest.raises(kind) as again:
            call()
        assert (str(again.value), again.value.events) == (str(raised.value), [])
    assert decoder.last_event_id == "1"


@pytest.mark.parametrize(("fault", "kind"), FAULTS)
async def test_iterators_yield_earlier_events_before_the_error(read_into, fault, kind):
    events = []
    with pytest.raises(kind):
        await read_into(events, [b"data: a\n\n", b"data: b\n\n" + fault], max_event_bytes=50)
    assert events == [Event("a"), Event("b")]


async def test_iterators_finish_after_a_clean_end(read_into):
    events = []
    await read_into(events, [b"data: a\n\nda", b"ta: \xff"], errors="replace")
    assert events == [Event("a"), Event("\ufffd")]


async def test_iterators_drop_the_fragment_after_a_broken_connection(read_into):
    def chunks():
        yield b"data: a\n\ndata: half"
        raise ConnectionResetError

    events = []
    with pytest.raises(ConnectionResetError):
        await read_into(events, chunks())
    assert events == [Event("a")]


def test_the_default_limit_is_64_mib():
    decoder = Decoder()
    mebibyte = b"x" * 2**20
    for _ in range(64):
        decoder.push(mebibyte)
    with pytest.raises(EventTooLarge, match="67108864"):
        decoder.push(b"x")


@pytest.mark.parametrize("size", [13, 2**30])
def test_long_blocks(size):
    stream = b": keep-alive\n" * 50_000 + b"data: a line\n" * 100_000 + b"\n"
    assert list(decode(cut_every(stream, size))) == [Event("\n".join(["a line"] * 100_000))]


@pytest.mark.parametrize(
    ("chunk", "events"),
    [
        (b"event: a\ndata: 2\n\n", [Event("2", "a")]),
        (b"event: a\ndata: \n\n", [Event("", "a")]),
        (b"event: ab\ndata: 2\n\n", [Event("2", "ab")]),
        (b"event: a\ndata: 2\nid: 7\n\n", [Event("2", "a", "7")]),
        (b"event: a\ndata: 2\nevent: b\n\n", [Event("2", "b")]),
        (b"event: a\ndata: 2\n\ndata: 3\n\n", [Event("2", "a"), Event("3")]),
        (b"event: a\ndata: \xff\n\n", [Event("\ufffd", "a")]),
    ],
)
def test_a_chunk_that_begins_as_the_named_event_before_it(chunk, events):
    decoder = Decoder(errors="replace")
    decoder.push(b"event: a\ndata: 1\n\n")

    assert decoder.push(chunk) == events


def test_many_changes_of_shape_in_one_chunk():
    stream = b": a\n\ndata: 1\n\n: b\nevent: c\ndata: 2\n\n\nid: 3\ndata: 3\n\n" * 5000
    assert Decoder().push(stream) == [Event("1"), Event("2", "c"), Event("3", id="3")] * 5000


@pytest.mark.parametrize(("head", "name"), [(b"", None), (b"event: e\n", "e")])
def test_several_data_lines_beside_other_lines_that_look_like_them(head, name):
    endings = [b"data: b\ndata: ", b"data: b\ndata:c", b"date: b", b"data: b\nid: 1"]
    chunk = b"".join(head + b"data: a\n" + ending + b"\n\n" for ending in endings)
    assert Decoder().push(chunk) == [
        Event("a\nb\n", name),
        Event("a\nb\nc", name),
        Event("a", name),
        Event("a\nb", name, "1"),
    ]


def test_after_its_source_raised_an_iterator_never_gives_the_fragment():
    def cut_off():
        yield b"data: a\n\ndata: b"
        raise ConnectionResetError

    events = decode(cut_off())
    assert next(events) == Event("a")
    with pytest.raises(ConnectionResetError):
        next(events)
    assert list(events) == []


def test_a_fault_is_raised_before_another_chunk_is_read():
    chunks = iter([b"data: a\n\ndata: \xff\n\n", b"data: b\n\n"])
    events = decode(chunks)
    assert next(events) == Event("a")
    with pytest.raises(InvalidUtf8):
        next(events)
    assert list(chunks) == [b"data: b\n\n"]
