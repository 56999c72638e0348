"""Plain iterables and `with` blocks as the writers of streams."""

import itertools
import sqlite3
import sys
import threading
import time
from contextlib import closing
from contextvars import Context, ContextVar
from queue import Queue

import pytest

from midstream.errors import EventTooLarge, InvalidPayload, StreamEnded, StreamExists, StreamFailed
from midstream.hub import SyncHub
from midstream.hub.interface import CANCELLED
from tests.support.models import WORDS, chat_frames
from tests.support.waiting import wait_until
from tests.sync.support import Ticking, collect

USER = ContextVar("user")


class TestSources:
    def test_each_event_arrives_while_the_source_blocks(self, hub):
        words = Queue()
        events = hub.events(hub.start(iter(words.get, None)))

        for word in WORDS:
            words.put(word)
            assert next(events).data == word
        words.put(None)

        assert list(events) == []

    def test_a_payload_that_is_changed_later_is_sent_as_it_was(self, hub):
        def source():
            payload = {}
            for payload["n"] in range(3):
                yield payload

        assert collect(hub.events(hub.start(source())))[0] == ['{"n":0}', '{"n":1}', '{"n":2}']

    @pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit, object])
    def test_a_failure_keeps_what_came_before(self, hub, fail, caplog):
        def source():
            yield "a"
            yield fail()

        data, error = collect(hub.events(hub.start(source())))

        assert (data, type(error)) == (["a"], StreamFailed)
        assert "The source of stream" in caplog.text

    def test_a_cancelled_source_cleans_up_in_its_thread_before_on_end(self, hub):
        source, ends = Ticking(), Queue()

        def on_end(status):
            ends.put((source.closed.is_set(), hub.status(status.stream_id).state))

        stream_id = hub.start(source, on_end=on_end)
        next(hub.events(stream_id))
        hub.cancel(stream_id)

        assert ends.get(timeout=20) == (True, "cancelled")
        (thread,) = source.threads
        wait_until(lambda: not thread.is_alive())

    def test_on_end_may_start_its_topics_next_stream(self, hub):
        topic, started = hub.topic("chat"), Queue()

        topic.start(["a"], on_end=lambda _: started.put(topic.start(["b"])))

        assert collect(hub.events(started.get(timeout=20))) == (["b"], None)

    def test_a_source_that_is_not_used_is_closed(self, hub):
        source = (word for word in WORDS)
        hub.start([], stream_id="s")

        with pytest.raises(StreamExists):
            hub.start(source, stream_id="s")

        assert list(source) == []

    def test_context_variables_reach_the_source_and_on_end(self, hub):
        ends = Queue()
        token = USER.set("ada")
        stream_id = hub.start((USER.get() for _ in "x"), on_end=lambda _: ends.put(USER.get()))
        USER.reset(token)

        assert (collect(hub.events(stream_id))[0], ends.get(timeout=20)) == (["ada"], "ada")

    @pytest.mark.parametrize(("frames", "state"), [(None, "completed"), (3, "failed")])
    def test_encoded_answers_are_judged(self, hub, frames, state):
        answer = b"".join(chat_frames(WORDS)[:frames])
        stream_id = hub.start((answer[at : at + 7] for at in range(0, 9999, 7)), encoded=True)

        collect(hub.events(stream_id))

        assert hub.status(stream_id).state == state

    def test_a_source_is_held_back_while_the_store_is(self, tmp_path):
        counter, go = itertools.count(), threading.Event()

        def source():
            go.wait()
            while True:
                yield f"{next(counter):1000}"

        with SyncHub(f"sqlite:///{tmp_path}/s.db") as hub:
            stream_id = hub.start(source())
            with closing(sqlite3.connect(tmp_path / "s.db")) as lock:
                lock.execute("BEGIN IMMEDIATE")
                go.set()
                time.sleep(0.3)
                assert next(counter) < 300
            wait_until(lambda: hub.status(stream_id).events > 300)


class TestWriters:
    def test_a_refused_event_raises_in_its_own_call_and_the_stream_goes_on(self):
        with SyncHub(max_event_bytes=1000) as hub:
            with hub.writer("s") as writer:
                writer.send("a")
                with pytest.raises(InvalidPayload):
                    writer.send(object())
                with pytest.raises(EventTooLarge):
                    writer.send("x" * 990)
                writer.send("y" * 980)
                writer.send("b")

            assert collect(hub.events("s")) == (["a", "y" * 980, "b"], None)

    def test_an_exception_fails_the_stream_after_its_events(self, hub):
        def job():
            with hub.writer("s") as writer:
                writer.send("a")
                raise KeyError

        with pytest.raises(KeyError):
            job()

        assert collect(hub.events("s"))[0] == ["a"]
        assert hub.status("s").cause == "the source raised KeyError"

    def test_send_raises_after_a_stop_and_after_the_block(self, hub):
        with hub.writer("stopped") as stopped, hub.writer("left") as left:
            hub.cancel("stopped")
            with pytest.raises(StreamEnded, match="cancelled"):
                stopped.send("a")

        with pytest.raises(StreamEnded, match="completed"):
            left.send("a")

    def test_flush_raises_for_an_event_that_a_stop_overtook(self, hub):
        is_held, is_sent = threading.Event(), threading.Event()

        async def hold_the_loop_and_stop(_):
            is_held.set()
            is_sent.wait(20)
            writer._writer._appender.end(CANCELLED)

        with hub.writer() as writer:
            hub.start([], on_end=hold_the_loop_and_stop)
            is_held.wait(20)
            writer.send("a")
            is_sent.set()

            with pytest.raises(StreamEnded, match="cancelled"):
                writer.flush()

    def test_on_end_runs_in_the_jobs_thread_while_the_stream_is_current(self, hub):
        topic, seen = hub.topic("chat"), []

        def on_end(status):
            to_others = Context().run(topic.current)
            seen.append((threading.current_thread(), status.events, to_others))

        with hub.writer(topic.reserve(), on_end=on_end, encoded=True) as writer:
            writer.send("data: a\n\nda")
            writer.send(b"ta: b\n\n")

        assert seen == [(threading.current_thread(), 2, writer.stream_id)]
        assert topic.current() is None


def test_a_call_does_not_overtake_what_its_thread_has_sent(hub, monkeypatch):
    monkeypatch.setattr("midstream.hub._handover._LINGER", 60)

    def source():
        yield "a"
        wait_until(lambda: hub.status("source").events)
        yield "b"
        hub.cancel("source")

    hub.start(source(), stream_id="source")
    with hub.writer("writer") as writer:
        writer.send("a")
        writer.flush()
        writer.send("b")
        assert hub.status("writer").events == 2
        writer.send("c")
        hub.cancel("writer")

    assert collect(hub.events("source"))[0] == ["a", "b"]
    assert collect(hub.events("writer"))[0] == ["a", "b", "c"]


def test_code_that_blocks_keeps_its_lease(tmp_path):
    url, lease = f"sqlite:///{tmp_path}/s.db", 2

    with SyncHub(url, lease=lease) as hub, SyncHub(url, lease=lease) as other:
        words = Queue()
        hub.start(iter(words.get, None), stream_id="source")
        with hub.writer("writer"):
            time.sleep(1.25 * lease)

            assert [status.state for status in other.streams()] == ["running"] * 2
        words.put(None)
