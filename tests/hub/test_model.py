"""Random programs against a plain model of the log, through two hubs on one store."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from midstream import InvalidEventId, StreamEnded, StreamExists, StreamFailed, UnknownStream
from midstream.hub import Hub
from midstream.sse import Event

IDS = st.sampled_from(["a", "b", "c"])
SIDES = st.integers(0, 1)
LARGE = st.just(40_000).map(lambda size: "é" * size)
PAYLOADS = st.lists(st.sampled_from(["", "x", "two\n\nlines"]) | LARGE, min_size=1, max_size=4)


@dataclass
class Stream:
    stream_id: str
    block: AsyncExitStack
    writer: object
    data: list = field(default_factory=list)
    state: str = "running"
    deleted: bool = False


@dataclass
class Reader:
    stream: Stream
    events: object
    seq: int


class LogMachine(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.runner = asyncio.Runner()
        first = Hub(url)
        self.hubs = [first, first if url == "memory://" else Hub(url)]
        self.streams = {}
        self.writing = []
        self.readers = []

    def run(self, awaitable):
        return self.runner.run(asyncio.wait_for(awaitable, 30))

    @rule(stream_id=IDS, side=SIDES)
    def begin(self, stream_id, side):
        block = AsyncExitStack()
        entering = block.enter_async_context(self.hubs[side].writer(stream_id))
        if stream_id in self.streams:
            with pytest.raises(StreamExists):
                self.run(entering)
        else:
            self.streams[stream_id] = stream = Stream(stream_id, block, self.run(entering))
            self.writing.append(stream)

    @precondition(lambda self: self.writing)
    @rule(choose=st.data(), payloads=PAYLOADS)
    def send(self, choose, payloads):
        stream = choose.draw(st.sampled_from(self.writing))

        async def send():
            for payload in payloads:
                await stream.writer.send(payload)
            await stream.writer.flush()

        if stream.state == "running" and not stream.deleted:
            self.run(send())
            stream.data += payloads
        else:
            with pytest.raises(StreamEnded):
                self.run(send())

    @precondition(lambda self: self.writing)
    @rule(choose=st.data(), fails=st.booleans())
    def leave_block(self, choose, fails):
        stream = self.writing.pop(choose.draw(st.integers(0, len(self.writing) - 1)))
        error = (KeyError, KeyError(), None) if fails else (None, None, None)
        with suppress(*[StreamEnded] * stream.deleted):
            self.run(stream.block.__aexit__(*error))
        if stream.state == "running":
            stream.state = "failed" if fails else "completed"

    @rule(stream_id=IDS, side=SIDES)
    def cancel(self, stream_id, side):
        cancelling = self.hubs[side].cancel(stream_id)
        if (stream := self.streams.get(stream_id)) is None:
            with pytest.raises(UnknownStream):
                self.run(cancelling)
            return
        self.run(cancelling)
        if stream.state == "running":
            stream.state = "cancelled"

    @rule(stream_id=IDS, side=SIDES)
    def delete(self, stream_id, side):
        self.run(self.hubs[side].delete(stream_id))
        if stream := self.streams.pop(stream_id, None):
            stream.deleted = True
        for reader in [reader for reader in self.readers if reader.stream is stream]:
            self.drop(reader)

    @precondition(lambda self: self.streams)
    @rule(choose=st.data(), side=SIDES)
    def join(self, choose, side):
        stream = self.streams[choose.draw(st.sampled_from(sorted(self.streams)))]
        if stream.state != "running":
            with pytest.raises(InvalidEventId):
                self.run(anext(self.hubs[side].events(stream.stream_id, len(stream.data) + 1)))
        seq = choose.draw(st.integers(0, len(stream.data)))
        reader = Reader(stream, self.hubs[side].events(stream.stream_id, seq - 1), seq)
        self.readers.append(reader)
        self.step(reader)

    @precondition(lambda self: self.readers)
    @rule(choose=st.data(), steps=st.integers(1, 5))
    def read(self, choose, steps):
        reader = self.readers[choose.draw(st.integers(0, len(self.readers) - 1))]
        for _ in range(steps):
            if not self.step(reader):
                break

    @invariant()
    def both_hubs_report_the_models_state(self):
        for hub in self.hubs:
            statuses = self.run(hub.streams())
            assert {status.stream_id: (status.state, status.events) for status in statuses} == {
                stream_id: (stream.state, len(stream.data))
                for stream_id, stream in self.streams.items()
            }

    def step(self, reader):
        stream, seq = reader.stream, reader.seq
        if seq < len(stream.data):
            expected = Event(stream.data[seq], None, f"{stream.stream_id}:{seq}")
            assert self.run(anext(reader.events)) == expected
            reader.seq += 1
            return True
        if stream.state == "completed":
            assert self.run(anext(reader.events, None)) is None
            self.drop(reader)
        elif stream.state != "running":
            with pytest.raises(StreamFailed):
                self.run(anext(reader.events))
            self.drop(reader)
        return False

    def drop(self, reader):
        self.readers = [other for other in self.readers if other is not reader]
        self.run(reader.events.aclose())

    def teardown(self):
        for reader in self.readers:
            self.drop(reader)
        for stream in self.writing:
            with suppress(StreamEnded):
                self.run(stream.block.aclose())
        self.runner.close()


def test_the_log_behaves_as_its_model(new_store_url):
    # Each example needs a store of its own, which is slow to set up on PostgreSQL.
    examples = 5 if new_store_url().startswith("postgresql:") else 25
    run_state_machine_as_test(
        lambda: LogMachine(new_store_url()),
        settings=settings(max_examples=examples, stateful_step_count=40),
    )
