"""A `SyncHub` through a fork, the interpreter's exit and Ctrl-C."""

import pytest

from tests.sync.support import run_program

FORK = """
    import gc, os, sys
    from queue import Queue
    from midstream.hub import SyncHub

    hub = SyncHub(sys.argv[1])
    words = Queue()
    hub.start(iter(words.get, None), stream_id="source")
    events = hub.events("source")
    words.put("before")
    next(events)

    with hub.writer("writer") as writer:
        writer.send("before")
        if not (child := os.fork()):
            try:
                writer.send("child")
            except RuntimeError as error:
                print(error)
            print([event.data for event in hub.events(hub.start(["own"]))])
            del hub, events
            gc.collect()
            sys.exit()  # through the block, and with every finalizer
        assert os.waitpid(child, 0)[1] == 0
        writer.send("after")

    words.put("after")
    words.put(None)
    print([event.data for event in events], [event.data for event in hub.events("writer")])
"""

EXIT = """
    import sys, time
    from midstream.hub import SyncHub

    def source():
        try:
            while True:
                yield "tick"
                time.sleep(0.01)
        finally:
            print("closed")

    hub = SyncHub(sys.argv[1])
    stream_id = hub.start(source(), on_end=lambda end: print(hub.status(end.stream_id).error))
    reader = hub.events(stream_id)
    next(reader)
"""

LATE = """
    import sys, threading
    from midstream.hub import SyncHub

    def job():
        threading.main_thread().join()
        with hub.writer() as writer:
            writer.send("late")
        print([event.data for event in hub.events(writer.stream_id)])

    hub = SyncHub(sys.argv[1])
    threading.Thread(target=job).start()
"""

# The store is held up in the middle of each call, and Ctrl-C comes before or after it goes on.
INTERRUPT = """
    import signal, sys, threading, time
    from midstream.hub import SyncHub
    from midstream.stores.memory import MemoryStore

    create, done = MemoryStore.create, sys.argv[1] == "done"

    async def interrupted_create(self, creation):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(20)
        time.sleep(0 if done else 0.1)
        return await create(self, creation)

    def on_interrupt(*_):
        interrupted.set()
        time.sleep(0.1 if done else 0)
        raise KeyboardInterrupt

    def source():
        while True:
            yield "tick"
            time.sleep(0.01)

    def write():
        with hub.writer():
            time.sleep(20)

    MemoryStore.create = interrupted_create
    signal.signal(signal.SIGINT, on_interrupt)
    hub = SyncHub()
    topic = hub.topic("chat")
    starts = lambda: hub.start(source()), lambda: topic.start(source())
    for call in write, hub.reserve, topic.reserve, *starts:
        interrupted = threading.Event()
        try:
            call()
        except KeyboardInterrupt:
            print(topic.current(), [status for status in hub.streams() if not status.ended_at])
"""


def test_a_child_has_its_own_connections_and_leaves_its_parents_alone(store_url):
    assert run_program(FORK, store_url) == [
        "a writer or reader of a SyncHub cannot be used after a fork",
        "['own']",
        "['after'] ['before', 'after']",
    ]


def test_the_exit_ends_streams_and_runs_on_end(store_url):
    lines = run_program(EXIT, store_url.replace("127.0.0.1", "localhost"))

    assert lines == ["closed", "The stream's server shut down before it finished."]


def test_a_thread_that_outlives_the_main_one_reaches_the_store_by_name(store_url):
    assert run_program(LATE, store_url.replace("127.0.0.1", "localhost")) == ["['late']"]


@pytest.mark.parametrize("call", ["under way", "done"])
def test_ctrl_c_leaves_nothing_taken(call):
    assert run_program(INTERRUPT, call) == ["None []"] * 5
