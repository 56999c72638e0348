"""The options of `midstream serve`, and how it refuses to start."""

import inspect
import resource
import socket
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

from midstream.asgi import Resumable
from midstream.cli._main import cli
from midstream.cli._serve import serve
from midstream.hub import Hub
from tests.server.scripted import Asking, refusing_port
from tests.server.streams import error_of
from tests.support.environment import ROOT
from tests.support.serve import COMMAND, Serve, environment


@pytest.fixture
def refusal(tmp_path):
    def run(*arguments):
        result = subprocess.run(
            [*COMMAND, "serve", "--port", "0", *map(str, arguments)],
            env=environment(tmp_path),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (result.returncode, result.stdout) == (1, "")
        (line,) = result.stderr.splitlines()
        return line

    return run


def test_a_busy_port_is_one_line(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal("--sample", "--port", port).endswith(f"{port}: address already in use")


def test_a_bad_store_is_one_line_without_its_password(refusal, tmp_path):
    (tmp_path / "notes.db").write_text("not a database, but a text of some length")
    assert "notes.db" in refusal("--sample", "--store", f"sqlite:///{tmp_path}/notes.db")
    assert "begins with memory://" in refusal("--sample", "--store", "streams.db")
    with refusing_port() as port:
        line = refusal("--sample", "--workers", 2, "--store", f"redis://:hidden@127.0.0.1:{port}")
    assert line.startswith("midstream: cannot use the store")
    assert "hidden" not in line


def test_a_bad_recording_is_one_line(refusal, tmp_path):
    assert "No such file" in refusal("--replay", tmp_path / "line\nbreak.sse")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "give one of"),
        ("--sample --replay a.sse", 2, "give one of"),
        ("--upstream http://localhost --rate 5", 2, "--rate goes with --replay"),
        ("--sample --workers 2 --store Memory://", 2, "cannot share memory://"),
        ("--sample --workers 0", 2, "--workers"),
        ("--sample --port 65536", 2, "--port"),
        ("--sample --rate 0", 2, "above 0"),
        ("--sample --heartbeat nan", 2, "above 0"),
        ("--sample --grace -1", 2, "from 0"),
        ("--sample --max-body-bytes 1TB", 2, "such as 65536"),
        ("--sample --allow-origin a.test", 2, "such as https://"),
        ("--sample --allow-host http://a.test", 2, "a host's name"),
        ("--sample --token é", 2, "ASCII"),
        ("--upstream localhost:8000", 1, "must be a URL"),
        ("--upstream http://localhost:port", 1, "must be a URL"),
        ("--upstream http://me:hidden@localhost", 1, "cannot hold credentials"),
    ],
)
def test_wrong_usage_names_the_cause(tmp_path, arguments, status, message):
    result = CliRunner(env={"XDG_STATE_HOME": str(tmp_path)}).invoke(cli, f"serve {arguments}")
    assert result.exit_code == status
    assert message in result.stderr
    assert "hidden" not in result.output


def test_variables_set_options_and_the_command_line_wins(upstream):
    env = {"MIDSTREAM_UPSTREAM": upstream.url, "MIDSTREAM_TOKEN": "a&b=c+d"}
    env |= {"MIDSTREAM_HEARTBEAT": "7", "MIDSTREAM_PORT": "1", "MIDSTREAM_ACCESS_LOG": "0"}
    with Serve("--sample", env=env) as server:
        assert Asking(server).response.getheader("midstream-heartbeat") == "7"
        assert server.token == "a&b=c+d"
        assert "midstream_readers" in server.metrics()
        assert server.log == ""


def test_the_defaults_are_those_of_the_hub_and_the_middleware():
    options = serve.make_context("serve", []).params
    library = {**inspect.signature(Hub).parameters, **inspect.signature(Resumable).parameters}
    names = options.keys() & library.keys()
    assert len(names) == 11
    assert {name: options[name] for name in names} == {
        name: library[name].default for name in names
    }


def test_the_manual_names_every_option():
    manual = (ROOT / "docs/serve.md").read_text(encoding="utf-8")
    flags = [(option.secondary_opts or option.opts)[0] for option in serve.params]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


def test_the_console_command_shows_a_store_and_serves_nothing_else(relay, upstream):
    asking = Asking(relay)
    upstream.call().stream(b"data: 1\n\n").end()
    asking.body()
    with Serve("--store", relay.store, command="console") as console:
        listing = Asking(console, f"/_midstream/api/streams?token={console.token}")
        assert asking.stream_id.encode() in listing.body()
        assert Asking(console, "/_midstream/api/streams").response.status == 401
        assert error_of(Asking(console, asking.location)) == (404, "not_found")


def test_any_page_gets_the_browser_client_without_a_token(relay):
    asking = Asking(relay, "/_midstream/client.js", "Origin: https://app.test")
    assert asking.body() == (ROOT / "src/midstream/client/browser/client.js").read_bytes()
    assert asking.response.getheader("access-control-allow-origin") == "*"
    assert asking.response.getheader("content-type").startswith("text/javascript")


def test_the_default_store_is_private(relay):
    directory = relay.directory / "midstream"
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert stat.S_IMODE((directory / "streams.db").stat().st_mode) == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_it_takes_all_the_file_descriptors_it_may():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        with Serve("--sample") as server:
            assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] == limits[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
