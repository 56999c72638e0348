"""What compiling could change in the readers, and must not. CI runs these on both builds."""

import copy
import math
import pickle
import typing
import weakref

import pytest

from midstream import a2a, llm
from tests.llm.streams import DIALECTS, answer, body, frame

WORKING = frame({"task": {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}})
COMPLETED = frame({"statusUpdate": {"taskId": "t", "status": {"state": "TASK_STATE_COMPLETED"}}})
READERS = [(llm.Reader, body(*answer("chat", "a"))), (a2a.Reader, WORKING + COMPLETED)]
COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def counting(base):
    class Counting(base):
        pushes = 0

        def push(self, chunk):
            self.pushes += 1
            return super().push(chunk)

    return Counting()


@pytest.mark.parametrize(("base", "stream"), READERS)
def test_a_subclass_overrides_and_adds(base, stream):
    reader, plain = counting(base), base()
    assert reader.push(stream) + reader.finish() == plain.push(stream) + plain.finish()
    assert (reader.pushes, reader.whole) == (1, True)
    assert weakref.ref(reader)() is reader
    assert all(member.__doc__ for member in (base, base.push, base.finish, base.whole))
    assert "chunk" in typing.get_type_hints(base.push)


def test_a_stream_calls_the_push_of_a_subclass():
    reader = counting(llm.Reader)
    list(llm.EventStream([body(*answer("chat", "a"))], reader))
    assert (reader.pushes, reader.message.text) == (1, "a")


@pytest.mark.parametrize("duplicate", COPIERS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_copy_in_mid_answer_goes_its_own_way(dialect, duplicate):
    stream = body(*answer(dialect, "one", "two"))
    middle = stream.index(b"two")
    reader = llm.Reader()
    reader.push(stream[:middle])
    twin = duplicate(reader)
    twin.push(stream[middle:])
    twin.finish()
    assert (reader.message.text, twin.message.text) == ("one", "onetwo")


@pytest.mark.parametrize("duplicate", COPIERS)
def test_a_copy_in_mid_task_goes_its_own_way(duplicate):
    reader = a2a.Reader()
    reader.push(WORKING)
    twin = duplicate(reader)
    twin.push(COMPLETED)
    assert (reader.task.status.phase, twin.task.status.phase) == ("working", "completed")


@pytest.mark.parametrize("limit", [1e6, math.inf, 10**30])
@pytest.mark.parametrize(("base", "stream"), READERS)
def test_the_limit_may_be_any_number(base, stream, limit):
    assert base(max_event_bytes=limit).push(stream) == base().push(stream)


@pytest.mark.parametrize(("base", "stream"), READERS)
def test_a_chunk_is_anything_like_bytes(base, stream):
    assert base().push(memoryview(stream)) == base().push(bytearray(stream)) == base().push(stream)
    with pytest.raises(TypeError, match="must be bytes, not str"):
        base().push(stream.decode())
