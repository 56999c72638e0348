import asyncio
import re
import time
from dataclasses import dataclass

import pytest

from midstream import InvalidEventId, InvalidField, InvalidUtf8, StreamExists, UnknownStream
from midstream.hub import Hub
from midstream.sse import Event
from tests.hub.support import collect, items, numbers, write
from tests.support.waiting import eventually


@dataclass
class Token:
    text: str


async def test_events_get_rising_ids_and_keep_their_names_and_data(hub):
    source = items("a\nb", {"é": 1}, Token("x"), b"raw", Event("d", "named", "own-id"), "")
    stream_id = await hub.start(source)

    assert re.fullmatch("ms_[0-9a-f]{32}", stream_id)
    assert [event async for event in hub.events(stream_id)] == [
        Event("a\nb", None, f"{stream_id}:0"),
        Event('{"é":1}', None, f"{stream_id}:1"),
        Event('{"text":"x"}', None, f"{stream_id}:2"),
        Event("raw", None, f"{stream_id}:3"),
        Event("d", "named", f"{stream_id}:4"),
        Event("", None, f"{stream_id}:5"),
    ]


async def test_a_writer_takes_payloads_names_and_events(hub):
    async with hub.writer("job") as writer:
        await writer.send("one", event="first")
        await writer.send(Event("two", "second"))

    assert [event async for event in hub.events("job")] == [
        Event("one", "first", "job:0"),
        Event("two", "second", "job:1"),
    ]


async def test_reading_begins_after_any_seq(hub):
    values = ["a\n\nb", "\n", "id: x", "", "last"]
    stream_id = await write(hub, values)

    for after in range(-1, len(values)):
        assert await collect(hub.events(stream_id, after)) == (values[after + 1 :], None)


@pytest.mark.parametrize("after", [2, 10**30, -2])
async def test_a_position_outside_the_log_is_refused(hub, after):
    stream_id = await write(hub, numbers(2))

    with pytest.raises(InvalidEventId):
        await anext(hub.events(stream_id, after))


async def test_a_position_that_is_no_integer_is_refused_and_spoils_no_status(hub):
    stream_id = await write(hub, ["a", "b", "c"])

    with pytest.raises(TypeError, match="integer"):
        await anext(hub.events(stream_id, after=1.0))

    assert (await hub.status(stream_id)).resumes == ()


async def test_a_position_that_a_running_stream_has_not_reached_is_waited_for(hub):
    async def both_are_reading():
        return (await hub.status("s")).readers == 2

    async with hub.writer("s") as writer:
        reached, beyond = (asyncio.create_task(collect(hub.events("s", n))) for n in (1, 3))
        await eventually(both_are_reading)
        for value in numbers(3):
            await writer.send(value)

    assert await reached == (["2"], None)
    assert isinstance((await beyond)[1], InvalidEventId)


async def test_readers_that_join_at_any_moment_get_everything_once(hub):
    values = [f"{n} {'é' * 200}" for n in range(3000)]
    readers = []
    async with hub.writer() as writer:
        for n, value in enumerate(values):
            await writer.send(value)
            if n % 7 == 0:
                await asyncio.sleep(0)
            if n % 300 == 0:
                readers.append(asyncio.create_task(collect(hub.events(writer.stream_id))))

    assert await asyncio.gather(*readers) == [(values, None)] * 10


async def test_a_live_reader_gets_each_event_without_waiting_for_the_next(hub):
    async with hub.writer() as writer:
        events = hub.events(writer.stream_id)
        for value in numbers(5):
            await writer.send(value)
            assert (await anext(events)).data == value
        await events.aclose()


async def test_a_reader_that_pauses_delays_nobody_and_misses_nothing(hub):
    values = [f"{n} {'x' * 1000}" for n in range(2000)]
    async with hub.writer() as writer:
        await writer.send("first")
        slow = hub.events(writer.stream_id)
        await anext(slow)
        quick = asyncio.create_task(collect(hub.events(writer.stream_id, 0)))
        for value in values:
            await writer.send(value)

    assert await quick == (values, None)
    assert await collect(slow) == (values, None)


async def test_a_source_that_blocks_the_loop_is_still_read_live():
    seen = []

    async def blocking():
        for _ in range(500):
            if seen:
                return
            time.sleep(0.01)
            yield "tick"
        yield "never read"

    async with Hub() as hub:
        async for event in hub.events(await hub.start(blocking())):
            seen.append(event.data)

    assert set(seen) == {"tick"}


async def test_an_id_in_use_is_refused_while_running_and_after(hub):
    async with hub.writer("taken") as writer:
        await writer.send("mine")
        with pytest.raises(StreamExists):
            await write(hub, ["theirs"], "taken")
    with pytest.raises(StreamExists):
        await hub.start(items("theirs"), stream_id="taken")

    assert await collect(hub.events("taken")) == (["mine"], None)


async def test_one_of_many_racing_writers_gets_the_id(hub):
    results = await asyncio.gather(
        *(write(hub, [value], "prize") for value in numbers(10)), return_exceptions=True
    )

    assert sum(isinstance(result, StreamExists) for result in results) == 9
    assert await collect(hub.events("prize")) == ([str(results.index("prize"))], None)


@pytest.mark.parametrize("stream_id", ["a:b:1", "100%b {x} '; --", "ünï 😀", "*", "}"])
async def test_a_stream_id_is_only_text(hub, stream_id):
    await write(hub, ["x"], stream_id)

    assert [event.id async for event in hub.events(stream_id)] == [f"{stream_id}:0"]


@pytest.mark.parametrize("stream_id", ["", "a\nb", "a\rb", "a\0b", "\ud800", "x" * 513])
async def test_an_id_that_cannot_go_in_a_frame_is_refused(hub, stream_id):
    with pytest.raises(InvalidField):
        await write(hub, [], stream_id)
    with pytest.raises(UnknownStream):
        await hub.status(stream_id)


async def test_a_bad_event_is_refused_without_using_a_seq(hub):
    async with hub.writer("job") as writer:
        with pytest.raises(InvalidField):
            await writer.send("x", event="a\nb")
        with pytest.raises(InvalidUtf8):
            await writer.send(b"\xff")
        await writer.send("good")

    assert [event.id async for event in hub.events("job")] == ["job:0"]


async def test_a_source_must_be_async():
    with pytest.raises(TypeError, match="async iterable"):
        await Hub().start(["a"])
