"""SIGTERM and SIGINT, with one worker and with several."""

import os
import signal
import time
from http.client import IncompleteRead

import pytest

from tests.server.scripted import Asking
from tests.server.streams import error_of, outcome, statuses
from tests.support.serve import Serve
from tests.support.servers import is_listening
from tests.support.waiting import wait_until

FOREVER = 600


def begin(server, upstream):
    """A running stream's client and its upstream request."""
    asking = Asking(server)
    call = upstream.call().stream(b"data: 1\n\n")
    asking.until(b"data: 1")
    return asking, call


def terminate(server):
    server.process.terminate()
    wait_until(lambda: not is_listening(server.port))


@pytest.mark.parametrize("workers", [1, 2])
def test_running_answers_finish_and_then_it_exits_at_once(upstream, workers):
    with Serve("--upstream", upstream.url, "--workers", workers, "--grace", FOREVER) as server:
        read, read_call = begin(server, upstream)
        left, left_call = begin(server, upstream)
        left_id = left.stream_id
        left.close()
        waiting, waiting_call = Asking(server), upstream.call()
        terminate(server)

        read_call.send(b"data: 2\n\n").end()
        assert outcome(read.body()) == (["1", "2"], None)
        waiting_call.stream(b"data: late\n\n").end()
        assert outcome(waiting.body()) == (["late"], None)
        assert not left_call.is_closed_within(0.3)
        left_call.send(b"data: 2\n\n").end()
        assert server.process.wait(20) == 0
        status = statuses(server.store)[left_id]
        assert (status.state, status.events) == ("completed", 2)
        assert "ERROR" not in server.log


def test_past_the_grace_period_all_fail_explicitly_on_every_worker(upstream):
    with Serve("--upstream", upstream.url, "--workers", 2, "--grace", 1.5) as server:
        with server.only_worker(0):
            first, call = begin(server, upstream)
            left, _ = begin(server, upstream)
            left_id = left.stream_id
            left.close()
            waiting, _ = Asking(server), upstream.call()
        with server.only_worker(1):
            elsewhere = Asking(server, first.location)
            elsewhere.until(b"data: 1")
        terminate(server)
        call.send(b"data: 2\n\n")

        for reader in (first, elsewhere):
            payloads, error = outcome(reader.body())
            assert payloads == ["1", "2"]
            assert "shut down" in error["message"]
        assert error_of(waiting) == (503, "shutting_down")
        assert call.is_closed_within(10)
        assert server.process.wait(20) == 0
        assert "shut down" in statuses(server.store)[left_id].error
        assert "Traceback" not in server.log


def test_idle_and_stalled_readers_do_not_hold_it_up(relay, upstream):
    with Serve("--upstream", upstream.url, "--store", relay.store, "--grace", FOREVER) as server:
        first, call = begin(relay, upstream)
        idle = Asking(server, first.location)
        idle.until(b"data: 1")
        large = Asking(relay)
        upstream.call().stream(b"data: %b\n\n" % (b"x" * 20_000_000)).end()
        large.body()
        stalled = Asking(server, large.location)
        assert stalled.response.status == 200

        began_at = time.monotonic()
        assert server.stop() == 0
        assert time.monotonic() - began_at < 15
        with pytest.raises(IncompleteRead):  # so that its client resumes elsewhere
            idle.body()
        call.end()
        assert outcome(first.body()) == (["1"], None)


def test_a_second_interrupt_skips_the_grace_period(upstream):
    with Serve("--upstream", upstream.url, "--grace", FOREVER) as server:
        asking, _ = begin(server, upstream)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Ctrl+C again" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert "shut down" in outcome(asking.body())[1]["message"]
        assert server.process.wait(20) == 0


def test_stopped_workers_are_replaced_as_they_drain_and_none_outlives_the_supervisor(upstream):
    with Serve("--upstream", upstream.url, "--workers", 2, "--grace", FOREVER) as server:
        stopped, running = server.worker_pids, []
        for index in (0, 1):
            with server.only_worker(index):
                running.append(begin(server, upstream))
        for pid in stopped:
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: len(set(server.worker_pids) - set(stopped)) == 2, 60)
        for asking, call in [begin(server, upstream), *running]:
            call.end()
            assert outcome(asking.body()) == (["1"], None)
        wait_until(lambda: server.log.count("is drained") == 2)
        assert len(server.worker_pids) == 2
        server.process.kill()
        wait_until(lambda: not is_listening(server.port))
