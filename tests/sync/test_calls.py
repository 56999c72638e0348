"""`SyncHub` has the calls of `Hub` and of topics, blocking."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from midstream.errors import StreamExists, StreamFailed, UnknownStream
from midstream.hub import Hub, SyncHub, SyncTopic, SyncWriter, Topic, Writer
from midstream.sse import Event
from tests.support.waiting import wait_until
from tests.sync.support import Ticking, collect


@pytest.mark.parametrize(
    ("blocking", "awaited"), [(SyncHub, Hub), (SyncTopic, Topic), (SyncWriter, Writer)]
)
def test_the_calls_have_the_same_parameters(blocking, awaited):
    def calls(cls):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(call).parameters.values()]
            for name, call in vars(cls).items()
            if not name.startswith("_")
        }

    assert calls(blocking) == calls(awaited)


def test_a_stream_is_written_read_served_and_deleted(store_url):
    with SyncHub(store_url) as hub:
        stream_id = hub.start(["a", {"b": 1}, Event(data="c", event="last", id=None)])

        assert collect(hub.events(stream_id, after=0)) == (['{"b":1}', "c"], None)
        reply = hub.reply(stream_id, f"{stream_id}:1")
        assert (reply.status, b"".join(reply.body)) == (
            200,
            f"event: last\ndata: c\nid: {stream_id}:2\n\n: end\n".encode(),
        )
        assert [status.events for status in hub.streams()] == [3]
        hub.delete(stream_id)
        with pytest.raises(UnknownStream):
            hub.status(stream_id)


def test_wrong_arguments_are_refused_at_once(hub):
    with pytest.raises(ValueError, match="lease"):
        SyncHub(lease=0)
    for source in "text", Ticking:
        with pytest.raises(TypeError, match="iterable of events"):
            hub.start(source)

    assert hub.streams() == []


def test_fifty_threads_each_keep_their_order(hub):
    numbers = [str(number) for number in range(3000)]

    def write_and_read(_):
        with hub.writer() as writer:
            for number in numbers[:1500]:
                writer.send(number)
            writer.flush()
            assert hub.status(writer.stream_id).events == 1500
            for number in numbers[1500:]:
                writer.send(number)
        return collect(hub.events(writer.stream_id))

    with ThreadPoolExecutor(50) as threads:
        assert list(threads.map(write_and_read, range(50))) == [(numbers, None)] * 50


@pytest.mark.parametrize("end", ["close", "drop"])
@pytest.mark.parametrize("read", [SyncHub.events, lambda hub, id: hub.reply(id).body])
def test_a_reader_is_released_when_it_is_closed_or_dropped(hub, read, end):
    stream_id = hub.start(Ticking())
    reader = read(hub, stream_id)
    next(reader)
    assert hub.status(stream_id).readers == 1

    if end == "close":
        reader.close()
    else:
        del reader

    wait_until(lambda: hub.status(stream_id).readers == 0)


def test_a_topic_runs_one_stream_and_calls_back_in_this_thread(hub):
    topic, threads = hub.topic("chat"), []

    def note(stream_id):
        threads.append((threading.current_thread(), topic.current() == stream_id))

    first = topic.start(Ticking(), idempotency_key="k", on_start=note)
    assert topic.start([], idempotency_key="k", on_start=note) == first
    with pytest.raises(StreamExists):
        topic.reserve(enqueue=note)
    second = topic.reserve(replace=True, enqueue=note)

    assert threads == [(threading.current_thread(), True)] * 2
    assert isinstance(collect(hub.events(first))[1], StreamFailed)
    assert topic.reply().headers["Midstream-Location"] == f"?midstream={second}"
    topic.cancel()
    assert topic.reply().status == 204


def test_a_blocking_call_on_the_hubs_own_loop_is_an_error_not_a_deadlock(hub):
    async def source():
        yield hub.streams()

    stream_id = hub.start(source())

    assert isinstance(collect(hub.events(stream_id))[1], StreamFailed)
    assert hub.status(stream_id).cause == "the source raised RuntimeError"
