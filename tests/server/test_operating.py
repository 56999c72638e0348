"""Health, the token, metrics and logs."""

import logging
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from midstream.server._logs import _Formatter
from tests.server.scripted import Asking
from tests.server.streams import data, error_of, statuses
from tests.support.redis import RedisServer
from tests.support.serve import Serve
from tests.support.waiting import wait_until


def health(server):
    return Asking(server, "/_midstream/health").response.status


def test_health_needs_no_token_and_leaves_nothing_behind(relay, upstream):
    assert health(relay) == 200
    assert all(stream_id.startswith("ms_") for stream_id in statuses(relay.store))


def test_health_fails_while_redis_is_down_and_answers_still_pass(tmp_path, upstream):
    with (
        RedisServer(tmp_path) as redis,
        Serve("--upstream", upstream.url, "--store", redis.url) as server,
    ):
        assert health(server) == 200
        redis.kill()
        wait_until(lambda: health(server) == 503)
        asking = Asking(server)
        upstream.call().stream(b"data: 1\n\n").end()
        assert data(asking.body()) == ["1"]
        assert asking.response.getheader("midstream-location") is None
        redis.start()
        wait_until(lambda: health(server) == 200)


def test_health_fails_while_the_database_is_locked():
    with Serve("--sample") as server:
        with closing(sqlite3.connect(server.store.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            assert health(server) == 503
        wait_until(lambda: health(server) == 200)


def test_the_token_is_taken_from_a_header_or_the_query(relay, upstream):
    path = "/_midstream/metrics"
    assert Asking(relay, f"{path}?token={relay.token}").response.status == 200
    assert Asking(relay, path, f"Authorization: bearer {relay.token}").response.status == 200
    assert Asking(relay, path, f"Authorization: Basic {relay.token}").response.status == 401


@pytest.mark.parametrize("path", ["/", "/metrics", "/anything", "/health/x", "/health/../metrics"])
@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%C3%A9%ff"])
def test_all_but_health_is_refused_without_the_token(relay, upstream, path, query):
    assert error_of(Asking(relay, f"/_midstream{path}{query}")) == (401, "unauthorized")


def test_only_its_own_area_is_kept_from_the_upstream(relay, upstream):
    assert Asking(relay, "/%5Fmidstream/metrics").response.status == 401
    assert Asking(relay, "/_midstream").response.status == 307
    asking = Asking(relay, "/_midstreams")
    upstream.call().answer(b"theirs")
    assert asking.body() == b"theirs"


def test_metrics_add_up_over_workers_and_outlast_a_dead_one(upstream):
    with Serve("--upstream", upstream.url, "--workers", 2, "--lease", 3) as server:
        for index in (0, 1):
            with server.only_worker(index):
                whole = Asking(server)
                upstream.call().stream(b"data: 1\n\n", b"data: 2\n\n").end()
                size = len(whole.body().removesuffix(b": end\n"))
        assert data(Asking(server, f"{whole.location}&after=0").body()) == ["2"]
        cancelled = Asking(server)
        upstream.call().stream()
        assert Asking(server, cancelled.location, method="DELETE").response.status == 204
        cancelled.body()
        with server.only_worker(0) as victim:
            doomed = Asking(server)
            upstream.call().stream()
            assert doomed.response.status == 200
        with server.only_worker(1):
            witness = Asking(server, doomed.location)
            assert witness.response.status == 200
        wait_until(lambda: server.metrics()["midstream_readers"] == 2)

        os.kill(victim, signal.SIGKILL)
        assert b"stopped responding" in witness.body()
        wait_until(lambda: len(server.worker_pids) == 2, 60)
        expected = {
            "midstream_streams_total:completed": 2,
            "midstream_streams_total:cancelled": 1,
            "midstream_streams_total:failed": 1,
            "midstream_readers": 0,
            "midstream_resumes_total": 1,
            "midstream_events_total": 4,
            "midstream_event_bytes_total": 2 * size,
            "midstream_first_event_seconds_count": 2,
        }
        for index in (0, 1):
            with server.only_worker(index):
                metrics = server.metrics()
            assert {name: metrics[name] for name in expected} == expected
            assert 2 <= metrics["midstream_commit_seconds_count"] <= 4
        assert server.stop() == 0
        assert not list(server.directory.glob("midstream-metrics-*"))


def test_no_secret_is_logged_and_no_credential_or_prompt_stored(upstream):
    with Serve("--upstream", upstream.url, "--log-level", "debug") as server:
        credentials = "Authorization: Bearer SECRET-1", "Cookie: a=SECRET-2"
        asking = Asking(server, "/v1?key=SECRET-3", *credentials, method="POST", body=b"SECRET-4")
        call = upstream.call().stream(b"data: PAYLOAD\n\n")
        asking.until(b"PAYLOAD")
        call.write(b"5\r\nPAYLOAD").drop()
        asking.body()
        assert Asking(server, asking.location, *credentials).body() == asking.body()
        server.metrics()
        bearer = f"Authorization: Bearer {server.token}"
        assert b"unknown_stream" in Asking(server, "/_midstream/api/status?id=gone", bearer).body()
        Asking(server, f"/_midstream/{asking.stream_id}/{server.token}/%0Aforged%1B[2J").body()
        assert server.stop() == 0

        log = server.log
        assert f'"GET /?midstream={asking.stream_id[:11]}... HTTP/1.1" 200' in log
        assert "/_midstream/metrics" not in log
        assert "/_midstream/api/status" not in log
        assert "forged" in log
        for secret in ("SECRET", "PAYLOAD", asking.stream_id, server.token, "\x1b", "\nforged"):
            assert secret not in log
        stored = b"".join(map(Path.read_bytes, (server.directory / "midstream").iterdir()))
        assert b"PAYLOAD" in stored
        assert b"SECRET" not in stored


def test_a_message_cannot_forge_a_line_or_drive_the_terminal():
    record = logging.makeLogRecord({"msg": "got %s", "args": ("a\nb\x1b\x9b\u2028é",)})
    assert _Formatter("token").format(record).endswith(r"got a\nb\x1b\x9b\u2028é")
